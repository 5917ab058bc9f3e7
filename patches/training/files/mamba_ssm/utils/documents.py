"""Where the documents of a packed batch begin, from any of the ways in which collators mark them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.utils.packing import may_read


def can_read_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values: not in a graph that is being compiled or captured."""
    return not (torch.compiler.is_compiling() or tensor.is_meta) and may_read(tensor)


def document_starts(
    real: Tensor,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> Tensor:
    """True at the first token of each document that follows another in its row.

    `real` (batch, seqlen) is False at padding, whose marks mean nothing: each token is compared with the last real one
    before it. A document begins where `seq_idx` changes, where `cu_seqlens` says so, or where `position_ids` fails
    to grow.
    """
    places = torch.arange(real.shape[1], device=real.device)
    last_real = F.pad(torch.where(real, places, -1).cummax(dim=1).values[:, :-1], (1, 0), value=-1)

    def with_earlier(name: str, marks: Tensor) -> tuple[Tensor, Tensor]:
        if marks.shape not in (real.shape, (1, real.shape[1]), real.shape[1:]):
            raise ValueError(
                f"{name} has the shape {tuple(marks.shape)}, but the tokens have {tuple(real.shape)}. "
                "Give one value for each token."
            )
        marks = marks.to(real.device).expand_as(real)
        return marks, marks.gather(1, last_real.clamp(min=0))

    starts = torch.zeros_like(real)
    if seq_idx is not None:
        starts = starts | torch.ne(*with_earlier("seq_idx", seq_idx))
    if cu_seqlens is not None:
        starts = starts | torch.ne(*with_earlier("cu_seqlens", _numbers_from(cu_seqlens, real)))
    if position_ids is not None:
        starts = starts | torch.le(*with_earlier("position_ids", position_ids))
    return starts & real & (last_real >= 0)


def _numbers_from(cu_seqlens: Tensor, real: Tensor) -> Tensor:
    """Each token's document. cu_seqlens counts through all rows, either with the padding or without."""
    ends = torch.as_tensor(cu_seqlens, device=real.device).long().contiguous()
    if ends.dim() != 1 or len(ends) < 2:
        raise ValueError(f"cu_seqlens has the shape {tuple(ends.shape)}. Give 0, then the end of each document.")
    skips_padding = ends[-1] == real.sum()
    covers = skips_padding | (ends[-1] == real.numel()) | ((ends[-1] < real.numel()) & (len(real) == 1))
    if can_read_values(ends) and not (covers & (ends[0] == 0) & (ends.diff() >= 0).all()):
        raise ValueError(
            f"cu_seqlens must rise from 0 to the number of tokens in the batch, {real.numel()}, but it goes from "
            f"{int(ends[0])} to {int(ends[-1])}, or falls on the way. Correct it, or pass seq_idx instead."
        )
    places = torch.arange(real.numel(), device=real.device)
    places = torch.where(skips_padding, real.flatten().cumsum(0) - 1, places)
    return torch.bucketize(places, ends, right=True).view(real.shape)


def seq_idx_from_position_ids(position_ids: Tensor, tokens: Tensor) -> Tensor | None:
    """seq_idx for `tokens` (batch, seqlen). None if no row has two documents."""
    starts = document_starts(torch.ones_like(tokens, dtype=torch.bool), position_ids=position_ids)
    return None if can_read_values(starts) and not starts.any() else starts.cumsum(dim=1, dtype=torch.int32)


def attention_mask(real: Tensor, document: Tensor, causal: bool = True) -> Tensor:
    """(batch, 1, query, key): True for the real tokens of a query's document. Padding sees itself, to stay finite."""
    seen = (document[:, None, :, None] == document[:, None, None, :]) & real[:, None, None]
    return (seen.tril() if causal else seen) | torch.eye(real.shape[1], dtype=torch.bool, device=real.device)
