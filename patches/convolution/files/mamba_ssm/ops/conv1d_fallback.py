"""The convolution of conv1d.py in PyTorch.

Like the kernels, it sums in float32 and rounds once. The convolution is depthwise, so it takes a few channels at a
time, which bounds the memory at any length.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

PIECE_NUMEL = 2**26


def _pieces(x: Tensor) -> list[slice]:
    batch, dim, seqlen = x.shape
    step = max(PIECE_NUMEL // max(batch * seqlen, 1), 1)
    return [slice(start, start + step) for start in range(0, dim, step)]


def _widened(t: Tensor) -> Tensor:
    return t.to(torch.promote_types(t.dtype, torch.float32), memory_format=torch.contiguous_format)


def _shifted(t: Tensor, lag: int, seq_idx: Tensor | None) -> Tensor:
    """For each token, t at `lag` tokens before it (after it, if negative), or 0 where its sequence has none there."""

    def shift(u: Tensor) -> Tensor:
        start = max(-lag, 0)
        return F.pad(u, (max(lag, 0), start))[..., start : start + u.shape[-1]]

    if lag == 0:
        return t
    return shift(t) if seq_idx is None else torch.where((shift(seq_idx) == seq_idx)[:, None], shift(t), 0)


def _convolve(t: Tensor, weight: Tensor, seq_idx: Tensor | None, direction: int = 1) -> Tensor:
    """The causal convolution, or with direction=-1 its transpose."""
    out = t * weight[:, -1:]
    for lag in range(1, weight.shape[1]):
        out.addcmul_(_shifted(t, direction * lag, seq_idx), weight[:, -1 - lag, None])
    return out


def _preactivation(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, piece: slice) -> Tensor:
    out = _convolve(x, weight[piece], seq_idx)
    return out if bias is None else out.add_(bias[piece, None])


def _without_padding(t: Tensor, seq_idx: Tensor | None) -> Tensor:
    return t if seq_idx is None else torch.where(seq_idx[:, None] >= 0, t, 0)


def _silu_backward(dy: Tensor, y: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.ops.aten.silu_backward(dy, y)  # One pass, but it has no derivative
    return dy * y.sigmoid() * (1 + y * (-y).sigmoid())


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool) -> Tensor:
    batch, dim, seqlen = x.shape
    assert weight.dim() == 2 and weight.shape[0] == dim
    assert seq_idx is None or seq_idx.shape == (batch, seqlen)
    out = torch.empty_like(x)
    for piece in _pieces(x):
        y = _preactivation(_widened(x[:, piece]), weight, bias, seq_idx, piece)
        out[:, piece] = _without_padding(F.silu(y) if silu else y, seq_idx)
    return out


def backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, seq_idx: Tensor | None, dx: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of x, the weight and the bias. Autograd can differentiate them again."""
    dx = torch.empty_like(x) if dx is None else dx
    dweight = torch.empty_like(weight)
    dbias = None if bias is None else torch.empty_like(bias)
    for piece in _pieces(x):
        x_piece = _without_padding(_widened(x[:, piece]), seq_idx)
        dy = _without_padding(_widened(dout[:, piece]), seq_idx)
        if silu:
            dy = _silu_backward(dy, _preactivation(x_piece, weight, bias, seq_idx, piece))
        dx[:, piece] = _convolve(dy, weight[piece], seq_idx, direction=-1)
        for lag in range(weight.shape[1]):
            dweight[piece, -1 - lag] = (dy * _shifted(x_piece, lag, seq_idx)).sum((0, 2))
        if dbias is not None:
            dbias[piece] = dy.sum((0, 2))
    return dx, dweight, dbias


def update(x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    conv_state.copy_(torch.cat([conv_state[..., 1:], x[..., None]], dim=-1))
    y = (conv_state.to(torch.promote_types(x.dtype, torch.float32)) * weight).sum(dim=-1)
    y = y if bias is None else y + bias
    return (F.silu(y) if silu else y).to(x.dtype)
