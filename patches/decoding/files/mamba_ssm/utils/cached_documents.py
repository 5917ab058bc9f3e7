"""Which document a layer's cached states belong to."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mamba_ssm.utils.packing import for_each_row, may_read

UNKNOWN = -1  # The number of a row that has had only padding, or no seq_idx


def has_padding(seq_idx: Tensor | None) -> bool:
    """A decoding step cannot skip a token, so such a call must go through the scan."""
    return seq_idx is not None and may_read(seq_idx) and bool((seq_idx < 0).any())


def _first_number(seq_idx: Tensor) -> Tensor:
    """That of each row's first token that is not padding. Negative if there is none."""
    return seq_idx.gather(1, (seq_idx >= 0).int().argmax(dim=1, keepdim=True))[:, 0]


def forget_ended_documents(inference_params: Any, layer_idx: int, seq_idx: Tensor | None, *states: Tensor) -> None:
    """Clear the states of each row that does not continue its last document, and note the number that it now ends with.

    Call it before each piece. The numbers are changed in place, so that a CUDA graph can hold them.
    """
    if inference_params.seqlen_offset == 0 and layer_idx in getattr(inference_params, "last_seq_idx", {}):
        inference_params.last_seq_idx[layer_idx].fill_(UNKNOWN)
    if seq_idx is None:
        return

    numbers, rows = vars(inference_params).setdefault("last_seq_idx", {}), len(states[0])
    if len(numbers.get(layer_idx, ())) < rows:
        numbers[layer_idx] = torch.full((rows,), UNKNOWN, device=seq_idx.device)
    before, first, last = numbers[layer_idx][:rows], _first_number(seq_idx), _first_number(seq_idx.flip(1))
    if inference_params.seqlen_offset > 0:
        if seq_idx.shape[1] == 1 and may_read(first) and ((first == 0) & (before > 0)).any():
            raise ValueError(
                "A decoded token has the seq_idx 0, but its row's last document has a higher number. To continue that "
                "document, pass its number or no seq_idx. To begin another, pass a higher number."
            )
        ended = (before >= 0) & (first >= 0) & (first != before)
        for state in states:
            state.masked_fill_(for_each_row(ended, state), 0)
    before.copy_(torch.where(last >= 0, last, before))
