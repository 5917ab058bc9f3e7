import triton
import triton.language as tl


@triton.jit
def decay(later, earlier):
    """How much of a state is left between two tokens, from the running sums of dt * A at both. It may be above 1.

    A growth within the sums' rounding counts as none. The result is always finite, so that 0 times it is 0 for the
    pairs that a kernel masks.
    """
    log = later - earlier
    return tl.exp(tl.minimum(log, tl.where(log > tl.abs(later) * 2.0**-20, 88.0, 0.0)))
