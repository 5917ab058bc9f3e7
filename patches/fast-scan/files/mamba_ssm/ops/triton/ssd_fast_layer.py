"""The usual Mamba-2 layer after in_proj, by one_plan.py: convolution, fast scan, gated norm and out_proj.

It keeps the same tensors for the backward pass as the step-by-step path does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.ops.triton import conv1d_fast, ssd_fast_plans
from mamba_ssm.ops.triton import layernorm_gated_fast as norm
from mamba_ssm.ops.triton.launcher import Buffer, Plan, planned
from mamba_ssm.ops.triton.number_documents_fast import number
from mamba_ssm.ops.triton.one_plan import OnePlanFn, check_shapes
from mamba_ssm.ops.triton.self_check import NotServed, fast_path
from mamba_ssm.ops.triton.ssd_fast import MAX_DSTATE, MAX_TOKEN_STRIDE

# The tensors that get a gradient, by their names in mamba_split_conv1d_scan_combined. out_proj's two follow them.
LEAVES = ("zxbcdt", "conv1d_weight", "conv1d_bias", "dt_bias", "A", "D", "initial_states", "rmsnorm_weight")
ANY_ALIGNMENT = ("conv1d_weight", "conv1d_bias", "dt_bias", "A", "D", "seq_idx_as_given")


class Layer(NamedTuple):
    """A call's options, and its two passes."""

    nheads: int
    headdim: int
    ngroups: int
    dstate: int
    silu: bool
    A_is_log: bool
    dt_limit: tuple[float, float]
    eps: float
    return_final_states: bool

    def forward(self, leaves: Sequence[Any], seq_idx: Tensor | None, numbers: Tensor | None) -> tuple[Any, list[Any]]:
        zxbcdt, conv1d_weight, *_, outproj_weight, outproj_bias = leaves
        (batch, seqlen, _), (nheads, headdim, ngroups, dstate, *_) = zxbcdt.shape, self
        scanned = zxbcdt.new_empty(batch, seqlen, nheads * headdim)
        rstd, final_states = zxbcdt.new_empty(ngroups * batch * seqlen, dtype=torch.float32), None
        if self.return_final_states:
            final_states = rstd.new_empty(batch, nheads, headdim, dstate)
        out = torch.empty_like(scanned)
        _forward(
            options=self,
            **dict(zip(LEAVES, leaves)),
            seq_idx_as_given=seq_idx,
            seq_idx=numbers,
            xBC=zxbcdt.new_empty(batch, seqlen, conv1d_weight.shape[0]),
            scanned=scanned,
            rstd=rstd,
            y=out,
            final_states=final_states,
        )
        if outproj_weight is not None:
            out = F.linear(out, outproj_weight, outproj_bias)
        return out if final_states is None else (out, final_states), [scanned, rstd]

    def backward(
        self, leaves: Sequence[Any], numbers: Tensor | None, kept: Sequence[Tensor], needed: Sequence[bool], *douts: Any
    ) -> list[Tensor | None]:
        """Matrix products with `out` keep their dtype even if the pass runs under autocast."""
        (scanned, rstd), outproj_weight = kept, leaves[-2]
        dy = dout = douts[0].contiguous()
        if outproj_weight is not None:
            dy = torch.matmul(dout, outproj_weight, out=torch.empty_like(scanned))
        grads = {f"d{name}": t if t is None else torch.empty_like(t) for name, t in zip(LEAVES, leaves)}
        y = torch.empty_like(scanned) if needed[-2] else None
        xBC = scanned.new_empty(*scanned.shape[:2], leaves[1].shape[0])
        _backward(
            options=self,
            **dict(zip(LEAVES, leaves)),
            **grads,
            seq_idx=numbers,
            xBC=xBC,
            scanned=scanned,
            rstd=rstd,
            y=y,
            dxBC=torch.empty_like(xBC),
            dscanned=torch.empty_like(scanned),
            dy=dy,
            dfinal_states=douts[1].contiguous() if self.return_final_states else None,
        )
        dweight = None if y is None else torch.mm(dout.flatten(0, 1).T, y.flatten(0, 1), out=y.new_empty(0))
        return [*grads.values(), dweight, dout.sum((0, 1)) if needed[-1] else None]


class _Stages:
    """The arguments that each stage has in both passes. Raises NotServed for a call that has to go step by step."""

    def __init__(self, options: Layer, given: dict[str, Any]) -> None:
        self.options, self.dim = options, options.nheads * options.headdim
        self._check_served(given)
        z, xBC, dt = self.columns(given["zxbcdt"])
        align = math.gcd(xBC.strides[1], 8)
        self.convolution = {"x": xBC, "weight": given["conv1d_weight"], "bias": given["conv1d_bias"]}
        self.convolution |= {"seq_idx": given["seq_idx"], "silu": options.silu, "align": align}
        self.scan = {name: given[name] for name in ("A", "D", "dt_bias", "initial_states", "seq_idx")}
        self.scan |= dict(zip("xBC", self.heads_and_groups(given["xBC"])))
        self.scan |= {"dt": dt, "z": None, "gated": None, "dt_softplus": True, "dt_limit": options.dt_limit}
        self.scan |= {"A_is_log": options.A_is_log}
        self.norm = {"x": self.rows(given["scanned"]), "z": self.rows(z), "y": given["y"] and self.rows(given["y"])}
        self.norm |= {"weight": given["rmsnorm_weight"], "rstd": given["rstd"], "align": align}
        self.norm |= {"group_size": self.dim // options.ngroups}

    def _check_served(self, given: dict[str, Any]) -> None:
        nheads, headdim, ngroups, dstate, *_ = self.options
        (batch, seqlen, width), (conv_dim, taps) = given["zxbcdt"].shape, given["conv1d_weight"].shape
        check_shapes(
            given,
            **dict.fromkeys(("dt_bias", "A", "D"), (nheads,)),
            conv1d_bias=(conv_dim,),
            rmsnorm_weight=(self.dim,),
            seq_idx=(batch, seqlen),
            initial_states=(batch, nheads, headdim, dstate),
        )
        if not (
            given["dt_bias"]
            and all(b.is_contiguous() and (n in ANY_ALIGNMENT or not b.misalignment) for n, b in given.items() if b)
            and conv_dim == self.dim + 2 * ngroups * dstate
            and 0 < taps <= conv1d_fast.MAX_WIDTH
            and headdim % 8 == dstate % 8 == nheads % ngroups == 0
            and dstate <= MAX_DSTATE
            and self.dim // ngroups <= norm.MAX_GROUP
            and 0 < batch * seqlen * ngroups < 2**30
            and width < MAX_TOKEN_STRIDE // 4  # The convolution's spans are longer than the scan's chunks
        ):
            raise NotServed

    def columns(self, zxbcdt: Buffer) -> list[Buffer]:
        return zxbcdt.split(self.dim, zxbcdt.shape[2] - self.dim - self.options.nheads, self.options.nheads)

    def heads_and_groups(self, xBC: Buffer) -> list[Buffer]:
        _, _, ngroups, dstate, *_ = self.options
        x, B, C = xBC.split(self.dim, ngroups * dstate, ngroups * dstate)
        return [self.heads(x), B.unflatten(dstate), C.unflatten(dstate)]

    def heads(self, tokens: Buffer) -> Buffer:
        return tokens.unflatten(self.options.headdim)

    def rows(self, tokens: Buffer) -> Buffer:
        return tokens.view((tokens.shape[0] * tokens.shape[1], self.dim), tokens.strides[1:])


@planned
def _forward(plan: Plan, options: Layer, **given: Any) -> None:
    stages = _Stages(options, given)
    state = (given["y"].shape[0], options.nheads, options.headdim, options.dstate)
    if given["seq_idx"]:
        plan.include(number, seq_idx=given["seq_idx_as_given"], numbers=given["seq_idx"])
    plan.include(conv1d_fast.convolve, **stages.convolution, y=given["xBC"])
    plan.include(
        ssd_fast_plans.forward,
        **stages.scan,
        out=stages.heads(given["scanned"]),
        final_states=given["final_states"] or plan.scratch(*state),
        cu_seqlens=None,
        varlen_states=None,
    )
    plan.include(norm.forward, **stages.norm, eps=options.eps)


@planned
def _backward(plan: Plan, options: Layer, **given: Any) -> None:
    stages = _Stages(options, given)
    dz, dxBC, ddt = stages.columns(given["dzxbcdt"])
    plan.include(conv1d_fast.convolve, **stages.convolution, y=given["xBC"])
    plan.include(
        norm.backward,
        **stages.norm,
        dy=stages.rows(given["dy"]),
        dx=stages.rows(given["dscanned"]),
        dz=stages.rows(dz),
        dweight=given["drmsnorm_weight"],
    )
    plan.include(
        ssd_fast_plans.backward,
        **stages.scan,
        dout=stages.heads(given["dscanned"]),
        ddt=ddt,
        **dict(zip(("dx", "dB", "dC"), stages.heads_and_groups(given["dxBC"]))),
        **{name: given[name] for name in ("dfinal_states", "dA", "dD", "ddt_bias", "dinitial_states")},
        **dict.fromkeys(("out", "dz", "dD_parts")),
    )
    plan.include(
        conv1d_fast.convolve,
        **stages.convolution,
        dy=given["dxBC"],
        dx=dxBC,
        dweight=given["dconv1d_weight"],
        dbias=given["dconv1d_bias"],
    )


@fast_path
def fast_layer(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    dt_limit: tuple[float, float],
    return_final_states: bool,
    activation: str | None,
    rmsnorm_weight: Tensor | None,
    rmsnorm_eps: float,
    outproj_weight: Tensor | None,
    outproj_bias: Tensor | None,
    headdim: int | None,
    ngroups: int,
    norm_before_gate: bool,
    *rest: Any,
    A_is_log: bool,
    step_by_step: Callable[..., Any],
) -> Any:
    """What `step_by_step`, which takes A itself, gives for the same arguments. The backward pass may need it."""
    if rmsnorm_weight is None or norm_before_gate or activation not in (None, "silu", "swish"):
        raise NotServed
    if (zxbcdt.dim(), conv1d_weight.dim(), D.dim()) != (3, 2, 1) or not headdim or ngroups < 1:
        raise NotServed
    nheads, conv_dim = D.shape[0], conv1d_weight.shape[0]
    dstate = (conv_dim - nheads * headdim) // ngroups // 2
    if zxbcdt.shape[2] != nheads * headdim + conv_dim + nheads or dstate < 1:
        raise NotServed
    if outproj_weight is None and outproj_bias is not None:
        raise NotServed
    if outproj_weight is not None and torch.is_autocast_enabled(zxbcdt.device.type):
        if torch.get_autocast_dtype(zxbcdt.device.type) != zxbcdt.dtype:
            raise NotServed
        outproj_weight = outproj_weight.to(zxbcdt.dtype)
        outproj_bias = None if outproj_bias is None else outproj_bias.to(zxbcdt.dtype)

    def again(seq_idx: Tensor | None, *leaves: Any) -> Any:
        *first, A, D, states, norm_weight, weight, bias = leaves
        first += [-torch.exp(A.float()) if A_is_log else A, D]
        last = (norm_weight, rmsnorm_eps, weight, bias, headdim, ngroups, False, *rest)
        return step_by_step(*first, chunk_size, states, seq_idx, dt_limit, return_final_states, activation, *last)

    limit = float(dt_limit[0]), float(dt_limit[1])
    silu, eps = activation is not None, float(rmsnorm_eps)
    layer = Layer(nheads, headdim, ngroups, dstate, silu, A_is_log, limit, eps, return_final_states)
    leaves = (zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, initial_states, rmsnorm_weight)
    return OnePlanFn.apply(layer, again, seq_idx, *leaves, outproj_weight, outproj_bias)
