"""Several documents in one row of a batch."""

import torch


def number_documents(seq_idx):
    """seq_idx as the kernels need it: int32, from 0 in each row, and with a number of its own for each document.

    They take tokens with equal numbers for one document even across another, and give the initial state to
    number 0. Negative numbers mark padding, and stay negative.
    """
    if seq_idx is None:
        return None
    starts = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], dim=1)
    return starts.cumsum(dim=1, dtype=torch.int32).masked_fill_(seq_idx < 0, -1).contiguous()
