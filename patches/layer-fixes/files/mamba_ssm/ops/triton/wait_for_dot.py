import triton
import triton.language as tl


@triton.jit
def wait_for_dot(acc):
    """After acc += tl.dot(a, b) in a loop, this has the product finish before the next iteration. Returns acc.

    On Hopper, Triton 3.4 and later leave that product running, and ptxas before CUDA 13.3 gives the registers that hold
    `a` to the next iteration. If another kernel delays the tensor cores, they read the wrong values. Any use of the
    result within the loop makes Triton wait, and two bitcasts are a use that computes nothing.

    It is the same for all GPUs, because tl.target_info asks the driver, which fails in Inductor's forked workers.
    """
    return acc.to(tl.int32, bitcast=True).to(tl.float32, bitcast=True)
