"""The convolution of conv1d.py on causal_conv1d's kernels. Importing this raises ImportError without that package.

A package that has HAS_64BIT_OFFSETS takes every call as it comes. For the released ones, this module sees to:

- Layouts. The kernels take widths 2 to 4. With the channels last, they need the channels, the other strides and the
  start to be multiples of 8, and they take seq_idx only then. A tensor that a copy makes fit is copied.
- Reach. Offsets are unsigned 32-bit numbers, so past 2**32 elements they wrap to the tensor's start, without a fault.
  The convolution is depthwise, so such a call runs on compact copies of a few channels at a time.
- Padding. The forward kernel gives 0 there, but the backward kernel takes those tokens for ordinary ones.
"""

from __future__ import annotations

import torch
from packaging import version
from torch import Tensor

import causal_conv1d
from mamba_ssm.ops.triton.indexing import GRID_LIMIT, reach
from mamba_ssm.utils.gradients import without_gradient

try:
    from causal_conv1d.cpp_functions import causal_conv1d_bwd_function as _bwd
    from causal_conv1d.cpp_functions import causal_conv1d_fwd_function as _fwd
except ImportError:  # Releases before 1.5.1 have these two signatures in the extension itself
    from causal_conv1d_cuda import causal_conv1d_bwd as _bwd
    from causal_conv1d_cuda import causal_conv1d_fwd as _fwd

TAKES_EVERY_CALL = getattr(causal_conv1d, "HAS_64BIT_OFFSETS", False)
KNOWS_PADDING = version.parse(getattr(causal_conv1d, "__version__", "0")).release >= (1, 5, 3)
MAX_REACH = 2**32
MAX_CHANNEL_LAST_SEQLEN = GRID_LIMIT * 64  # That kernel's grid has a block for every 64 tokens
PIECE_NUMEL = 2**28  # Bounds the memory that the copies take


def _reaches(*tensors: Tensor | None) -> bool:
    return all(t is None or reach(t) <= MAX_REACH for t in tensors)


def _wants_channels_last(x: Tensor, seq_idx: Tensor | None) -> bool:
    return seq_idx is not None or x.stride(2) != 1


def has_kernel(x: Tensor, weight: Tensor, seq_idx: Tensor | None) -> bool:
    """Whether forward() and backward() take this call."""
    batch, dim, seqlen = x.shape
    return TAKES_EVERY_CALL or (
        2 <= weight.shape[1] <= 4
        and (dim % 8 == 0 or not _wants_channels_last(x, seq_idx))
        and (seq_idx is None or seqlen <= MAX_CHANNEL_LAST_SEQLEN)
        and batch * seqlen * 8 <= MAX_REACH  # The smallest piece
    )


def has_update_kernel(x: Tensor, conv_state: Tensor, weight: Tensor) -> bool:
    """Whether update() takes this call. It writes to conv_state, so a copy is no help."""
    return TAKES_EVERY_CALL or (2 <= weight.shape[1] <= 4 and _reaches(x, conv_state))


def _has_layout(t: Tensor, channels_last: bool) -> bool:
    if not channels_last:
        return t.stride(2) == 1
    return t.stride(1) == 1 and t.stride(2) > 1 and t.stride(0) % 8 == t.stride(2) % 8 == t.storage_offset() % 8 == 0


def _compact(t: Tensor, channels_last: bool) -> Tensor:
    return (t.new_empty(t.mT.shape).mT if channels_last else t.new_empty(t.shape)).copy_(t)


def _laid_out(t: Tensor, channels_last: bool) -> Tensor:
    return t if _has_layout(t, channels_last) else _compact(t, channels_last)


def _plan(x: Tensor, seq_idx: Tensor | None, *others: Tensor | None) -> tuple[bool, list[slice]]:
    """Whether to call the channel-last kernel, and the slices of the channels if one call cannot take them all."""
    batch, dim, seqlen = x.shape
    channels_last = _wants_channels_last(x, seq_idx) and seqlen <= MAX_CHANNEL_LAST_SEQLEN
    if _reaches(x, *others) and channels_last == _wants_channels_last(x, seq_idx):
        return channels_last, []
    step = max(PIECE_NUMEL // (batch * seqlen) // 8, 1) * 8
    return channels_last, [slice(start, start + step) for start in range(0, dim, step)]


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool) -> Tensor:
    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _fwd(x, weight, bias, seq_idx, None, None, silu)

    if TAKES_EVERY_CALL:
        return kernel(x, weight, bias)
    channels_last, pieces = _plan(x, seq_idx)
    if not pieces:
        return kernel(_laid_out(x, channels_last), weight, bias)
    out = torch.empty_like(x)
    for piece in pieces:
        out[:, piece] = kernel(_compact(x[:, piece], channels_last), weight[piece], _part(bias, piece))
    return out


def _part(bias: Tensor | None, piece: slice) -> Tensor | None:
    return None if bias is None else bias[piece]


def backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, seq_idx: Tensor | None, dx: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    def kernel(
        x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, dx: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return tuple(_bwd(x, weight, bias, dout, seq_idx, None, None, dx, False, silu)[:3])

    if TAKES_EVERY_CALL:
        return kernel(x, weight, bias, dout if 1 in dout.stride()[1:] else dout.contiguous(), dx)
    if seq_idx is not None and KNOWS_PADDING:
        dout = torch.where(seq_idx[..., None] >= 0, dout.mT, dout.new_zeros(()), out=dout.new_empty(dout.mT.shape)).mT
    channels_last, pieces = _plan(x, seq_idx, dout, dx)
    if not pieces:
        written = dx if dx is not None and _has_layout(dx, channels_last) else None
        result, *rest = kernel(_laid_out(x, channels_last), weight, bias, _laid_out(dout, channels_last), written)
        return result if dx is None or written is not None else dx.copy_(result), rest[0], rest[1]
    dx = torch.empty_like(x) if dx is None else dx
    dweight = torch.empty_like(weight)
    dbias = None if bias is None else torch.empty_like(bias)
    for piece in pieces:
        x_piece, dout_piece = _compact(x[:, piece], channels_last), _compact(dout[:, piece], channels_last)
        dx[:, piece], dweight[piece], dbias_piece = kernel(x_piece, weight[piece], _part(bias, piece), dout_piece, None)
        if dbias is not None:
            dbias[piece] = dbias_piece
    return dx, dweight, dbias


def update(x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    token = x if TAKES_EVERY_CALL else x.to(conv_state.dtype)
    out = causal_conv1d.causal_conv1d_update(token, conv_state, weight, bias, "silu" if silu else None).to(x.dtype)
    message = "A decoding step has no backward pass. Train on whole sequences."
    return without_gradient(out, (x, conv_state, weight, bias), message)
