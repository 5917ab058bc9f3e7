"""The backward pass for create_graph=True. Autograd cannot differentiate a kernel, so PyTorch computes it."""

from __future__ import annotations

import torch
from torch import Tensor

from causal_conv1d import torch_kernels


def differentiable_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    silu_activation: bool,
) -> list[Tensor | None]:
    """Those of x, weight, bias and initial_states, with None for what needs none."""
    # As views, so that each gets only its own share where one was computed from another
    x, weight = x.view_as(x), weight.view_as(weight)
    bias, initial_states = (None if t is None else t.view_as(t) for t in (bias, initial_states))
    out = torch.empty_like(dout, dtype=x.dtype)
    final_states = None if dfinal_states is None else torch.empty_like(dfinal_states)
    torch_kernels.causal_conv1d_fwd(x, weight, bias, seq_idx, initial_states, out, final_states, silu_activation)
    outputs, douts = [out], [dout]
    if final_states is not None and dfinal_states is not None and final_states.requires_grad:
        outputs, douts = [out, final_states], [dout, dfinal_states]
    inputs = [t if t is not None and t.requires_grad else None for t in (x, weight, bias, initial_states)]
    grads = iter(torch.autograd.grad(outputs, [t for t in inputs if t is not None], douts, create_graph=True))
    return [None if t is None else next(grads) for t in inputs]
