"""Wrappers that let causal_conv1d's functions take every size and layout that a layer can have.

Its kernels take widths 2 to 4. With the channels last, they need the channels, the other strides and the start to be
multiples of 8, and they take seq_idx only then. A tensor that a copy makes fit is copied. The rest goes to PyTorch.
"""

import torch

from mamba_ssm.ops import conv1d_fallback


def _is_channel_last(x):
    return x.stride(1) == 1 and x.stride(2) > 1


def _is_aligned(x):
    return _is_channel_last(x) and x.stride(0) % 8 == 0 and x.stride(2) % 8 == 0 and x.storage_offset() % 8 == 0


def _aligned(x):
    batch, dim, seqlen = x.shape
    return x if _is_aligned(x) else x.new_empty(batch, seqlen, dim).transpose(1, 2).copy_(x)


def _needs_alignment(x, seq_idx):
    return seq_idx is not None or x.stride(2) != 1


def _has_kernel(x, weight, seq_idx):
    return 2 <= weight.shape[1] <= 4 and (x.shape[1] % 8 == 0 or not _needs_alignment(x, seq_idx))


def _contiguous(t):
    return t.contiguous() if t is not None else None


def for_any_layout(fn, fwd, bwd, update):
    """Takes and returns causal_conv1d_fn, _fwd_function, _bwd_function and _update."""

    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, *, activation=None):
        if not _has_kernel(x, weight, seq_idx):
            return conv1d_fallback.causal_conv1d_fn(x, weight, bias, seq_idx, activation=activation)
        return fn(_aligned(x) if _needs_alignment(x, seq_idx) else x, weight, bias, seq_idx, activation=activation)

    def causal_conv1d_fwd_function(x, weight, bias, seq_idx, *rest):
        if not _has_kernel(x, weight, seq_idx):
            return conv1d_fallback.causal_conv1d_fwd_function(x, weight, bias, seq_idx, *rest)
        return fwd(_aligned(x) if _needs_alignment(x, seq_idx) else x, weight, _contiguous(bias), seq_idx, *rest)

    def causal_conv1d_bwd_function(x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, *rest):
        function, written = bwd, dx
        if not _has_kernel(x, weight, seq_idx):
            function = conv1d_fallback.causal_conv1d_bwd_function
        elif _needs_alignment(x, seq_idx):
            x, dout, written = _aligned(x), _aligned(dout), dx if dx is not None and _is_aligned(dx) else None
        elif dx is not None and dx.stride(2) != 1:
            written = None
        result, *grads = function(x, weight, _contiguous(bias), dout, seq_idx, initial_states, dfinal_states, written, *rest)
        return result if written is dx else dx.copy_(result), *grads

    def causal_conv1d_update(x, conv_state, weight, bias=None, activation=None):
        """The cache may also have another dtype than x, as it does under autocast."""
        if 2 <= weight.shape[1] <= 4:
            if x.dtype == conv_state.dtype:
                return update(x, conv_state, weight, bias, activation)
            return update(x.to(conv_state.dtype), conv_state, weight, bias, activation).to(x.dtype)
        conv_state.copy_(torch.cat([conv_state[..., 1:], x[..., None]], dim=-1))
        return conv1d_fallback.causal_conv1d_fn(conv_state, weight, bias, activation=activation)[..., -1].to(x.dtype)

    return causal_conv1d_fn, causal_conv1d_fwd_function, causal_conv1d_bwd_function, causal_conv1d_update
