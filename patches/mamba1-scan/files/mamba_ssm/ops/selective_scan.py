"""Mamba-1's scan without the CUDA extension: in Triton where that serves the call, and otherwise in PyTorch.

`fwd` and `bwd` take and give what those of selective_scan_fallback do, but for one thing. With a large state, one state
for every chunk would take more memory than the activations. The row is then taken in windows, only the states between
those are kept, and the backward pass first computes a window's other states again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mamba_ssm.ops import selective_scan_custom_ops as custom_ops
from mamba_ssm.ops import selective_scan_fallback as in_pytorch
from mamba_ssm.ops.selective_scan_fallback import CHUNK, new_like, part, state_dtype
from mamba_ssm.ops.triton import selective_scan as in_triton
from mamba_ssm.ops.triton.self_check import fast_path
from mamba_ssm.ops.triton.ssd_custom_ops import when_compiling
from mamba_ssm.utils.warn_once import warn_once

# Windows are for calls with more states a channel, and more numbers in all their chunks' states, than these
SMALL_STATE, FEW_STATES = 32, 2**24
WINDOWS = 8

_kernels = {name: fast_path(getattr(in_triton, name), any_card=True) for name in ("fwd", "bwd")}
_turned_on = fast_path(lambda _: True)
_failed_on: set[torch.device] = set()


def before_extension(device: torch.device) -> bool:
    """Whether the Triton kernels also take the calls that the extension could."""
    return device not in _failed_on and bool(_turned_on(torch.empty(0, device=device)))


# torch.compiler.assume_constant_result, without importing the compiler
before_extension._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _run(name: str, u: Tensor, delta: Tensor, A: Tensor, *rest: Any) -> list[Any]:
    results = _kernels[name](u, delta, A, *rest)
    if results is not None:
        return results
    if before_extension(u.device) and in_triton.serves(u, A):
        _failed_on.add(u.device)
    if u.is_cuda and u.numel():
        warn_once(
            "mamba_ssm runs Mamba-1's scan in PyTorch, which is much slower. Its Triton kernels need "
            "Triton 3.5 or later, a real A, no float64, and MAMBA_FAST_SCAN not 0."
        )
    return list(getattr(in_pytorch, name)(u, delta, A, *rest))


def _window_chunks(u: Tensor, A: Tensor) -> int:
    """How many chunks lie between two states that are kept."""
    nchunks = (u.shape[2] + CHUNK - 1) // CHUNK
    if A.shape[1] <= SMALL_STATE or nchunks * u.shape[0] * A.numel() <= FEW_STATES:
        return 1
    return (nchunks + WINDOWS - 1) // WINDOWS


def new_states(u: Tensor, A: Tensor) -> Tensor:
    (batch, dim, seqlen), window = u.shape, _window_chunks(u, A) * CHUNK
    return u.new_empty((seqlen + window - 1) // window + 1, batch, A.shape[1], dim, dtype=state_dtype(u, A))


def _windows(inputs: tuple[Any, ...], marks: Tensor | None) -> list[tuple[slice, list[Any], Tensor | None]]:
    seqlen, length = inputs[0].shape[2], _window_chunks(inputs[0], inputs[2]) * CHUNK
    windows = [slice(start, start + length) for start in range(0, seqlen, length)]
    return [(w, [part(t, w, seqlen) for t in inputs], None if marks is None else marks[:, w]) for w in windows]


def eager_fwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, delta_softplus: bool, initial_states: Tensor | None = None, marks: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    inputs = u, delta, A, B, C, D, z, delta_bias
    if _window_chunks(u, A) == 1:
        return _run("fwd", *inputs, delta_softplus, initial_states, marks)
    out, states = new_like(delta if z is None else z, u.dtype), new_states(u, A)
    states[0] = 0 if initial_states is None else initial_states.mT
    for i, (tokens, parts, its_marks) in enumerate(_windows(inputs, marks)):
        results = _run("fwd", *parts, delta_softplus, states[i].mT, its_marks)
        out[..., tokens], states[i + 1] = results[0 if z is None else 2], results[1][-1]
        del results
    return [out, states] if z is None else [None, states, out]


def eager_bwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, dout: Tensor, states: Tensor, out: None, dz: Tensor | None, delta_softplus: bool,
    recompute_out_z: bool, dstate: Tensor | None = None, marks: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    inputs = u, delta, A, B, C, D, z, delta_bias
    if _window_chunks(u, A) == 1:
        return _run("bwd", *inputs, dout, states, None, dz, delta_softplus, recompute_out_z, dstate, marks)
    dstate = torch.zeros_like(states[0].mT) if dstate is None else dstate
    totals = new_gradients(*inputs, dz, recompute_out_z)
    sums: list[Any] = [0] * len(totals)  # Of the parameters' gradients, which are rounded only at the end
    for i, (tokens, parts, its_marks) in reversed(list(enumerate(_windows(inputs, marks)))):
        its_states = _run("fwd", *parts, delta_softplus, states[i].mT, its_marks)[1]
        grads = _run(
            "bwd", *parts, dout[..., tokens], its_states, None, None, delta_softplus, recompute_out_z, dstate, its_marks
        )
        for j, (total, grad) in enumerate(zip(totals, grads)):
            if total is not None and total.dim() < 3:
                sums[j] = sums[j] + grad.to(torch.promote_types(grad.dtype, torch.float32))
                total.copy_(sums[j])
            elif total is not None:
                part(total, tokens, u.shape[2]).copy_(grad)
        del its_states, grads
    return totals


def new_gradients(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, dz: Tensor | None, recompute_out_z: bool,
) -> list[Any]:  # fmt: skip
    """Room for the results of bwd."""
    grads = [
        new_like(u),
        new_like(delta),
        *(t if t is None else t.new_empty(t.shape) for t in (A, B, C, D, delta_bias)),
    ]
    if z is not None:
        grads.append(new_like(z) if dz is None else dz)
    return [*grads, new_like(delta, u.dtype)] if recompute_out_z else grads


fwd = when_compiling(custom_ops.fwd, eager_fwd)
bwd = when_compiling(custom_ops.bwd, eager_bwd)
