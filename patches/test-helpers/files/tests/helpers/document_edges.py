"""Where the documents of a packed row begin, for the references."""

import torch


def document_starts(seq_idx):
    """True at each token that begins a document but its row's first. Padding, with a negative number, is skipped."""
    starts = []
    for row in seq_idx.tolist():
        last = None
        for number in row:
            starts.append(number >= 0 and last not in (None, number))
            last = number if number >= 0 else last
    return torch.tensor(starts, device=seq_idx.device).view(seq_idx.shape)
