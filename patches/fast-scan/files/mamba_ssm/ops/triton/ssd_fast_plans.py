"""Which kernels the fast scan launches, in what order, and with which settings. ssd_fast.py has the equations."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from mamba_ssm.ops.triton import ssd_fast_examples as examples
from mamba_ssm.ops.triton import ssd_fast_gradients as gradients
from mamba_ssm.ops.triton import ssd_fast_walks as walks
from mamba_ssm.ops.triton.launcher import Buffer, Plan, Setting, strides
from mamba_ssm.ops.triton.self_check import TRITON, checked, generation
from mamba_ssm.ops.triton.ssd_fast_tiles import NUM_STEPS

BACKWARD_CHUNK = 128
PART = 64  # dD_parts has a row for every so many tokens
# Narrower heads and states are padded to this. On Hopper, the ptxas of Triton 3.6 can compute a wrong address for a
# product's operand whose rows are shorter than 128 bytes.
BLOCK = 64
MAX_FIXED_STRIDE = 2**16

# For each kind of launch, its settings from the fastest on Hopper to the smallest.
# A large state or fp32 may have its own. For other calls, so may Ampere and Ada, whose products take more registers.
SETTINGS: dict[str, list[Setting]] = {
    "steps": [{"BLOCK_H": 16}],
    "output": [{"STAGES": 3}, {"STAGES": 2}, {"STAGES": 1}],
    "output, large state": [{"STAGES": 2, "num_warps": 8}, {"STAGES": 1, "num_warps": 8}],
    "varlen": [{"STAGES": 2}, {"STAGES": 1}],
    "summaries": [{"STAGES": 3}, {"STAGES": 1}],
    "states": [{"STAGES": 2}, {"STAGES": 1}],
    "states, Ampere": [{"STAGES": 3, "num_warps": 8}, {"STAGES": 2, "num_warps": 8}, {"STAGES": 1, "num_warps": 8}],
    "pairs": [{"STAGES": 3, "maxnreg": 168}, {"STAGES": 1}],  # The cap makes room for three programs a multiprocessor
    "pairs, fp32": [{"STAGES": 2, "maxnreg": 168}, {"STAGES": 1}],
    "dC": [{"ROWS": 64, "STAGES": 3}, {"ROWS": 64, "STAGES": 1}],
    "dC, fp32": [{"ROWS": 128, "STAGES": 3, "num_warps": 8}, {"ROWS": 64, "STAGES": 1}],
    "dC, Ampere": [{"ROWS": 128, "STAGES": 3, "num_warps": 8}, {"ROWS": 64, "STAGES": 1}],
    "dx": [*({"ROWS": 128, "STAGES": n, "num_warps": 8} for n in (4, 2)), {"ROWS": 64, "STAGES": 1}],
    "dx, large state": [{"ROWS": 128, "STAGES": 2, "num_warps": 8}, {"ROWS": 64, "STAGES": 1}],
    "dx, fp32": [{"ROWS": 128, "STAGES": 2, "num_warps": 8}, {"ROWS": 64, "STAGES": 1}],
    "dx, Ampere": [{"ROWS": 64, "STAGES": 2}, {"ROWS": 64, "STAGES": 1}],
    "ddt": [{"BLOCK_H": 4}],
}
if TRITON >= (3, 9):  # Its code for four warps spills registers, and takes half as long again
    SETTINGS["dC"].insert(0, {"ROWS": 128, "STAGES": 3, "num_warps": 8})


class Variant(NamedTuple):
    """What is chosen by a call's sizes and layouts. Its example is given the choices that need the same kernels."""

    segment_chunks: int
    teams_per_group: int
    fixed_strides: bool


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _chunk(x: Buffer, backward: bool) -> int:
    return BACKWARD_CHUNK if backward else 128 // x.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def _segment_chunks(units: int, nchunks: int, multiprocessors: int, backward: bool) -> int:
    """How many chunks a segment should have, by a rough count of the time in steps of one chunk."""
    summary_step = 0.7 if backward else 0.35

    def rounds(programs: int) -> float:  # A multiprocessor holds two programs, and one alone runs faster
        return 0.6 if programs <= multiprocessors else _cdiv(programs, 2 * multiprocessors)

    def steps(length: int) -> float:
        count = _cdiv(nchunks, length)
        summing_up = 0 if count == 1 else summary_step * rounds(units * (count - 1)) * length + 0.3 * count + 8
        return rounds(units * count) * length + summing_up

    return min((_cdiv(nchunks, count) for count in range(1, min(nchunks, 256) + 1)), key=steps)


def _teams_per_group(group_slabs: int, heads_per_group: int, tiles: int, multiprocessors: int) -> int:
    """Likewise, in steps of one unit. A team's programs for one chunk fill a multiprocessor."""

    def steps(teams: int) -> float:
        summing_up = 0 if teams == 1 else 1 + 1.5 * group_slabs * teams / multiprocessors
        return _cdiv(group_slabs * teams, multiprocessors) * (heads_per_group // teams * tiles + 2) + summing_up

    return min((teams for teams in range(1, heads_per_group + 1) if heads_per_group % teams == 0), key=steps)


def _is_usual(buffer: Buffer) -> bool:
    """Whether its stride from token to token is a model's width, which stays the same from call to call.

    Compiled in, such strides free some forty registers of addresses.
    """
    stride_batch, stride_seqlen, _, _ = buffer.strides
    return buffer.shape[3] <= stride_seqlen <= MAX_FIXED_STRIDE and (
        buffer.shape[0] == 1 or stride_seqlen <= stride_batch
    )


def _choose(x: Buffer, B: Buffer, *others: Buffer | None, backward: bool) -> Variant:
    (batch, seqlen, nheads, headdim), ngroups = x.shape, B.shape[2]
    nchunks, tiles = _cdiv(seqlen, _chunk(x, backward)), _cdiv(headdim, BLOCK)
    multiprocessors = torch.cuda.get_device_properties(x.device).multi_processor_count
    return Variant(
        _segment_chunks(batch * nheads * tiles, nchunks, multiprocessors, backward),
        _teams_per_group(batch * nchunks * ngroups, nheads // ngroups, tiles, multiprocessors) if backward else 1,
        all(_is_usual(buffer) for buffer in (x, B, *others) if buffer),
    )


def _example(**call: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    x, backward = call["x"], "dout" in call
    walked = ("x", "B", "C", "dout", "dx") if backward else ("x", "B", "C", "z", "out", "gated")
    chunk, real = _chunk(x, backward), _choose(*[call[name] for name in walked], backward=backward)
    nsegments = 2 if real.segment_chunks * chunk < x.shape[1] else 1
    small = Variant(examples.SEQLEN // chunk // nsegments, min(real.teams_per_group, 2), real.fixed_strides)
    return examples.example(call | {"variant": small}, x.shape[1] % chunk != 0, walked if real.fixed_strides else ())


def _tokens(fixed: bool, **tensors: Buffer | None) -> dict[str, Any]:
    """The arguments for tensors of (batch, seqlen, heads or groups, size)."""
    arguments: dict[str, Any] = {}
    for name, buffer in tensors.items():
        arguments |= {f"{name}_ptr": buffer, **strides(name, buffer, "batch", "seqlen", "head")}
        if fixed:
            arguments[f"stride_{name}_seqlen"] = tl.constexpr(arguments[f"stride_{name}_seqlen"])
    return arguments


def _dt_inputs(
    dt: Buffer, A: Buffer, dt_bias: Buffer | None, seq_idx: Buffer | None, limit: tuple[float, float], **options: bool
) -> dict[str, Any]:
    pointers = {"dt_ptr": dt, "A_ptr": A, "dt_bias_ptr": dt_bias, "seq_idx_ptr": seq_idx}
    return {**pointers, **strides("dt", dt, "batch", "seqlen"), "dt_min": limit[0], "dt_max": limit[1], **options}


class _Scan:
    """One call's sizes, and the three ways in which its work is spread over programs."""

    def __init__(self, plan: Plan, x: Buffer, B: Buffer, packed: bool, variant: Variant, backward: bool) -> None:
        self.plan, self.chunk, self.fp32 = plan, _chunk(x, backward), x.dtype == torch.float32
        self.batch, self.seqlen, self.nheads, headdim = x.shape
        _, _, self.ngroups, dstate = B.shape
        self.block_n = max(1 << (dstate - 1).bit_length(), BLOCK)
        self.sizes = {"HEADDIM": headdim, "DSTATE": dstate, "BLOCK_P": BLOCK, "BLOCK_N": self.block_n}
        self.options = {"PACKED": packed, "RAGGED": self.seqlen % self.chunk != 0}
        self.tiles = _cdiv(headdim, BLOCK)
        self.units = self.batch * self.nheads * self.tiles
        nchunks = _cdiv(self.seqlen, self.chunk)
        self.slabs = self.batch * nchunks
        self.segment_chunks, self.teams_per_group, self.fixed = variant
        self.nsegments, self.nteams = _cdiv(nchunks, self.segment_chunks), self.ngroups * self.teams_per_group
        self.steps = plan.scratch(self.slabs, self.nheads, NUM_STEPS.value, self.chunk)

    def settings(self, kind: str) -> list[Setting]:
        names = [f"{kind}, large state"] * (self.block_n > 128) + [f"{kind}, fp32"] * self.fp32
        names += [f"{kind}, Ampere"] * (not names and generation(self.plan.device) == 8) + [kind]
        return next(SETTINGS[name] for name in names if name in SETTINGS)

    def by_heads(self, kernel: Any, kind: str, **arguments: Any) -> None:
        """A program for each chunk and BLOCK_H heads."""
        self.plan.launch(
            kernel,
            grid=lambda setting: (self.slabs * _cdiv(self.nheads, setting["BLOCK_H"]),),
            settings=self.settings(kind),
            seqlen=self.seqlen,
            nheads=self.nheads,
            CHUNK=self.chunk,
            **arguments,
        )

    def by_teams(self, kernel: Any, kind: str, **arguments: Any) -> None:
        """For each chunk and team, a program for every ROWS tokens, or else one for each square of pairs."""
        self.plan.launch(
            kernel,
            grid=lambda s: (self.slabs * self.nteams * (self.chunk // s["ROWS"] if "ROWS" in s else 3),),
            settings=self.settings(kind),
            steps_ptr=self.steps,
            seqlen=self.seqlen,
            nteams=self.nteams,
            teams_per_group=self.teams_per_group,
            heads_per_team=self.nheads // self.nteams,
            CHUNK=self.chunk,
            **self.sizes,
            **self.options,
            **arguments,
        )

    def by_units(self, kernel: Any, kind: str, count: int, **arguments: Any) -> None:
        """For each unit, a program for each of `count` segments or sequences."""
        self.plan.launch(
            kernel,
            grid=(self.units * count,),
            settings=self.settings(kind),
            steps_ptr=self.steps,
            seqlen=self.seqlen,
            nheads=self.nheads,
            heads_per_group=self.nheads // self.ngroups,
            segment_chunks=self.segment_chunks,
            CHUNK=self.chunk,
            **self.sizes,
            **arguments,
        )

    def walk(self, kernel: Any, kind: str, nsegments: int, **arguments: Any) -> None:
        self.by_units(kernel, kind, nsegments, nsegments=nsegments, **self.options, **arguments)

    def scratch_like(self, t: Buffer) -> Buffer:
        """Head by head, so that its stride from token to token is the same in every model and in the example."""
        _, seqlen, nheads, size = t.shape
        return self.plan.scratch(*t.shape, dtype=t.dtype, strides=(nheads * seqlen * size, size, seqlen * size, 1))

    def through_gate(self, dD_parts: Buffer | None, dout: Buffer, **tensors: Buffer | None) -> Buffer:
        """The gradient of the output before its gate."""
        dy = self.scratch_like(dout)
        self.plan.launch(
            gradients.gate_kernel,
            grid=(self.units * _cdiv(self.seqlen, PART),),
            **_tokens(False, dout=dout, dy=dy, **tensors),
            dD_ptr=dD_parts,
            seqlen=self.seqlen,
            nheads=self.nheads,
            HEADDIM=dout.shape[3],
            BLOCK_P=BLOCK,
            ROWS=PART,
        )
        return dy

    def finite(self, B: Buffer, steps: Buffer | None = None) -> Buffer:
        """B or C as a walk takes it."""
        if not self.options["PACKED"]:
            return B
        copy = self.scratch_like(B)
        self.plan.launch(
            walks.finite_kernel,
            grid=(self.slabs * self.ngroups,),
            **_tokens(False, B=B),
            steps_ptr=steps,
            copy_ptr=copy,
            seqlen=self.seqlen,
            ngroups=self.ngroups,
            heads_per_group=self.nheads // self.ngroups,
            DSTATE=B.shape[3],
            BLOCK_N=self.block_n,
            CHUNK=self.chunk,
        )
        return copy

    def summaries(self, **arguments: Any) -> dict[str, Buffer]:
        """What each segment but the last adds to the state, and how much of the earlier state it lets through."""
        if self.nsegments == 1:
            return {}
        count = self.units * (self.nsegments - 1)
        summaries = {
            "segment_states_ptr": self.plan.scratch(count, BLOCK, self.block_n),
            "segment_decays_ptr": self.plan.scratch(count),
        }
        self.walk(walks.states_kernel, "summaries", self.nsegments - 1, **summaries, **arguments)
        return summaries

    def store_states(self, x: Buffer, B: Buffer, backward: bool, **arguments: Any) -> None:
        shared = {**_tokens(self.fixed, x=x, B=self.finite(B)), "BACKWARD": backward, "REFINE": True}
        self.walk(walks.states_kernel, "states", self.nsegments, **self.summaries(**shared), **shared, **arguments)

    def sum_teams(self, shares: Buffer, total: Buffer) -> None:
        rows = 512 // self.block_n
        self.plan.launch(
            gradients.sum_teams_kernel,
            grid=(self.batch * _cdiv(self.seqlen, rows) * self.ngroups,),
            shares_ptr=shares,
            **_tokens(False, dC=total),
            seqlen=self.seqlen,
            ngroups=self.ngroups,
            teams_per_group=self.teams_per_group,
            DSTATE=total.shape[3],
            BLOCK_N=self.block_n,
            ROWS=rows,
        )


@checked(_example)
def forward(
    plan: Plan,
    x: Buffer,
    dt: Buffer,
    A: Buffer,
    B: Buffer,
    C: Buffer,
    D: Buffer | None,
    z: Buffer | None,
    dt_bias: Buffer | None,
    initial_states: Buffer | None,
    seq_idx: Buffer | None,
    cu_seqlens: Buffer | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    out: Buffer,
    gated: Buffer | None,
    final_states: Buffer,
    varlen_states: Buffer | None,
    A_is_log: bool = False,
    variant: Variant | None = None,
) -> None:
    variant = variant or _choose(x, B, C, z, out, backward=False)
    scan = _Scan(plan, x, B, seq_idx is not None, variant, backward=False)
    dt_inputs = _dt_inputs(dt, A, dt_bias, seq_idx, dt_limit, A_IS_LOG=A_is_log, DT_SOFTPLUS=dt_softplus)
    scan.by_heads(walks.steps_kernel, "steps", steps_ptr=scan.steps, **dt_inputs)
    x_and_B = _tokens(scan.fixed, x=x, B=scan.finite(B, scan.steps))
    summaries = scan.summaries(**x_and_B, BACKWARD=False, REFINE=False)
    inputs = {**x_and_B, **summaries, "seq_idx_ptr": seq_idx, "first_ptr": initial_states}
    scan.walk(
        walks.output_kernel,
        "output",
        scan.nsegments,
        **inputs,
        **_tokens(scan.fixed, C=C, z=z, out=out),
        D_ptr=D,
        gated_ptr=gated,
        last_ptr=final_states,
        D_HAS_HDIM=D is not None and len(D.shape) == 2,
    )
    if varlen_states:
        count = varlen_states.shape[0]
        scan.by_units(walks.varlen_kernel, "varlen", count, **inputs, cu_seqlens_ptr=cu_seqlens, last_ptr=varlen_states)


@checked(_example)
def backward(
    plan: Plan,
    dout: Buffer,
    x: Buffer,
    dt: Buffer,
    A: Buffer,
    B: Buffer,
    C: Buffer,
    D: Buffer | None,
    z: Buffer | None,
    out: Buffer | None,
    dt_bias: Buffer | None,
    initial_states: Buffer | None,
    dfinal_states: Buffer | None,
    seq_idx: Buffer | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    dx: Buffer,
    ddt: Buffer,
    dA: Buffer,
    dB: Buffer,
    dC: Buffer,
    dz: Buffer | None,
    gated: Buffer | None,
    dD: Buffer | None,
    dD_parts: Buffer | None,
    ddt_bias: Buffer | None,
    dinitial_states: Buffer | None,
    A_is_log: bool = False,
    variant: Variant | None = None,
) -> None:
    """dD is for a D of one value a head, without z. Otherwise dD_parts, which must be zeros, gets parts to add up."""
    variant = variant or _choose(x, B, C, dout, dx, backward=True)
    scan = _Scan(plan, x, B, seq_idx is not None, variant, backward=True)
    slabs, units, chunk = scan.slabs, scan.nheads * scan.tiles, scan.chunk
    dt_inputs = _dt_inputs(dt, A, dt_bias, seq_idx, dt_limit, A_IS_LOG=A_is_log, DT_SOFTPLUS=dt_softplus)
    scan.by_heads(walks.steps_kernel, "steps", steps_ptr=scan.steps, **dt_inputs)
    if z:
        dout, dD_parts = scan.through_gate(dD_parts, dout, x=x, z=z, out=out, dz=dz, gated=gated), None

    inputs = {**_tokens(scan.fixed, x=x, dout=dout, B=B, C=C), "seq_idx_ptr": seq_idx}
    sums = plan.scratch(slabs, units, gradients.NUM_SUMS.value, chunk)
    dCB = plan.scratch(slabs, scan.nteams, chunk, chunk, dtype=x.dtype)
    CB_diagonal = plan.scratch(slabs, scan.nteams, chunk)
    scan.by_teams(gradients.pairs_kernel, "pairs", **inputs, sums_ptr=sums, dCB_ptr=dCB, CB_diagonal_ptr=CB_diagonal)

    scales = None if scan.fp32 else plan.scratch(slabs, units)
    states = plan.scratch(slabs, units, BLOCK, scan.block_n, dtype=torch.float16 if scales else torch.float32)
    stored = {"states_ptr": states, "scales_ptr": scales}
    team_shares = plan.scratch(*B.shape[:2], scan.nteams, B.shape[3]) if scan.teams_per_group > 1 else None

    def through_states(dout: Buffer, B: Buffer, C: Buffer, dC: Buffer, for_dB: bool) -> None:
        tensors = _tokens(scan.fixed, dout=dout, B=B, C=C) | _tokens(False, dC=team_shares or dC)
        scan.by_teams(gradients.dC_kernel, "dC", **tensors, **stored, dCB_ptr=dCB, sums_ptr=sums, FOR_DB=for_dB)
        if team_shares:
            scan.sum_teams(team_shares, dC)

    scan.store_states(x, B, backward=False, first_ptr=initial_states, **stored)
    through_states(dout, B, C, dC, for_dB=False)
    passing = plan.scratch(slabs, units)
    scan.store_states(
        dout, C, backward=True, first_ptr=dfinal_states, last_ptr=dinitial_states, passing_ptr=passing, **stored
    )
    through_states(dout=x, B=C, C=B, dC=dB, for_dB=True)

    scan.by_teams(
        gradients.dx_kernel,
        "dx",
        **inputs,
        **stored,
        **_tokens(scan.fixed, dx=dx),
        D_ptr=D,
        dD_ptr=dD_parts,
        D_HAS_HDIM=D is not None and len(D.shape) == 2,
    )
    slab_shares = plan.scratch(scan.nheads, 3, slabs)
    scan.by_heads(
        gradients.ddt_kernel,
        "ddt",
        **dt_inputs,
        **strides("ddt", ddt, "batch", "seqlen"),
        ddt_ptr=ddt,
        sums_ptr=sums,
        passing_ptr=passing,
        CB_diagonal_ptr=CB_diagonal,
        shares_ptr=slab_shares,
        heads_per_team=scan.nheads // scan.nteams,
        TILES=scan.tiles,
    )
    plan.launch(
        gradients.sum_slabs_kernel,
        grid=(scan.nheads,),
        shares_ptr=slab_shares,
        dA_ptr=dA,
        ddt_bias_ptr=ddt_bias,
        dD_ptr=dD,
        nslabs=slabs,
        BLOCK=512,
    )
