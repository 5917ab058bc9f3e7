"""Whether the extension takes these types and layouts. It refuses most others, and faults on the misaligned."""

import torch


def _takes_parameters(x, weight, bias):
    return (
        x.dim() == 3
        and x.numel() > 0
        and torch.float64 not in (x.dtype, weight.dtype)
        and 2 <= weight.shape[-1] <= 4
        and (bias is None or (bias.dtype == weight.dtype and bias.stride(-1) == 1))
    )


def _takes_index(index):
    return index is None or (index.dtype == torch.int32 and index.is_contiguous())


def _is_dense(tensor, axis):
    return tensor.shape[axis] == 1 or tensor.stride(axis) == 1


def _is_aligned(tensor, axis):
    """Whether each run along `axis` starts on 16 bytes, which is what the extension moves at a time."""
    step = 16 // tensor.element_size()
    return tensor.storage_offset() % step == 0 and all(
        tensor.shape[other] == 1 or tensor.stride(other) % step == 0 for other in (0, 3 - axis)
    )


def takes_convolution(x, weight, bias, seq_idx, result, states, dout=None, dfinal_states=None):
    """`result` is out or dx. `states` holds the initial and final states, or the initial ones and their gradient."""
    states = [state for state in states if state is not None]
    if not (_takes_parameters(x, weight, bias) and _takes_index(seq_idx)):
        return False
    if any(t is not None and (t.dtype != x.dtype or t.dim() != 3) for t in (result, dout, dfinal_states, *states)):
        return False
    axis = 1 if x.stride(1) == 1 and x.stride(2) > 1 else 2
    inputs = [x, dout] if dout is not None and dout.stride(axis) == 1 else [x]  # It copies any other dout
    if not all(_is_dense(t, axis) for t in (x, result, *states)):
        return False
    if axis == 1:
        return (
            x.shape[1] % 8 == 0
            and all(t.stride(0) % 8 == t.stride(2) % 8 == 0 for t in inputs)
            and all(_is_aligned(t, axis) for t in (*inputs, result, *states))
        )
    if seq_idx is not None or dfinal_states is not None or states or x.stride(2) != 1:
        return False
    moves_vectors = x.shape[2] * x.element_size() % 16 == 0
    return not moves_vectors or all(_is_aligned(t, axis) for t in (*inputs, result))


def takes_update(x, conv_state, weight, bias, cache_seqlens, conv_state_indices):
    return (
        _takes_parameters(x, weight, bias)
        and conv_state.dtype == x.dtype
        and _takes_index(cache_seqlens)
        and _takes_index(conv_state_indices)
    )
