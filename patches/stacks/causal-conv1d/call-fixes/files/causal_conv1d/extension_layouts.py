"""Whether the extension takes these types and layouts. It refuses most others, and faults on the misaligned."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def _takes_parameters(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        x.dim() == 3
        and x.numel() > 0
        and torch.float64 not in (x.dtype, weight.dtype)
        and 2 <= weight.shape[-1] <= 4
        and (bias is None or (bias.dtype == weight.dtype and bias.stride(-1) == 1))
    )


def _takes_index(index: Tensor | None) -> bool:
    return index is None or (index.dtype == torch.int32 and index.is_contiguous())


def _is_dense(tensor: Tensor, axis: int) -> bool:
    return tensor.shape[axis] == 1 or tensor.stride(axis) == 1


def _is_aligned(tensor: Tensor, axis: int) -> bool:
    """Whether each run along `axis` starts on 16 bytes, which is what the extension moves at a time."""
    step = 16 // tensor.element_size()
    return tensor.storage_offset() % step == 0 and all(
        tensor.shape[other] == 1 or tensor.stride(other) % step == 0 for other in (0, 3 - axis)
    )


def takes_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    result: Tensor,
    states: Sequence[Tensor | None],
    dout: Tensor | None = None,
    dfinal_states: Tensor | None = None,
) -> bool:
    """`result` is out or dx. `states` holds the initial and final states, or the initial ones and their gradient."""
    given = [state for state in states if state is not None]
    if not (_takes_parameters(x, weight, bias) and _takes_index(seq_idx)):
        return False
    if any(t is not None and (t.dtype != x.dtype or t.dim() != 3) for t in (result, dout, dfinal_states, *given)):
        return False
    axis = 1 if x.stride(1) == 1 and x.stride(2) > 1 else 2
    inputs = [x, dout] if dout is not None and dout.stride(axis) == 1 else [x]  # It copies any other dout
    if not all(_is_dense(t, axis) for t in (x, result, *given)):
        return False
    if axis == 1:
        return (
            x.shape[1] % 8 == 0
            and all(t.stride(0) % 8 == t.stride(2) % 8 == 0 for t in inputs)
            and all(_is_aligned(t, axis) for t in (*inputs, result, *given))
        )
    if seq_idx is not None or dfinal_states is not None or given or x.stride(2) != 1:
        return False
    moves_vectors = x.shape[2] * x.element_size() % 16 == 0
    return not moves_vectors or all(_is_aligned(t, axis) for t in (*inputs, result))


def takes_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> bool:
    return (
        _takes_parameters(x, weight, bias)
        and conv_state.dtype == x.dtype
        and _takes_index(cache_seqlens)
        and _takes_index(conv_state_indices)
    )
