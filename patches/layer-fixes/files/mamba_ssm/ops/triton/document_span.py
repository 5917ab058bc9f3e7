import triton
import triton.language as tl


@triton.jit
def document_span(seq_idx_ptr, stride, ntokens, number):
    """The first of a chunk's tokens that has this number, and the one after the last. Empty if there is none.

    A product that sums over tokens must not load the others at all, since 0 times their NaN would be NaN.
    """
    first, end = tl.full([], 2**30, tl.int32), tl.full([], 0, tl.int32)
    for start in range(0, ntokens, 128):
        tokens = start + tl.arange(0, 128)
        own = (tl.load(seq_idx_ptr + tokens * stride, mask=tokens < ntokens) == number) & (tokens < ntokens)
        first = tl.minimum(first, tl.min(tl.where(own, tokens, 2**30), axis=0))
        end = tl.maximum(end, tl.max(tl.where(own, tokens + 1, 0), axis=0))
    return first, end
