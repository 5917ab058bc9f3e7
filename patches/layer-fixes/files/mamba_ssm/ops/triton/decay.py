import triton
import triton.language as tl


@triton.jit
def decay(later, earlier):
    """How much of a state is left between two tokens, from the running sums of dt * A at both. It may be above 1.

    A growth within the sums' rounding counts as none. The result is always finite, so that 0 times it is 0 for the
    pairs that a kernel masks.
    """
    log = later - earlier
    rounding = tl.abs(later) * 2.0**-20
    # 0 up to the rounding, and above the log from twice that on. A comparison would cost the kernels registers.
    cap = tl.maximum(2.0 * log - 2.0 * rounding, 0.0)
    return tl.exp(tl.minimum(log, tl.minimum(cap, 88.0)))
