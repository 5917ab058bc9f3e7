"""Several documents in one row of a batch."""

from __future__ import annotations

import torch
from torch import Tensor


def may_read(t: Tensor) -> bool:
    """Whether the host may look at t's values to check them. While a CUDA graph is recorded it may not."""
    return not (t.device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def for_each_row(flags: Tensor, state: Tensor) -> Tensor:
    """One flag for each row of `state`, in a shape that spreads over the rest of that row."""
    return flags.view(-1, *[1] * (state.dim() - 1))


def number_documents(seq_idx: Tensor | None) -> Tensor | None:
    """seq_idx as the kernels need it: int32, from 0 in each row, and with a number of its own for each document.

    They take tokens with equal numbers for one document even across another, and give the initial state to number 0.

    Negative numbers mark padding, which ends no document. It gets ~n, where n is the document before it, or 0.

        -1  7  7 -1  7  3  7 -1
        ~0  0  0 ~0  0  1  2 ~2
    """
    if seq_idx is None:
        return None
    is_real = seq_idx >= 0
    last_real = (torch.arange(seq_idx.shape[1], device=seq_idx.device) * is_real).cummax(dim=1).values
    filled = seq_idx.gather(1, last_real)
    before = torch.cat([filled[:, :1], filled[:, :-1]], dim=1)
    numbers = ((filled != before) & (before >= 0)).cumsum(dim=1, dtype=torch.int32)
    return torch.where(is_real, numbers, ~numbers).contiguous()


def seq_idx_from_cu_seqlens(cu_seqlens: Tensor, batch: int, seqlen: int) -> Tensor:
    """cu_seqlens counts the tokens of all rows, one row after the other."""
    if batch > 1 and may_read(cu_seqlens):
        edges = set(cu_seqlens.tolist())
        rows = set(range(0, batch * seqlen + 1, seqlen))
        if not (edges <= rows or edges >= rows):
            raise ValueError(
                f"cu_seqlens divides a row, but does not mark the end of each of the {batch} rows of {seqlen} tokens. "
                "Count the tokens of all rows in it, or pass seq_idx."
            )
    tokens = torch.arange(batch * seqlen, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return torch.bucketize(tokens, cu_seqlens.contiguous(), right=True, out_int32=True).view(batch, seqlen)
