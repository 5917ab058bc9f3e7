"""Several documents in one row of a batch."""

from __future__ import annotations

import torch
from torch import Tensor


def number_documents(seq_idx: Tensor | None) -> Tensor | None:
    """seq_idx as the kernels need it: int32, from 0 in each row, and with a number of its own for each document.

    They take tokens with equal numbers for one document even across another, and give the initial state to
    number 0. Negative numbers mark padding, and stay negative.
    """
    if seq_idx is None:
        return None
    starts = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], dim=1)
    return starts.cumsum(dim=1, dtype=torch.int32).masked_fill_(seq_idx < 0, -1).contiguous()


def seq_idx_from_cu_seqlens(cu_seqlens: Tensor, batch: int, seqlen: int) -> Tensor:
    """cu_seqlens counts the tokens of all rows, one row after the other."""
    if batch > 1:
        edges = set(cu_seqlens.tolist())
        rows = set(range(0, batch * seqlen + 1, seqlen))
        if not (edges <= rows or edges >= rows):
            raise ValueError(
                f"cu_seqlens divides a row, but does not mark the end of each of the {batch} rows of {seqlen} tokens. "
                "Count the tokens of all rows in it, or pass seq_idx."
            )
    tokens = torch.arange(batch * seqlen, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return torch.bucketize(tokens, cu_seqlens.contiguous(), right=True, out_int32=True).view(batch, seqlen)
