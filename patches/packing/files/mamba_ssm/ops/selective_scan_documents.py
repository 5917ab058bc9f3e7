"""seq_idx in the form that Mamba-1's scan reads."""

from __future__ import annotations

import torch
from torch import Tensor


def mark_documents(numbers: Tensor | None) -> Tensor | None:
    """From number_documents' result, (batch, seqlen) int8: 1 where a later document starts, and 2 for padding."""
    if numbers is None:
        return None
    padding = numbers < 0
    documents = torch.where(padding, ~numbers, numbers)
    starts = documents != torch.cat([documents[:, :1], documents[:, :-1]], dim=1)
    return starts.to(torch.int8).masked_fill(padding, 2)
