"""seq_idx for a Mamba-3 layer, whose kernels know only cu_seqlens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.utils.packing import for_each_row


def by_documents(layer: Any, u: Tensor, seq_idx: Tensor, states: Sequence[Tensor] | None, resuming: bool) -> Tensor:
    """The layer's output, with every row's documents put into one packed row, without the padding. That gives 0.

    `states` has one entry for each row. If resuming, the row's first document starts from it. It is left with
    the last one's. The number of documents decides the kernels' grids, so this waits for the GPU.
    """
    if seq_idx.shape != u.shape[:2]:
        raise ValueError(f"seq_idx has the shape {tuple(seq_idx.shape)}, but u has {tuple(u.shape[:2])} tokens")
    if states is not None and not resuming:
        for state in states:
            state.zero_()

    rows, columns = (seq_idx >= 0).nonzero(as_tuple=True)
    if len(rows) == 0:  # The parameters still get a gradient, which data parallelism waits for
        return 0 * layer._mix(u[:1, :1].nan_to_num(), None, None, False).expand_as(u)
    numbers = seq_idx[rows, columns]
    opens_row = F.pad(rows[1:] != rows[:-1], (1, 0), value=True)
    (firsts,) = (opens_row | F.pad(numbers[1:] != numbers[:-1], (1, 0))).nonzero(as_tuple=True)
    cu_seqlens = F.pad(firsts, (0, 1), value=len(rows)).int()
    packed = u[rows, columns][None]

    if states is None:
        out = layer._mix(packed, cu_seqlens, None, False)
    else:
        # From here on, one entry for each document
        row, opens_row = rows[firsts], opens_row[firsts]
        closes_row = opens_row.roll(-1)
        own_states = [state[row].masked_fill(for_each_row(~opens_row, state), 0) for state in states]
        out = layer._mix(packed, cu_seqlens, own_states, resuming)
        for state, own in zip(states, own_states):
            state.copy_(state[: len(u)].index_put((row[closes_row],), own[closes_row]))  # One prompt fills all rows
    return out.new_zeros(*u.shape[:2], out.shape[-1]).index_put((rows, columns), out[0])
