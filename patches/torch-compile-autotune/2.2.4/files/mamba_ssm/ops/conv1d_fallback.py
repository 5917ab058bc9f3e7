"""What this package needs of causal_conv1d, in PyTorch, for where that is not installed.

Like the kernels, it sums in float32 and rounds once. The convolution is depthwise, so it takes a few
channels at a time, which bounds the memory at any length.
"""

import warnings

import torch
import torch.nn.functional as F

PIECE_NUMEL = 2**26
_warned = False


def _warn_once():
    global _warned
    if not _warned:
        _warned = True
        warnings.warn("causal_conv1d cannot be imported, so mamba_ssm convolves in PyTorch, which is slower. "
                      "To get its kernels: pip install --no-build-isolation causal-conv1d")


_warn_once._dynamo_marked_constant = True  # torch.compiler.assume_constant_result, without importing the compiler


def _pieces(x):
    batch, dim, seqlen = x.shape
    step = max(PIECE_NUMEL // max(batch * seqlen, 1), 1)
    return [slice(start, start + step) for start in range(0, dim, step)]


def _widened(t):
    return t.to(torch.promote_types(t.dtype, torch.float32), memory_format=torch.contiguous_format)


def _shifted(t, lag, seq_idx):
    """For each token, t at `lag` tokens before it (after it, if negative), or 0 where its sequence has no such token."""
    def shift(u):
        start = max(-lag, 0)
        return F.pad(u, (max(lag, 0), start))[..., start:start + u.shape[-1]]

    if lag == 0:
        return t
    return shift(t) if seq_idx is None else torch.where((shift(seq_idx) == seq_idx)[:, None], shift(t), 0)


def _convolve(t, weight, seq_idx, direction=1):
    """The causal convolution, or with direction=-1 its transpose."""
    out = t * weight[:, -1:]
    for lag in range(1, weight.shape[1]):
        out.addcmul_(_shifted(t, direction * lag, seq_idx), weight[:, -1 - lag, None])
    return out


def _preactivation(x, weight, bias, seq_idx, piece):
    out = _convolve(x, weight[piece], seq_idx)
    return out if bias is None else out.add_(bias[piece, None])


def _without_padding(t, seq_idx):
    """A negative seq_idx marks a padding token."""
    return t if seq_idx is None else torch.where(seq_idx[:, None] >= 0, t, 0)


def _check(x, weight, seq_idx, *states):
    batch, dim, seqlen = x.shape
    assert weight.dim() == 2 and weight.shape[0] == dim
    assert seq_idx is None or seq_idx.shape == (batch, seqlen)
    assert all(state is None for state in states), "initial and final states need the causal_conv1d package"


def causal_conv1d_fwd_function(x, weight, bias, seq_idx, initial_states, final_states_out, silu_activation):
    _check(x, weight, seq_idx, initial_states, final_states_out)
    _warn_once()
    out = torch.empty_like(x)
    for piece in _pieces(x):
        y = _preactivation(_widened(x[:, piece]), weight, bias, seq_idx, piece)
        out[:, piece] = _without_padding(F.silu(y) if silu_activation else y, seq_idx)
    return out


def causal_conv1d_bwd_function(x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx,
                               return_dinitial_states, silu_activation):
    _check(x, weight, seq_idx, initial_states, dfinal_states)
    dx = torch.empty_like(x) if dx is None else dx
    dweight = torch.empty_like(weight)
    dbias = torch.empty_like(bias) if bias is not None else None
    for piece in _pieces(x):
        x_piece = _without_padding(_widened(x[:, piece]), seq_idx)
        dy = _without_padding(_widened(dout[:, piece]), seq_idx)
        if silu_activation:
            dy = torch.ops.aten.silu_backward(dy, _preactivation(x_piece, weight, bias, seq_idx, piece))
        dx[:, piece] = _convolve(dy, weight[piece], seq_idx, direction=-1)
        for lag in range(weight.shape[1]):
            dweight[piece, -1 - lag] = (dy * _shifted(x_piece, lag, seq_idx)).sum((0, 2))
        if bias is not None:
            dbias[piece] = dy.sum((0, 2))
    return dx, dweight, dbias, None


class FallbackConv1dFn(torch.autograd.Function):

    @staticmethod
    def forward(ctx, x, weight, bias, seq_idx, silu_activation):
        ctx.save_for_backward(x, weight, bias, seq_idx)
        ctx.silu_activation = silu_activation
        return causal_conv1d_fwd_function(x, weight, bias, seq_idx, None, None, silu_activation)

    @staticmethod
    def backward(ctx, dout):
        x, weight, bias, seq_idx = ctx.saved_tensors
        dx, dweight, dbias, _ = causal_conv1d_bwd_function(
            x, weight, bias, dout, seq_idx, None, None, None, False, ctx.silu_activation
        )
        return dx, dweight, dbias, None, None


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
    return FallbackConv1dFn.apply(x, weight, bias, seq_idx, activation is not None)


def causal_conv1d_varlen_states(x, cu_seqlens, state_len):
    """The last tokens of each sequence in x (total_tokens, dim), after zeros if it is short: (batch, dim, state_len)."""
    rows = cu_seqlens[1:, None].long() + torch.arange(-state_len, 0, device=x.device)
    return torch.where((rows >= cu_seqlens[:-1, None])[..., None], x[rows.clamp(min=0)], 0).transpose(1, 2)


# The fused paths call these two by their names in the extension
causal_conv1d_fwd, causal_conv1d_bwd = causal_conv1d_fwd_function, causal_conv1d_bwd_function
