"""The running sum of dt * A within a chunk, whose differences are the logs of the decays between tokens."""

import triton
import triton.language as tl

WIPES = -128.0  # After a step this deep, fp32 has nothing left of the state
_WIPES = tl.constexpr(WIPES)
_COARSE = tl.constexpr(-1024.0)  # From here on, a sum is rounded by more than 1e-4


@triton.jit
def _add_within_document(sum_before, starts_before, sum_after, starts_after):
    return tl.where(starts_after != 0, sum_after, sum_before + sum_after), starts_before | starts_after


@triton.jit
def running_sum(dA, seq_idx_ptr, first_token, tokens, ntokens):
    """dA: (heads, tokens). seq_idx is contiguous, or None.

    Where a head's sum gets too coarse, it leaves out what no decay depends on: a step's depth beyond WIPES, and the
    documents before a token's own.
    """
    sums = tl.cumsum(dA, axis=1)
    coarse = tl.min(sums, axis=1) < _COARSE
    if tl.max(coarse.to(tl.int32), axis=0) != 0:
        steps = tl.where(dA < _WIPES, _WIPES, dA)
        if seq_idx_ptr is None:
            finer = tl.cumsum(steps, axis=1)
        else:
            numbers, inside = seq_idx_ptr + first_token + tokens, (tokens > 0) & (tokens < ntokens)
            starts = tl.load(numbers, mask=inside, other=0) != tl.load(numbers - 1, mask=inside, other=0)
            starts = tl.broadcast_to(starts.to(tl.int32)[None, :], steps.shape)
            finer, _ = tl.associative_scan((steps, starts), 1, _add_within_document)
        sums = tl.where(coarse[:, None], finer, sums)
    return sums
