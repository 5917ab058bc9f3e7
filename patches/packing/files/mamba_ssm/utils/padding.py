"""Padding in Mamba-2's scan, whose kernels know only documents."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def skip_padding(dt: Tensor, seq_idx: Tensor) -> tuple[Tensor, Tensor]:
    """dt (batch, seqlen, nheads) and seq_idx as number_documents() gives it, such that states pass through padding.

    Padding gets its document's number, and a dt of -inf. For that the kernels take no step, whatever dt_limit is.
    """
    return dt.masked_fill(seq_idx[..., None] < 0, -math.inf), torch.maximum(seq_idx, ~seq_idx)
