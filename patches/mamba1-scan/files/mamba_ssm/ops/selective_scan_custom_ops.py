"""selective_scan's fwd and bwd as custom ops, which torch.compile calls without tracing them.

An op cannot return None, so absent results are left out of its list.
"""

import importlib
from typing import Any, Optional

import torch
from einops import rearrange
from torch import Tensor

from mamba_ssm.ops.selective_scan_fallback import new_like

# einops notes each class of tensor when it first meets one. If that happens while torch 2.13 traces mamba_inner_fn, it
# counts as a side effect, after which the backward pass may use no view that the forward pass has saved.
for _tensor in torch.empty(0, device="cpu"), torch.nn.Parameter(torch.empty(0, device="cpu")):
    rearrange(_tensor, "n -> n")


def _scan() -> Any:
    """It imports this module."""
    return importlib.import_module("mamba_ssm.ops.selective_scan")


@torch.library.custom_op("mamba_ssm::selective_scan_fwd", mutates_args=())
def _fwd_op(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Optional[Tensor], z: Optional[Tensor],
    delta_bias: Optional[Tensor], delta_softplus: bool, initial_states: Optional[Tensor], marks: Optional[Tensor],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    results = _scan().eager_fwd(u, delta, A, B, C, D, z, delta_bias, delta_softplus, initial_states, marks)
    return _laid_out(results[0 if z is None else 2], new_like(_meta(delta if z is None else z))), results[1]


@_fwd_op.register_fake
def _(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any, z: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    return new_like(delta if z is None else z, u.dtype), _scan().new_states(u, A)


def fwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Optional[Tensor], z: Optional[Tensor],
    delta_bias: Optional[Tensor], delta_softplus: bool, initial_states: Optional[Tensor] = None,
    marks: Optional[Tensor] = None,
) -> list[Any]:  # fmt: skip
    out, states = _fwd_op(u, delta, A, B, C, D, z, delta_bias, delta_softplus, initial_states, marks)
    return [out, states] if z is None else [None, states, out]


@torch.library.custom_op("mamba_ssm::selective_scan_bwd", mutates_args=())
def _bwd_op(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Optional[Tensor], z: Optional[Tensor],
    delta_bias: Optional[Tensor], dout: Tensor, states: Tensor, delta_softplus: bool, recompute_out_z: bool,
    dstate: Optional[Tensor], marks: Optional[Tensor],
) -> list[Tensor]:  # fmt: skip
    """With dstate, the first state's gradient comes last."""
    inputs = u, delta, A, B, C, D, z, delta_bias
    dstate = None if dstate is None else dstate.clone(memory_format=torch.contiguous_format)
    grads = _scan().eager_bwd(*inputs, dout, states, None, None, delta_softplus, recompute_out_z, dstate, marks)
    promised = _scan().new_gradients(*map(_meta, inputs), None, recompute_out_z)
    grads = [_laid_out(grad, like) for grad, like in zip(grads, promised) if grad is not None]
    return grads if dstate is None else [*grads, dstate]


@_bwd_op.register_fake
def _(*args: Any) -> list[Tensor]:
    *inputs, _dout, _states, _softplus, recompute_out_z, dstate, _marks = args
    grads = [t for t in _scan().new_gradients(*inputs, None, recompute_out_z) if t is not None]
    return grads if dstate is None else [*grads, dstate.new_empty(dstate.shape)]


def bwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Optional[Tensor], z: Optional[Tensor],
    delta_bias: Optional[Tensor], dout: Tensor, states: Tensor, out: None, dz: Optional[Tensor], delta_softplus: bool,
    recompute_out_z: bool, dstate: Optional[Tensor] = None, marks: Optional[Tensor] = None,
) -> list[Any]:  # fmt: skip
    grads = _bwd_op(u, delta, A, B, C, D, z, delta_bias, dout, states, delta_softplus, recompute_out_z, dstate, marks)
    grads = list(grads)
    if dstate is not None:
        dstate.copy_(grads.pop())
    for place, given in (5, D), (6, delta_bias):
        if given is None:
            grads.insert(place, None)
    if dz is not None:
        grads[7] = dz.copy_(grads[7])
    return grads


def _meta(t: Any) -> Any:
    return t if t is None else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")


def _laid_out(t: Tensor, like: Tensor) -> Tensor:
    """An op's results must have the strides that it promised, and memory of their own."""
    if t.stride() == like.stride() and t.untyped_storage().nbytes() == t.nbytes:
        return t
    return t.new_empty_strided(like.shape, like.stride()).copy_(t)
