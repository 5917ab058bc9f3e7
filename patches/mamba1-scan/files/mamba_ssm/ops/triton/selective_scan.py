"""Mamba-1's scan in Triton. `fwd` and `bwd` take and give what those of selective_scan_fallback do.

The forward pass keeps one state for every 64 tokens, and the backward pass computes all else again from those. Where
there are too few channels to fill the GPU, a row is cut into segments: a first pass finds what each segment does to the
state, and then all segments are walked at once. The blocks of channels add to dB and dC atomically. In deterministic
mode each has a place of its own, and those are summed afterwards.
"""

from __future__ import annotations

from typing import Any

import triton
from torch import Tensor

from mamba_ssm.ops.selective_scan_fallback import CHUNK, new_like
from mamba_ssm.ops.triton.selective_scan_examples import backward_example, forward_example
from mamba_ssm.ops.triton.selective_scan_plans import (
    BLOCK,
    DTYPES,
    WIDE_BLOCK,
    count_blocks,
    count_segments,
    for_kernels,
    groups,
    new_sums,
    plan_backward,
    plan_forward,
)
from mamba_ssm.ops.triton.self_check import NotServed, checked

try:
    from mamba_ssm.utils.determinism import use_deterministic_mode
except ImportError:  # Before 2.3.0 there is only torch's switch
    from torch import are_deterministic_algorithms_enabled as use_deterministic_mode

_forward = checked(forward_example)(plan_forward)
_backward = checked(backward_example)(plan_backward)


def fwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, delta_softplus: bool, initial_states: Tensor | None = None, marks: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    if not serves(u, A):
        raise NotServed
    u, delta, z = map(_token_last, (u, delta, z))
    inputs = for_kernels(u, delta, A, B, C, D, z, delta_bias, marks)
    (batch, dim, seqlen), out = u.shape, new_like(delta if z is None else z, u.dtype)
    nchunks = (seqlen + CHUNK - 1) // CHUNK
    states = inputs["A"].new_empty(nchunks + 1, batch, A.shape[1], dim)
    if initial_states is not None:
        states[0] = initial_states.mT
    _forward(
        **inputs, out=out, states=states, softplus=bool(delta_softplus), aligned=_aligned(u, delta, z, out),
        nsegments=count_segments(u.device, batch * count_blocks(u, B, C), nchunks, backward=False),
        from_zero=int(initial_states is None),
    )  # fmt: skip
    return [out, states] if z is None else [None, states, out]


def bwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, dout: Tensor, states: Tensor, out: None, dz: Tensor | None, delta_softplus: bool,
    recompute_out_z: bool, dstate: Tensor | None = None, marks: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    if not serves(u, A):
        raise NotServed
    u, delta, z, dout = map(_token_last, (u, delta, z, dout))
    inputs = for_kernels(u, delta, A, B, C, D, z, delta_bias, marks)
    (batch, _, seqlen), dstates = u.shape, A.shape[1]
    du, ddelta = new_like(u), new_like(delta)
    dz = new_like(z) if dz is None and z is not None else dz
    out_z = new_like(delta, u.dtype) if recompute_out_z else None
    deterministic = use_deterministic_mode()
    nsegments = count_segments(u.device, batch * count_blocks(u, B, C), len(states) - 1, backward=True)
    sums = new_sums(inputs, nsegments, count_blocks(u, B, C, WIDE_BLOCK) if deterministic else None)
    if dstate is not None:
        sums["carry"][0] = dstate.mT
    _backward(
        **inputs, **sums, states=states.contiguous(), dout=dout, du=du, ddelta=ddelta, dz=dz, out=out_z,
        softplus=bool(delta_softplus), aligned=_aligned(u, delta, z, dout, du, ddelta, dz, out_z),
        block=WIDE_BLOCK if deterministic else BLOCK,
    )  # fmt: skip
    if dstate is not None:
        dstate.copy_(sums["carry"][-1].mT)

    def gradient(parts: Tensor, M: Tensor) -> Tensor:
        if M.dim() == 2:
            return parts.sum(0).mT.to(M.dtype)
        if deterministic:
            parts = parts.unflatten(1, (groups(M), -1)).sum(2)
        return parts[..., :seqlen].to(M.dtype).view(M.shape)

    total = sums["sums"].sum(0)
    dD, ddelta_bias = [t if t is None else total[dstates + i].to(t.dtype) for i, t in enumerate((D, delta_bias))]
    dA, dB, dC = total[:dstates].mT.to(A.dtype), gradient(sums["dB"], B), gradient(sums["dC"], C)
    return [du, ddelta, dA, dB, dC, dD, ddelta_bias, *(t for t in (dz, out_z) if t is not None)]


def serves(u: Tensor, A: Tensor) -> bool:
    if not u.is_cuda and u.untyped_storage().device.type == "cpu" and not triton.knobs.runtime.interpret:
        return False
    return u.dtype in DTYPES and A.dtype in DTYPES and u.numel() > 0 and A.numel() > 0


def _token_last(t: Any) -> Any:
    return t if t is None or t.stride(2) == 1 else t.contiguous()


def _aligned(*tensors: Any) -> bool:
    """Whether each row of each tensor starts on a multiple of 16 bytes, and ends on one."""
    rows = [t.stride(0) | t.stride(1) | t.data_ptr() % 16 // 2 for t in tensors if t is not None]
    return not any(number % 8 for number in (tensors[0].shape[2], *rows))
