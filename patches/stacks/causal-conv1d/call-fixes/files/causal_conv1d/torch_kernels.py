"""The three functions of the extension causal_conv1d_cuda in plain PyTorch, for tensors that no kernel takes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _inputs(x: Tensor, initial_states: Tensor | None, width: int) -> Tensor:
    """x, after its initial states or as many zeros."""
    if initial_states is None:
        return F.pad(_precise(x), (width - 1, 0))
    return torch.cat([_precise(initial_states), _precise(x)], dim=2)


def _seen(tensor: Tensor, seq_idx: Tensor | None, lag: int) -> Tensor:
    """Zeros at the tokens whose input `lag` tokens back is from another sequence."""
    if seq_idx is None:
        return tensor
    sources = (torch.arange(seq_idx.shape[1], device=seq_idx.device) - lag).clamp(min=0)
    return torch.where((seq_idx[:, sources] == seq_idx)[:, None], tensor, 0)


def _without_padding(tensor: Tensor, seq_idx: Tensor | None) -> Tensor:
    return tensor if seq_idx is None else torch.where(seq_idx[:, None] >= 0, tensor, 0)


def _convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None) -> Tensor:
    """The outputs before the activation."""
    width = weight.shape[1]
    seqlen = inputs.shape[2] - (width - 1)
    out = inputs.new_zeros(()) if bias is None else bias[:, None]
    for tap in range(width):
        out = out + weight[:, tap, None] * _seen(inputs[:, :, tap : tap + seqlen], seq_idx, width - 1 - tap)
    return out


def causal_conv1d_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    out: Tensor,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> None:
    inputs = _inputs(x, initial_states, weight.shape[1])
    result = _convolve(inputs, weight, bias, seq_idx)
    out.copy_(_without_padding(F.silu(result) if silu_activation else result, seq_idx))
    if final_states_out is not None:
        final_states_out.copy_(inputs[:, :, x.shape[2] :])


def causal_conv1d_bwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor | None,
    dinitial_states: Tensor | None,
    silu_activation: bool,
) -> None:
    seqlen, width = x.shape[2], weight.shape[1]
    inputs, grad = _inputs(x, initial_states, width), _precise(dout)
    if silu_activation:
        grad = torch.ops.aten.silu_backward(grad, _convolve(inputs, weight, bias, seq_idx))
    grad = _without_padding(grad, seq_idx)
    dinputs = torch.zeros_like(inputs)
    for tap in range(width):
        lag = width - 1 - tap
        dinputs[:, :, tap : tap + seqlen] += weight[:, tap, None] * _seen(grad, seq_idx, lag)
        dweight[:, tap] += _seen(grad * inputs[:, :, tap : tap + seqlen], seq_idx, lag).sum((0, 2))
    if dbias is not None:
        dbias += grad.sum((0, 2))
    if dfinal_states is not None:
        dinputs[:, :, seqlen:] += dfinal_states
    dx.copy_(dinputs[:, :, width - 1 :])
    if dinitial_states is not None:
        dinitial_states.copy_(dinputs[:, :, : width - 1])


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> None:
    (batch, dim, seqlen), state_len, width = x.shape, conv_state.shape[2], weight.shape[1]
    rows = torch.arange(batch, device=x.device)
    state_rows = rows if conv_state_indices is None else conv_state_indices.long()
    rows, state_rows = rows[state_rows >= 0], state_rows[state_rows >= 0]  # A negative index marks padding

    def slots(advance: int) -> Tensor:
        """Where a state keeps its tokens, from the oldest to the newest."""
        order = torch.arange(state_len, device=x.device)
        if cache_seqlens is not None:
            order = (order + cache_seqlens[rows, None, None] + advance) % state_len
        return order.expand(len(rows), dim, state_len)

    state = conv_state[state_rows]
    tokens = _inputs(x[rows], state.gather(2, slots(0)), width)
    result = _convolve(tokens[:, :, state_len - (width - 1) :], weight, bias, None)
    out.zero_()
    out[rows] = (F.silu(result) if silu_activation else result).to(out.dtype)
    conv_state[state_rows] = state.scatter(2, slots(seqlen), tokens[:, :, seqlen:].to(state.dtype))
