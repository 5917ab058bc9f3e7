"""seq_idx in the form that Mamba-1's scan reads."""

from __future__ import annotations

import torch
from torch import Tensor


def mark_documents(seq_idx: Tensor | None) -> Tensor | None:
    """(batch, seqlen) int8: the sum of 1 where the state is dropped, and 2 for padding, which adds nothing to it.

    The state is dropped wherever seq_idx changes, but for the padding with which a row may begin.
    """
    if seq_idx is None:
        return None
    real, previous = seq_idx >= 0, torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], dim=1)
    drops = (seq_idx != previous) & (real.cumsum(dim=1) > real)
    return drops.to(torch.int8).add_(~real, alpha=2)
