"""The usual call of mamba_chunk_scan_combined, by one_plan.py: no gate, and layouts that need no copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mamba_ssm.ops.triton import ssd_fast, ssd_fast_plans
from mamba_ssm.ops.triton.launcher import Plan, planned
from mamba_ssm.ops.triton.number_documents_fast import number
from mamba_ssm.ops.triton.one_plan import OnePlanFn, check_shapes
from mamba_ssm.ops.triton.self_check import NotServed, fast_path

LEAVES = ("x", "dt", "A", "B", "C", "D", "dt_bias", "initial_states")
GRADIENTS = tuple(f"d{name}" for name in LEAVES)
ROWS = torch.contiguous_format


class Scan(NamedTuple):
    """A call's options, and its two passes."""

    dt_softplus: bool
    dt_limit: tuple[float, float]
    return_final_states: bool

    def forward(self, leaves: Sequence[Any], seq_idx: Tensor | None, numbers: Tensor | None) -> tuple[Any, list[Any]]:
        x, B = leaves[0], leaves[3]
        out, states = torch.empty_like(x, memory_format=ROWS), None
        if self.return_final_states:
            states = x.new_empty(x.shape[0], *x.shape[2:], B.shape[-1], dtype=torch.float32)
        given = dict(zip(LEAVES, leaves))
        _forward(options=self, **given, seq_idx_as_given=seq_idx, seq_idx=numbers, out=out, final_states=states)
        return out if states is None else (out, states), []

    def backward(
        self, leaves: Sequence[Any], numbers: Tensor | None, kept: Sequence[Tensor], needed: Sequence[bool], *douts: Any
    ) -> list[Tensor | None]:
        grads = [t if t is None else torch.empty_like(t, memory_format=ROWS) for t in leaves]
        _backward(
            options=self,
            **dict(zip(LEAVES + GRADIENTS, [*leaves, *grads])),
            seq_idx=numbers,
            dout=ssd_fast.compact(douts[0]),
            dfinal_states=ssd_fast.aligned_states(douts[1]) if self.return_final_states else None,
        )
        return grads


def _checked(options: Scan, given: dict[str, Any]) -> dict[str, Any]:
    """With the arguments that both passes have besides."""
    x, B, states = given["x"], given["B"], given["initial_states"]
    if not len(x.shape) == len(B.shape) == 4 or not B.shape[2] or x.shape[2] % B.shape[2]:
        raise NotServed
    (batch, seqlen, nheads, headdim), (_, _, ngroups, dstate) = x.shape, B.shape
    check_shapes(
        given,
        **dict.fromkeys(("dt_bias", "A", "D"), (nheads,)),
        **dict.fromkeys("BC", (batch, seqlen, ngroups, dstate)),
        dt=(batch, seqlen, nheads),
        seq_idx=(batch, seqlen),
        initial_states=(batch, nheads, headdim, dstate),
    )
    ssd_fast.check_served(x, B, given["C"], options.dt_softplus, options.dt_limit)
    if not (
        all(ssd_fast.tileable(given[name]) for name in ("x", "dt", "B", "C"))
        and all(not given[name] or given[name].is_contiguous() for name in ("A", "D", "dt_bias", "seq_idx"))
        and (not states or (states.is_contiguous() and not states.misalignment))
    ):
        raise NotServed
    return given | {"dt_softplus": options.dt_softplus, "dt_limit": options.dt_limit, "z": None, "gated": None}


@planned
def _forward(plan: Plan, options: Scan, **given: Any) -> None:
    arguments = _checked(options, given)
    if seq_idx := arguments.pop("seq_idx_as_given"):
        plan.include(number, seq_idx=seq_idx, numbers=given["seq_idx"])
    batch, _, nheads, headdim = given["x"].shape
    arguments["final_states"] = given["final_states"] or plan.scratch(batch, nheads, headdim, given["B"].shape[3])
    plan.include(ssd_fast_plans.forward, **arguments, cu_seqlens=None, varlen_states=None)


@planned
def _backward(plan: Plan, options: Scan, **given: Any) -> None:
    plan.include(ssd_fast_plans.backward, **_checked(options, given), out=None, dz=None, dD_parts=None)


@fast_path
def usual_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    return_final_states: bool,
    return_varlen_states: bool,
    *rest: Any,
    step_by_step: Callable[..., Any],
) -> Any:
    """What `step_by_step` gives for the same arguments. The backward pass may need it."""
    if z is not None or cu_seqlens is not None or return_varlen_states:
        raise NotServed

    def again(seq_idx: Tensor | None, *leaves: Any) -> Any:
        *first, D, dt_bias, states = leaves
        last = (dt_softplus, dt_limit, return_final_states, False, *rest)
        return step_by_step(*first, chunk_size, D, None, dt_bias, states, seq_idx, None, *last)

    scan = Scan(bool(dt_softplus), (float(dt_limit[0]), float(dt_limit[1])), return_final_states)
    return OnePlanFn.apply(scan, again, seq_idx, x, dt, A, B, C, D, dt_bias, initial_states)
