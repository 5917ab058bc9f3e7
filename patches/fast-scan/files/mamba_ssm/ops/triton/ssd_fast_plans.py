"""Which kernels the fast scan launches, in what order, and with which settings. ssd_fast.py has the equations."""

from __future__ import annotations

from typing import Any

import torch

from mamba_ssm.ops.triton import ssd_fast_kernels as kernels
from mamba_ssm.ops.triton.launcher import Buffer, Plan, Setting, planned, strides

BACKWARD_CHUNK = 128
# Narrower heads and states are padded to this. On Hopper, the ptxas of Triton 3.6 can compute a wrong address for a
# product's operand whose rows are shorter than 128 bytes.
BLOCK = 64

# For each kind of launch, its settings from the fastest on Hopper to the smallest.
SETTINGS: dict[str, list[Setting]] = {
    "steps": [{"BLOCK_H": 16}],
    "output": [{"STAGES": 2}, {"STAGES": 1}],
    "output, large state": [{"STAGES": 2, "num_warps": 8}, {"STAGES": 1, "num_warps": 8}],
    "summaries": [{"STAGES": 3}, {"STAGES": 1}],
    "states": [{"STAGES": 2}, {"STAGES": 1}],
    "pairs": [{"STAGES": 3, "maxnreg": 168}, {"STAGES": 1}],  # The cap makes room for three programs a multiprocessor
    "dC": [{"ROWS": 64, "STAGES": 3}, {"ROWS": 64, "STAGES": 1}],
    "dx": [{"ROWS": 128, "STAGES": 3, "num_warps": 8}, {"ROWS": 64, "STAGES": 1}],
    "ddt": [{"BLOCK_H": 4}],
}


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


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


def _by_heads(name: str, buffer: Buffer | None) -> dict[str, Any]:
    """The arguments for a tensor of (batch, seqlen, nheads, headdim)."""
    return {f"{name}_ptr": buffer, **strides(name, buffer, "batch", "seqlen", "head")}


def _by_groups(name: str, buffer: Buffer) -> dict[str, Any]:
    """The arguments for a tensor of (batch, seqlen, ngroups, dstate)."""
    return {f"{name}_ptr": buffer, **strides(name, buffer, "batch", "seqlen", "group")}


class _Scan:
    """One call's sizes, and the launches that the two passes share."""

    def __init__(self, plan: Plan, x: Buffer, B: Buffer, chunk: int) -> None:
        self.plan, self.chunk = plan, chunk
        self.batch, self.seqlen, self.nheads, headdim = x.shape
        _, _, self.ngroups, dstate = B.shape
        self.block_n = max(1 << (dstate - 1).bit_length(), BLOCK)
        self.sizes = {"HEADDIM": headdim, "DSTATE": dstate, "BLOCK_P": BLOCK, "BLOCK_N": self.block_n, "CHUNK": chunk}
        self.per_group, self.tiles = self.nheads // self.ngroups, _cdiv(headdim, BLOCK)
        self.units = self.batch * self.nheads * self.tiles
        nchunks = _cdiv(self.seqlen, chunk)
        self.slabs = self.batch * nchunks
        self.segment_chunks = _segment_chunks(self.units, nchunks, plan.multiprocessors, chunk == BACKWARD_CHUNK)
        self.nsegments = _cdiv(nchunks, self.segment_chunks)
        self.steps = plan.scratch(self.slabs, self.nheads, kernels.NUM_STEPS.value, chunk)

    def launch_by_heads(self, kernel: Any, kind: str, **arguments: Any) -> None:
        """A program for each chunk and BLOCK_H heads."""
        self.plan.launch(
            kernel,
            grid=lambda setting: (self.slabs * _cdiv(self.nheads, setting["BLOCK_H"]),),
            settings=SETTINGS[kind],
            seqlen=self.seqlen,
            nheads=self.nheads,
            CHUNK=self.chunk,
            **arguments,
        )

    def launch_by_groups(self, kernel: Any, kind: str, **arguments: Any) -> None:
        """For each chunk and group, a program for every ROWS tokens, or else one for each square of pairs."""
        self.plan.launch(
            kernel,
            grid=lambda s: (self.slabs * self.ngroups * (self.chunk // s["ROWS"] if "ROWS" in s else 3),),
            settings=SETTINGS[kind],
            steps_ptr=self.steps,
            seqlen=self.seqlen,
            ngroups=self.ngroups,
            heads_per_group=self.per_group,
            **self.sizes,
            **arguments,
        )

    def walk(self, kernel: Any, kind: str, nsegments: int, **arguments: Any) -> None:
        """A program for each unit and segment."""
        self.plan.launch(
            kernel,
            grid=(self.units * nsegments,),
            settings=SETTINGS[kind],
            steps_ptr=self.steps,
            seqlen=self.seqlen,
            nheads=self.nheads,
            heads_per_group=self.per_group,
            nsegments=nsegments,
            segment_chunks=self.segment_chunks,
            **self.sizes,
            **arguments,
        )

    def summaries(self, **arguments: Any) -> dict[str, Buffer]:
        """What each segment but the last adds to the state, and how much of the earlier state it lets through."""
        if self.nsegments == 1:
            return {}
        count = self.units * (self.nsegments - 1)
        summaries = {
            "segment_states_ptr": self.plan.scratch(count, BLOCK, self.block_n),
            "segment_decays_ptr": self.plan.scratch(count),
        }
        self.walk(kernels._states_kernel, "summaries", self.nsegments - 1, **summaries, **arguments)
        return summaries

    def store_states(self, x: Buffer, B: Buffer, backward: bool, **arguments: Any) -> None:
        shared = {**_by_heads("x", x), **_by_groups("B", B), "BACKWARD": backward, "REFINE": True}
        self.walk(kernels._states_kernel, "states", self.nsegments, **self.summaries(**shared), **shared, **arguments)


def _dt_inputs(
    dt: Buffer, A: Buffer, dt_bias: Buffer | None, seq_idx: Buffer | None, softplus: bool, limit: tuple[float, float]
) -> dict[str, Any]:
    pointers = {"dt_ptr": dt, "A_ptr": A, "dt_bias_ptr": dt_bias, "seq_idx_ptr": seq_idx}
    limits = {"dt_min": limit[0], "dt_max": limit[1], "DT_SOFTPLUS": softplus}
    return {**pointers, **strides("dt", dt, "batch", "seqlen"), **limits}


@planned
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
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    out: Buffer,
    gated: Buffer | None,
    final_states: Buffer,
) -> None:
    scan = _Scan(plan, x, B, chunk=128 // x.dtype.itemsize)
    dt_inputs = _dt_inputs(dt, A, dt_bias, seq_idx, dt_softplus, dt_limit)
    scan.launch_by_heads(kernels._steps_kernel, "steps", steps_ptr=scan.steps, **dt_inputs)
    x_and_B = _by_heads("x", x) | _by_groups("B", B)
    summaries = scan.summaries(**x_and_B, BACKWARD=False, REFINE=False)
    scan.walk(
        kernels._output_kernel,
        "output" if scan.block_n <= 128 else "output, large state",
        scan.nsegments,
        **x_and_B,
        **_by_groups("C", C),
        **_by_heads("z", z),
        **summaries,
        D_ptr=D,
        seq_idx_ptr=seq_idx,
        initial_ptr=initial_states,
        out_ptr=out,
        gated_ptr=gated,
        final_ptr=final_states,
        D_HAS_HDIM=D is not None and len(D.shape) == 2,
    )


@planned
def backward(
    plan: Plan,
    dout: Buffer,
    x: Buffer,
    dt: Buffer,
    A: Buffer,
    B: Buffer,
    C: Buffer,
    D: Buffer | None,
    dt_bias: Buffer | None,
    initial_states: Buffer | None,
    dfinal_states: Buffer | None,
    seq_idx: Buffer | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    dx: Buffer,
    ddt: Buffer,
    dB: Buffer,
    dC: Buffer,
    dparams: Buffer,
    dD_parts: Buffer | None,
    dinitial_states: Buffer | None,
) -> None:
    chunk = BACKWARD_CHUNK
    scan = _Scan(plan, x, B, chunk)
    slabs, units = scan.slabs, scan.nheads * scan.tiles
    dt_inputs = _dt_inputs(dt, A, dt_bias, seq_idx, dt_softplus, dt_limit)
    scan.launch_by_heads(kernels._steps_kernel, "steps", steps_ptr=scan.steps, **dt_inputs)

    inputs = _by_heads("x", x) | _by_heads("dout", dout) | _by_groups("B", B) | _by_groups("C", C)
    sums = plan.scratch(slabs, units, kernels.NUM_SUMS.value, chunk)
    dCB = plan.scratch(slabs, scan.ngroups, chunk, chunk, dtype=x.dtype)
    CB_diagonal = plan.scratch(slabs, scan.ngroups, chunk)
    scan.launch_by_groups(
        kernels._pairs_kernel,
        "pairs",
        **inputs,
        seq_idx_ptr=seq_idx,
        sums_ptr=sums,
        dCB_ptr=dCB,
        CB_diagonal_ptr=CB_diagonal,
    )

    scales = None if x.dtype == torch.float32 else plan.scratch(slabs, units)
    states = plan.scratch(slabs, units, BLOCK, scan.block_n, dtype=torch.float16 if scales else torch.float32)
    stored = {"states_ptr": states, "scales_ptr": scales}

    def through_states(dout: Buffer, B: Buffer, C: Buffer, dC: Buffer, for_dB: int) -> None:
        tensors = _by_heads("dout", dout) | _by_groups("B", B) | _by_groups("C", C) | _by_groups("dC", dC)
        scan.launch_by_groups(kernels._dC_kernel, "dC", **tensors, **stored, dCB_ptr=dCB, sums_ptr=sums, for_dB=for_dB)

    scan.store_states(x, B, backward=False, first_ptr=initial_states, **stored)
    through_states(dout, B, C, dC, for_dB=0)
    passing = plan.scratch(slabs, units)
    scan.store_states(
        dout, C, backward=True, first_ptr=dfinal_states, last_ptr=dinitial_states, passing_ptr=passing, **stored
    )
    through_states(dout=x, B=C, C=B, dC=dB, for_dB=1)

    scan.launch_by_groups(
        kernels._dx_kernel,
        "dx",
        **inputs,
        **_by_heads("dx", dx),
        D_ptr=D,
        seq_idx_ptr=seq_idx,
        dstates_ptr=states,
        scales_ptr=scales,
        dD_ptr=dD_parts,
        D_HAS_HDIM=D is not None and len(D.shape) == 2,
    )
    scan.launch_by_heads(
        kernels._ddt_kernel,
        "ddt",
        **dt_inputs,
        **strides("ddt", ddt, "batch", "seqlen"),
        ddt_ptr=ddt,
        sums_ptr=sums,
        passing_ptr=passing,
        CB_diagonal_ptr=CB_diagonal,
        dparams_ptr=dparams,
        heads_per_group=scan.per_group,
        TILES=scan.tiles,
    )
