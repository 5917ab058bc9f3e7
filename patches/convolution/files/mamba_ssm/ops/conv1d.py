"""The one way to the causal convolution, for any size and layout, with or without the causal_conv1d package.

    out[b, d, t] = activation(bias[d] + sum over lag of weight[d, -1 - lag] * x[b, d, t - lag])

With seq_idx, a token sees only those with its own number, and one with a negative number is padding and gives 0.

The functions have the package's names and arguments. Each call goes to its kernels (conv1d_guard.py) if they can get
it right, and otherwise to PyTorch (conv1d_fallback.py).
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mamba_ssm.ops import conv1d_fallback
from mamba_ssm.utils.warn_once import warn_once

try:
    from mamba_ssm.ops import conv1d_guard
except ImportError:
    HAS_PACKAGE = False
else:
    HAS_PACKAGE = True


def _implementation(has_kernel: bool) -> Any:
    if has_kernel:
        return conv1d_guard
    warn_once(
        "causal_conv1d cannot be imported or has no kernel for these sizes, so mamba_ssm convolves in PyTorch, "
        "which is slower. To get its kernels: pip install --no-build-isolation causal-conv1d"
    )
    return conv1d_fallback


def _contiguous(t: Tensor | None) -> Tensor | None:
    return None if t is None else t.contiguous()


def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: None,
    final_states_out: None,
    silu_activation: bool,
) -> Tensor:
    """The forward pass, for use within an autograd Function. It takes no states."""
    assert initial_states is None and final_states_out is None
    implementation = _implementation(HAS_PACKAGE and conv1d_guard.has_kernel(x, weight, seq_idx))
    return implementation.forward(x, weight, _contiguous(bias), _contiguous(seq_idx), silu_activation)


def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: None,
    dfinal_states: None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, None]:
    """The gradients of x, which is written to dx if that is given, of the weight, of the bias, and None for states."""
    assert initial_states is None and dfinal_states is None and not return_dinitial_states
    implementation = _implementation(HAS_PACKAGE and conv1d_guard.has_kernel(x, weight, seq_idx))
    dx, dweight, dbias = implementation.backward(
        x, weight, _contiguous(bias), dout, _contiguous(seq_idx), dx, silu_activation
    )
    return dx, dweight, None if bias is None else dbias, None


class CausalConv1dFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool) -> Tensor:
        ctx.save_for_backward(x, weight, bias, seq_idx)
        ctx.silu = silu
        return causal_conv1d_fwd_function(x, weight, bias, seq_idx, None, None, silu)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, seq_idx = ctx.saved_tensors
        if torch.is_grad_enabled():  # With create_graph=True. Only PyTorch's operators can be differentiated again.
            return *conv1d_fallback.backward(x, weight, bias, dout, seq_idx, None, ctx.silu), None, None
        return *causal_conv1d_bwd_function(x, weight, bias, dout, seq_idx, None, None, None, False, ctx.silu), None


def _is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f'The convolution\'s activation must be None, "silu" or "swish", not {activation!r}')
    return activation is not None


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """x and the result: (batch, dim, seqlen). weight: (dim, width). bias: (dim,). seq_idx: (batch, seqlen), int32."""
    return CausalConv1dFn.apply(x, weight, bias, seq_idx, _is_silu(activation))


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """One decoding step. x (batch, dim) is shifted into conv_state (batch, dim, width), whose dtype may be another."""
    implementation = _implementation(HAS_PACKAGE and conv1d_guard.has_update_kernel(x, conv_state, weight))
    return implementation.update(x, conv_state, weight, bias, _is_silu(activation))


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last tokens of each sequence in x (tokens, dim), after zeros if it is short: (batch, dim, state_len)."""
    rows = cu_seqlens[1:, None].long() + torch.arange(-state_len, 0, device=x.device)
    return torch.where((rows >= cu_seqlens[:-1, None])[..., None], x[rows.clamp(min=0)], 0).transpose(1, 2)
