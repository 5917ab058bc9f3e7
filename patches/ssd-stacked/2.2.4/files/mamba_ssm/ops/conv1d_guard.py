"""The functions of causal_conv1d that this package calls, made safe for tensors of any reach.

causal_conv1d computes offsets in unsigned 32 bits. Past 2**32 elements it wraps to the start of the
tensor and gives wrong numbers without a fault. Tensors that fit are passed on as they are. For the
rest, the convolution is depthwise, so it runs on compact copies of a few channels at a time.

A causal_conv1d that has HAS_64BIT_OFFSETS needs none of this, and is called directly.

Importing this module raises ImportError if causal_conv1d is not installed.
"""

import torch

import causal_conv1d
from causal_conv1d import causal_conv1d_update as _update

try:
    from causal_conv1d.cpp_functions import causal_conv1d_bwd_function as _bwd, causal_conv1d_fwd_function as _fwd
except ImportError:  # Releases before 1.5.1 have these two signatures in the extension itself
    from causal_conv1d_cuda import causal_conv1d_bwd as _bwd, causal_conv1d_fwd as _fwd

MAX_SPAN = 2**32
MAX_GRID = 65535
MAX_CHANNEL_LAST_SEQLEN = MAX_GRID * 64  # That kernel's grid has a block for every 64 tokens
PIECE_NUMEL = 2**28  # Bounds the memory that the copies take


def _fits(*tensors):
    """Whether 32-bit offsets reach all of each tensor, and all of an output of its shape."""
    return all(
        t.numel() <= MAX_SPAN and sum((size - 1) * stride for size, stride in zip(t.shape, t.stride())) < MAX_SPAN
        for t in tensors if t is not None
    )


def _is_channel_last(x):
    return x.stride(1) == 1 and x.stride(2) > 1


def _fits_grid(x):
    return x.shape[2] <= MAX_CHANNEL_LAST_SEQLEN or not _is_channel_last(x)


def _channel_pieces(x, seq_idx, *states):
    """Slices of the channels of x (batch, dim, seqlen), each small enough once it is compact."""
    batch, dim, seqlen = x.shape
    if any(state is not None for state in states):
        raise ValueError(f"causal_conv1d with initial or final states is limited to tensors that span 2**32 elements "
                         f"and to {MAX_CHANNEL_LAST_SEQLEN} tokens; got shape {tuple(x.shape)}, strides {x.stride()}")
    if seq_idx is not None and not _fits_grid(x):
        raise ValueError(f"causal_conv1d with seq_idx is limited to {MAX_CHANNEL_LAST_SEQLEN} tokens; got {seqlen}")
    if batch * seqlen * 8 > MAX_SPAN:
        raise ValueError(f"causal_conv1d is limited to batch * seqlen <= {MAX_SPAN // 8}; got {batch} * {seqlen}")
    step = max(PIECE_NUMEL // (batch * seqlen) // 8, 1) * 8  # The channel-last kernel needs a multiple of 8
    return [slice(start, start + step) for start in range(0, dim, step)]


def _compact(piece, like):
    batch, dim, seqlen = piece.shape
    if _is_channel_last(like) and _fits_grid(like):
        return piece.new_empty(batch, seqlen, dim).transpose(1, 2).copy_(piece)
    return piece.new_empty(batch, dim, seqlen).copy_(piece)


def causal_conv1d_fwd_function(x, weight, bias, seq_idx, initial_states, final_states_out, silu_activation):
    if _fits(x, initial_states, final_states_out) and _fits_grid(x):
        return _fwd(x, weight, bias, seq_idx, initial_states, final_states_out, silu_activation)
    pieces = _channel_pieces(x, seq_idx, initial_states, final_states_out)
    out = torch.empty_like(x)
    for piece in pieces:
        out[:, piece] = _fwd(_compact(x[:, piece], x), weight[piece], bias[piece] if bias is not None else None,
                             seq_idx, None, None, silu_activation)
    return out


def causal_conv1d_bwd_function(x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx,
                               return_dinitial_states, silu_activation):
    if _fits(x, dout, dx, initial_states, dfinal_states) and _fits_grid(x):
        return _bwd(x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx,
                    return_dinitial_states, silu_activation)
    pieces = _channel_pieces(x, seq_idx, initial_states, dfinal_states)
    dx = torch.empty_like(x) if dx is None else dx
    dweight = torch.empty_like(weight)
    dbias = torch.empty_like(bias) if bias is not None else None
    for piece in pieces:
        dx[:, piece], dweight[piece], dbias_piece, *_ = _bwd(
            _compact(x[:, piece], x), weight[piece], bias[piece] if bias is not None else None,
            _compact(dout[:, piece], x), seq_idx, None, None, None, False, silu_activation
        )
        if bias is not None:
            dbias[piece] = dbias_piece
    return dx, dweight, dbias, None


def _with_unit_stride(t):
    return t if 1 in t.stride()[1:] else t.contiguous()


class GuardedConv1dFn(torch.autograd.Function):

    @staticmethod
    def forward(ctx, x, weight, bias, seq_idx, silu_activation):
        ctx.save_for_backward(x, weight, bias, seq_idx)
        ctx.silu_activation = silu_activation
        return causal_conv1d_fwd_function(x, weight, bias, seq_idx, None, None, silu_activation)

    @staticmethod
    def backward(ctx, dout):
        x, weight, bias, seq_idx = ctx.saved_tensors
        dx, dweight, dbias, *_ = causal_conv1d_bwd_function(
            x, weight, bias, _with_unit_stride(dout), seq_idx, None, None, None, False, ctx.silu_activation
        )
        return dx, dweight, dbias if bias is not None else None, None, None


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, *, activation=None):
    """
    Argument:
        x: (batch, dim, seqlen)
        weight: (dim, width)
        bias: (dim,)
        seq_idx: (batch, seqlen)
    Return:
        out: (batch, dim, seqlen)
    """
    assert activation in [None, "silu", "swish"]
    bias, seq_idx = [t.contiguous() if t is not None else None for t in (bias, seq_idx)]
    return GuardedConv1dFn.apply(_with_unit_stride(x), weight, bias, seq_idx, activation is not None)


def causal_conv1d_update(x, conv_state, weight, bias=None, activation=None):
    """One decoding step. conv_state is updated in place, so a batch that does not fit is halved, not copied."""
    if _fits(x, conv_state):
        return _update(x, conv_state, weight, bias, activation)
    if x.shape[0] == 1:
        raise ValueError(f"causal_conv1d_update is limited to batch rows that span 2**32 elements; "
                         f"got strides {x.stride()} and {conv_state.stride()}")
    return torch.cat([causal_conv1d_update(*half, weight, bias, activation)
                      for half in zip(x.chunk(2), conv_state.chunk(2))])


def _guarded_varlen_states(x, cu_seqlens, state_len):
    """This one is a Triton kernel: its offsets into x have the type of cu_seqlens, and those into the result are int32."""
    cu_seqlens = cu_seqlens.long()
    step = min(2**31 // (state_len * x.shape[1]), MAX_GRID)
    nseqs = cu_seqlens.shape[0] - 1
    if nseqs <= step:
        return _varlen_states(x, cu_seqlens, state_len)
    return torch.cat([_varlen_states(x, cu_seqlens[i:i + step + 1], state_len) for i in range(0, nseqs, step)])


try:
    from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states as _varlen_states
    causal_conv1d_varlen_states = _guarded_varlen_states
except ImportError:  # Releases before 1.4.0 lack it, and so does this module
    pass

if getattr(causal_conv1d, "HAS_64BIT_OFFSETS", False):
    causal_conv1d_fwd_function, causal_conv1d_bwd_function = _fwd, _bwd
    causal_conv1d_fn, causal_conv1d_update = causal_conv1d.causal_conv1d_fn, _update


# The fused paths call these two by their names in the extension
causal_conv1d_fwd, causal_conv1d_bwd = causal_conv1d_fwd_function, causal_conv1d_bwd_function
