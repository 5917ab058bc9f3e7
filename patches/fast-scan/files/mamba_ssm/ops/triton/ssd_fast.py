"""A faster Mamba-2 scan in less memory, which MAMBA_FAST_SCAN=1 turns on.

For one head, with a state h of (headdim, dstate), and dt after its bias, softplus and limits:

    h[t] = exp(dt[t] A) h[t-1] + dt[t] x[t] B[t]^T          y[t] = h[t] C[t] + D x[t]

Within a chunk that starts from the state h0, let a[t] = A (dt[0] + ... + dt[t]), and let e be the last token:

    y[t] = exp(a[t]) h0 C[t] + sum over s <= t of exp(a[t] - a[s]) (C[t] . B[s]) dt[s] x[s] + D x[t]
    h[e] = exp(a[e]) h0      + sum over s      of exp(a[e] - a[s]) dt[s] x[s] B[s]^T

Its gradients, given dy and the gradient g of h[e], with w[t, s] = exp(a[t] - a[s]) dt[s] for s <= t:

    dh0   = exp(a[e]) g + sum over t of exp(a[t]) dy[t] C[t]^T
    dx[s] = w[e, s] g B[s]        + sum over t of w[t, s] (C[t] . B[s]) dy[t] + D dy[s]
    dB[s] = w[e, s] g^T x[s]      + sum over t of w[t, s] (dy[t] . x[s]) C[t]
    dC[t] = exp(a[t]) h0^T dy[t]  + sum over s of w[t, s] (dy[t] . x[s]) B[s]

dB and dC are summed over a group's heads. The gradient of dt[r] A is the sum of all terms of dy . y + g . h[e] that
start before token r and end at it or later. With seq_idx, the terms that join two documents are left out.

Forward, one program a head walks the sequence with the state in registers, so no state goes through memory. Where
there are too few heads to fill the GPU, the sequence is cut into segments: a first pass sums up what each segment does
to the state, and then all segments are walked at once.

Backward, the same kind of walk stores h0 once a chunk, and a walk from the end overwrites it with g. All else is done
a chunk at a time, by programs that loop over the heads of a group, so nothing is added atomically and every run gives
the same bits. Nothing is autotuned, and the caller's chunk_size plays no part.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton
from packaging.version import Version
from torch import Tensor

from mamba_ssm.ops.triton import ssd_fast_plans as plans
from mamba_ssm.ops.triton.launcher import NoSettingWorks
from mamba_ssm.ops.triton.ssd_chunk_scan import _chunk_scan_bwd_dz

MAX_DSTATE = 256
MAX_TOKEN_STRIDE = 2**31 // (plans.BACKWARD_CHUNK + 1)  # Offsets within a chunk are 32-bit
OLD_TRITON = Version(triton.__version__).release < (3, 5)


class NotServed(Exception):
    """Says why a call has to take the stock path."""


@functools.cache
def _say_once(reason: str) -> None:
    message = f"MAMBA_FAST_SCAN is set, but the fast scan does not serve {reason}. Such calls take the stock path."
    warnings.warn(message, stacklevel=2)


def fast_path(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have `function` return None where the fast scan is off or does not serve the call."""

    @functools.wraps(function)
    def optional(*args: Any) -> Any:
        if os.environ.get("MAMBA_FAST_SCAN", "").strip().lower() not in ("1", "true", "yes", "on"):
            return None
        try:
            if OLD_TRITON:
                raise NotServed("a Triton before 3.5")
            if torch.version.hip or getattr(torch.cuda.get_device_properties(args[0].device), "major", 8) < 8:
                raise NotServed("cards other than NVIDIA's from Ampere on")
            return function(*args)
        except NotServed as reason:
            _say_once(str(reason))
        except NoSettingWorks:
            _say_once("these sizes on this card, for which it does not compile or which has too little shared memory")
        return None

    return optional


def _check_served(x: Tensor, B: Tensor, C: Tensor, dt_softplus: bool, dt_limit: tuple[float, float]) -> None:
    _, seqlen, nheads, headdim = x.shape
    if not x.dtype == B.dtype == C.dtype or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise NotServed(f"x, B and C in {x.dtype}, {B.dtype} and {C.dtype}")
    if B.shape[3] > MAX_DSTATE:
        raise NotServed(f"a state size above {MAX_DSTATE}")
    if dt_limit[0] < 0 and not dt_softplus:
        raise NotServed("a dt_limit that lets dt be negative")
    if x.numel() == 0 or B.numel() == 0:
        raise NotServed("empty tensors")
    if nheads * headdim >= MAX_TOKEN_STRIDE or seqlen >= 2**31 - 2 * plans.BACKWARD_CHUNK:
        raise NotServed("a layer this wide or a sequence this long")


def _tileable(t: Tensor) -> bool:
    """Whether the kernels can address t: its last axis is contiguous, and a chunk spans less than 2**31 elements."""
    return (t.stride(-1) == 1 or t.shape[-1] == 1) and t.stride(1) < MAX_TOKEN_STRIDE


def _compact(t: Tensor | None) -> Tensor | None:
    return t if t is None or _tileable(t) else t.clone(memory_format=torch.contiguous_format)


def _contiguous(t: Tensor | None) -> Tensor | None:
    return t if t is None else t.contiguous()


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


@fast_path
def fast_scan_fwd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
) -> tuple[Tensor | None, ...]:
    """What _mamba_chunk_scan_combined_fwd returns, with None for the three intermediate results."""
    if cu_seqlens is not None:
        raise NotServed("return_varlen_states")
    _check_served(x, B, C, dt_softplus, dt_limit)
    batch, _, nheads, headdim = x.shape
    out = x.new_empty(x.shape)
    gated = None if z is None else torch.empty_like(out)
    final_states = _floats(x, batch, nheads, headdim, B.shape[3])
    plans.forward(
        x=_compact(x),
        dt=_compact(dt),
        A=A.contiguous(),
        B=_compact(B),
        C=_compact(C),
        D=_contiguous(D),
        z=_compact(z),
        dt_bias=_contiguous(dt_bias),
        initial_states=_contiguous(initial_states),
        seq_idx=_contiguous(seq_idx),
        dt_softplus=bool(dt_softplus),
        dt_limit=(float(dt_limit[0]), float(dt_limit[1])),
        out=out,
        gated=gated,
        final_states=final_states,
    )
    return *((out, None) if z is None else (gated, out)), None, None, None, final_states


@fast_path
def fast_scan_bwd(
    dout: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    out: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    seq_idx: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    dx: Tensor | None,
    ddt: Tensor | None,
    dB: Tensor | None,
    dC: Tensor | None,
    dz: Tensor | None,
    recompute_output: bool,
) -> tuple[Tensor | None, ...]:
    """What _mamba_chunk_scan_combined_bwd returns. Any of dx, ddt, dB, dC and dz that is given is written to."""
    if dout.dtype != x.dtype:
        raise NotServed(f"a gradient in {dout.dtype} for x in {x.dtype}")
    _check_served(x, B, C, dt_softplus, dt_limit)
    batch, seqlen, nheads, _ = x.shape
    D, dD = _contiguous(D), None
    if z is not None:
        dz, dout, dD, *rest = _chunk_scan_bwd_dz(
            x, z, out, dout, plans.BACKWARD_CHUNK, has_ddAcs=False, D=D, dz=dz, recompute_output=recompute_output
        )
        out = rest[0] if recompute_output else out
    places = {"dx": (dx, x), "ddt": (ddt, dt), "dB": (dB, B), "dC": (dC, C)}
    grads = {
        name: given if given is not None and _tileable(given) else like.new_empty(like.shape)
        for name, (given, like) in places.items()
    }
    slabs = batch * -(-seqlen // plans.BACKWARD_CHUNK)
    dparams = _floats(x, slabs, 3, nheads)
    dD_parts = None
    if D is not None and D.dim() == 2 and dD is None:
        dD_parts = _floats(x, slabs * plans.BACKWARD_CHUNK // 64, *D.shape).zero_()
    dinitial_states = None if initial_states is None else _floats(x, *initial_states.shape)
    plans.backward(
        dout=_compact(dout),
        x=_compact(x),
        dt=_compact(dt),
        A=A.contiguous(),
        B=_compact(B),
        C=_compact(C),
        D=D,
        dt_bias=_contiguous(dt_bias),
        initial_states=_contiguous(initial_states),
        dfinal_states=_contiguous(dfinal_states),
        seq_idx=_contiguous(seq_idx),
        dt_softplus=bool(dt_softplus),
        dt_limit=(float(dt_limit[0]), float(dt_limit[1])),
        dparams=dparams,
        dD_parts=dD_parts,
        dinitial_states=dinitial_states,
        **grads,
    )
    dA, ddt_bias, dD_of_head = (t.clone() for t in dparams.sum(0))  # A custom op's results may share no buffer
    if D is not None and dD is None:
        dD = dD_of_head if dD_parts is None else dD_parts.sum(0)
    dx, ddt, dB, dC = (
        grads[name] if given is None or given is grads[name] else given.copy_(grads[name])
        for name, (given, _) in places.items()
    )
    results = (dx, ddt, dA, dB, dC, dD, dz, None if dt_bias is None else ddt_bias, dinitial_states)
    return (*results, out) if recompute_output else results
