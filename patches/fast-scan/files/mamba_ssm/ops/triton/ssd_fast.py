"""A faster Mamba-2 scan in less memory. self_check.py says when it is used.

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

import torch
from torch import Tensor

from mamba_ssm.ops.triton import ssd_fast_plans as plans
from mamba_ssm.ops.triton.launcher import Buffer
from mamba_ssm.ops.triton.self_check import NotServed, fast_path

MAX_DSTATE = 256
MAX_TOKEN_STRIDE = 2**31 // (plans.BACKWARD_CHUNK + 1)  # Offsets within a chunk are 32-bit


def check_served(x: Tensor, B: Tensor, C: Tensor, dt_softplus: bool, dt_limit: tuple[float, float]) -> None:
    _, seqlen, nheads, headdim = x.shape
    if not x.dtype == B.dtype == C.dtype or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise NotServed(f"x, B and C in {x.dtype}, {B.dtype} and {C.dtype}")
    if B.shape[3] > MAX_DSTATE:
        raise NotServed(f"a state size above {MAX_DSTATE}")
    if dt_limit[0] < 0 and not dt_softplus:
        raise NotServed("a dt_limit that lets dt be negative")
    if 0 in x.shape or 0 in B.shape:
        raise NotServed("empty tensors")
    if nheads * headdim >= MAX_TOKEN_STRIDE or seqlen >= 2**31 - 2 * plans.BACKWARD_CHUNK:
        raise NotServed("a layer this wide or a sequence this long")


def tileable(t: Tensor | Buffer) -> bool:
    """Whether the kernels can address t: rows are contiguous, and a chunk spans less than 2**31 elements.

    All but dt and its gradient are fetched 16 bytes at a time, so their rows must also be aligned.
    """
    stride, size = t.stride(), t.shape[-1]
    if (stride[-1] != 1 and size != 1) or stride[1] >= MAX_TOKEN_STRIDE:
        return False
    return len(stride) == 3 or (
        t.data_ptr() % 16 == 0 and (size % 8 != 0 or (stride[0] | stride[1] | stride[2]) % 8 == 0)
    )


def compact(t: Tensor | None) -> Tensor | None:
    return t if t is None or tileable(t) else t.clone(memory_format=torch.contiguous_format)


def _contiguous(t: Tensor | None) -> Tensor | None:
    return t if t is None else t.contiguous()


def aligned_states(t: Tensor | None) -> Tensor | None:
    usable = t is None or (t.is_contiguous() and t.data_ptr() % 16 == 0)
    return t if t is None or usable else t.clone(memory_format=torch.contiguous_format)


def _like(t: Tensor | None) -> Tensor | None:
    return t if t is None else torch.empty_like(t, memory_format=torch.contiguous_format)


def _written(given: Tensor | None, result: Tensor | None) -> Tensor | None:
    return result if given is None or result is None or given is result else given.copy_(result)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _inputs(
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
    dt_softplus: bool,
    dt_limit: tuple[float, float],
) -> dict[str, object]:
    """What both passes read, in layouts that the kernels take."""
    return {
        "x": compact(x),
        "dt": compact(dt),
        "B": compact(B),
        "C": compact(C),
        "z": compact(z),
        "A": _contiguous(A),
        "D": _contiguous(D),
        "dt_bias": _contiguous(dt_bias),
        "seq_idx": _contiguous(seq_idx),
        "initial_states": aligned_states(initial_states),
        "dt_softplus": bool(dt_softplus),
        "dt_limit": (float(dt_limit[0]), float(dt_limit[1])),
    }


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
    state_dtype: torch.dtype | None,
) -> tuple[Tensor | None, ...]:
    """What _mamba_chunk_scan_combined_fwd returns, with None for the three intermediate results."""
    check_served(x, B, C, dt_softplus, dt_limit)
    batch, _, nheads, headdim = x.shape
    out = _like(x)
    gated = None if z is None else _like(x)
    final_states = _floats(x, batch, nheads, headdim, B.shape[3])
    varlen_states = None
    if cu_seqlens is not None:
        assert batch == 1, "passing cu_seqlens to get the varlen states is only supported if batch dimension is 1"
        varlen_states = C.new_empty(len(cu_seqlens) - 1, *final_states.shape[1:], dtype=state_dtype)
    plans.forward(
        **_inputs(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, dt_softplus, dt_limit),
        cu_seqlens=_contiguous(cu_seqlens),
        out=out,
        gated=gated,
        final_states=final_states,
        varlen_states=varlen_states,
    )
    results = (*((out, None) if z is None else (gated, out)), None, None, None, final_states)
    return results if varlen_states is None else (*results, varlen_states)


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
    check_served(x, B, C, dt_softplus, dt_limit)
    batch, seqlen, nheads, headdim = x.shape
    places = {"dx": (dx, x), "ddt": (ddt, dt), "dB": (dB, B), "dC": (dC, C), "dz": (dz, z)}
    grads = {
        name: given if given is not None and tileable(given) else _like(like) for name, (given, like) in places.items()
    }
    dA, ddt_bias, dD, dD_parts = _like(A), _like(dt_bias), None, None
    if D is not None and D.dim() == 1 and z is None:
        dD = _like(D)
    elif D is not None:
        parts = batch * -(-seqlen // plans.BACKWARD_CHUNK) * (plans.BACKWARD_CHUNK // plans.PART)
        dD_parts = _floats(x, parts, nheads, headdim).zero_()
    dinitial_states = None if initial_states is None else _floats(x, *initial_states.shape)
    gated = _like(x) if recompute_output and z is not None else None
    plans.backward(
        dout=compact(dout),
        **_inputs(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, dt_softplus, dt_limit),
        out=None if z is None else compact(out),
        dfinal_states=aligned_states(dfinal_states),
        dA=dA,
        ddt_bias=ddt_bias,
        dD=dD,
        dD_parts=dD_parts,
        dinitial_states=dinitial_states,
        gated=gated,
        **grads,
    )
    if D is not None and dD_parts is not None:
        dD = dD_parts.sum(0 if D.dim() == 2 else (0, 2))
    dx, ddt, dB, dC, dz = (_written(given, grads[name]) for name, (given, _) in places.items())
    results = (dx, ddt, dA, dB, dC, dD, dz, ddt_bias, dinitial_states)
    return (*results, out if z is None else gated) if recompute_output else results
