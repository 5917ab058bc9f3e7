"""The usual Mamba-2 layer after in_proj as one plan for each pass: convolution, fast scan and gated norm.

A small model's step waits for Python. Step by step, each pass takes some fifty views, allocations and checks of
arguments. Here they are made once for each shape. What is kept for the backward pass is the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.ops.triton import conv1d_fast, ssd_fast_plans
from mamba_ssm.ops.triton import layernorm_gated_fast as norm
from mamba_ssm.ops.triton.launcher import Buffer, Plan, planned
from mamba_ssm.ops.triton.number_documents_fast import number
from mamba_ssm.ops.triton.self_check import NotServed, fast_path
from mamba_ssm.ops.triton.ssd_fast import MAX_DSTATE, MAX_TOKEN_STRIDE

FLOATS, INTEGERS = (torch.bfloat16, torch.float16, torch.float32), (torch.int32, torch.int64)
# The tensors that get a gradient, by their names in mamba_split_conv1d_scan_combined
LEAVES = (
    *("zxbcdt", "conv1d_weight", "conv1d_bias", "dt_bias", "A", "D", "initial_states", "rmsnorm_weight"),
    *("outproj_weight", "outproj_bias"),
)


class Options(NamedTuple):
    nheads: int
    headdim: int
    ngroups: int
    dstate: int
    silu: bool
    A_is_log: bool
    dt_limit: tuple[float, float]
    eps: float


class _Stages:
    """The arguments that each stage has in both passes. Raises NotServed for a call that has to go step by step."""

    def __init__(self, plan: Plan, options: Options, given: dict[str, Any]) -> None:
        self.options, self.dim = options, options.nheads * options.headdim
        self._check_served(plan, given)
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

    def _check_served(self, plan: Plan, given: dict[str, Any]) -> None:
        """Wrong arguments too are left to the other path, which has the errors for them."""
        nheads, headdim, ngroups, dstate, *_ = self.options
        (batch, seqlen, width), (conv_dim, taps) = given["zxbcdt"].shape, given["conv1d_weight"].shape
        optional = {"conv1d_bias": (conv_dim,), "seq_idx": (batch, seqlen)}
        optional |= {"initial_states": (batch, nheads, headdim, dstate)}
        required = {"dt_bias": (nheads,), "A": (nheads,), "D": (nheads,), "rmsnorm_weight": (self.dim,)}
        integers = [given["seq_idx"], given.get("seq_idx_as_given")]
        any_alignment = [given[name] for name in ("conv1d_weight", "conv1d_bias", "dt_bias", "A", "D")] + integers
        if not (
            all(given[name] and given[name].shape == shape for name, shape in required.items())
            and all(not given[name] or given[name].shape == shape for name, shape in optional.items())
            and all(b.is_contiguous() and (b in any_alignment or not b.misalignment) for b in plan.given)
            and all(b.dtype in (INTEGERS if b in integers else FLOATS) for b in plan.given)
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
def _forward(plan: Plan, options: Options, **given: Any) -> None:
    stages = _Stages(plan, options, given)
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
def _backward(plan: Plan, options: Options, **given: Any) -> None:
    stages = _Stages(plan, options, given)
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


class FastLayerFn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        return_final_states: bool,
        step_by_step: Callable[..., Any],
        seq_idx: Tensor | None,
        *leaves: Any,
    ) -> Any:
        zxbcdt, conv1d_weight, *_, outproj_weight, outproj_bias = leaves
        (batch, seqlen, _), (nheads, headdim, ngroups, dstate, *_) = zxbcdt.shape, options
        scanned, rstd = zxbcdt.new_empty(batch, seqlen, nheads * headdim), _floats(zxbcdt, ngroups * batch * seqlen)
        final_states = _floats(zxbcdt, batch, nheads, headdim, dstate) if return_final_states else None
        out = torch.empty_like(scanned)
        numbers = None if seq_idx is None else seq_idx.new_empty(seq_idx.shape, dtype=torch.int32)
        _forward(
            options=options,
            **dict(zip(LEAVES[:-2], leaves)),
            seq_idx_as_given=None if seq_idx is None else seq_idx.contiguous(),
            seq_idx=numbers,
            xBC=zxbcdt.new_empty(batch, seqlen, conv1d_weight.shape[0]),
            scanned=scanned,
            rstd=rstd,
            y=out,
            final_states=final_states,
        )
        if outproj_weight is not None:
            out = F.linear(out, outproj_weight, outproj_bias)
        ctx.save_for_backward(numbers, scanned, rstd, *leaves)
        ctx.options, ctx.step_by_step = options, step_by_step
        return (out, final_states) if return_final_states else out

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        seq_idx, scanned, rstd, *leaves = ctx.saved_tensors
        needed = ctx.needs_input_grad[-len(LEAVES) :]
        if not torch.is_grad_enabled():  # With create_graph=True, the other path has the error for a second derivative
            try:
                return None, None, None, None, *_gradients(ctx.options, seq_idx, scanned, rstd, leaves, needed, *douts)
            except NotServed:
                pass
        with torch.enable_grad(), torch.autocast(scanned.device.type, enabled=False):
            leaves = [t if t is None else t.view_as(t) for t in leaves]  # One tensor may be two of the arguments
            results = ctx.step_by_step(seq_idx, *leaves)
        wanted = [t for t, is_needed in zip(leaves, needed) if is_needed]
        grads = iter(torch.autograd.grad(results, wanted, douts, create_graph=torch.is_grad_enabled()))
        return None, None, None, None, *(next(grads) if is_needed else None for is_needed in needed)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _gradients(
    options: Options,
    seq_idx: Tensor | None,
    scanned: Tensor,
    rstd: Tensor,
    leaves: list[Any],
    needed: tuple[bool, ...],
    dout: Tensor,
    dfinal_states: Tensor | None = None,
) -> list[Tensor | None]:
    """Those of the LEAVES. Matrix products with `out` keep their dtype even if the pass runs under autocast."""
    *inputs, outproj_weight, _ = leaves
    dy = dout = dout.contiguous()
    if outproj_weight is not None:
        dy = torch.matmul(dout, outproj_weight, out=torch.empty_like(scanned))
    grads = {f"d{name}": t if t is None else torch.empty_like(t) for name, t in zip(LEAVES, inputs)}
    y = torch.empty_like(scanned) if needed[-2] else None
    xBC = scanned.new_empty(*scanned.shape[:2], inputs[1].shape[0])
    _backward(
        options=options,
        **dict(zip(LEAVES, inputs)),
        **grads,
        seq_idx=seq_idx,
        xBC=xBC,
        scanned=scanned,
        rstd=rstd,
        y=y,
        dxBC=torch.empty_like(xBC),
        dscanned=torch.empty_like(scanned),
        dy=dy,
        dfinal_states=None if dfinal_states is None else dfinal_states.contiguous(),
    )
    dweight = None if y is None else torch.mm(dout.flatten(0, 1).T, y.flatten(0, 1), out=y.new_empty(0))
    return [*grads.values(), dweight, dout.sum((0, 1)) if needed[-1] else None]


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
        """It holds no tensor, so checkpointing can free them all."""
        *first, A, D, states, norm_weight, weight, bias = leaves
        first += [-torch.exp(A.float()) if A_is_log else A, D]
        last = (norm_weight, rmsnorm_eps, weight, bias, headdim, ngroups, False, *rest)
        return step_by_step(*first, chunk_size, states, seq_idx, dt_limit, return_final_states, activation, *last)

    limit = float(dt_limit[0]), float(dt_limit[1])
    options = Options(nheads, headdim, ngroups, dstate, activation is not None, A_is_log, limit, float(rmsnorm_eps))
    leaves = (zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, initial_states, rmsnorm_weight)
    return FastLayerFn.apply(options, return_final_states, again, seq_idx, *leaves, outproj_weight, outproj_bias)
