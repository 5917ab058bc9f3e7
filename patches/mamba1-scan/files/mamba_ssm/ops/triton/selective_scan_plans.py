"""Which of Mamba-1's kernels a call launches, on which buffers and with which settings."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.ops.selective_scan_fallback import CHUNK
from mamba_ssm.ops.triton import selective_scan_kernels as kernels
from mamba_ssm.ops.triton.launcher import Buffer, Plan, strides

BLOCK = 16  # Channels a program
WIDE_BLOCK = 32  # For deterministic mode, where each block's dB and dC take memory
ACROSS_BLOCK = 128
REGISTERS = 2**16  # Of a multiprocessor
DTYPES = torch.bfloat16, torch.float16, torch.float32


def for_kernels(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, marks: Tensor | None,
) -> dict[str, Any]:  # fmt: skip
    """The inputs as the kernels read them."""
    B, C = [M.contiguous() if M.dim() == 2 else M for M in (B, C)]
    marks = None if marks is None else F.pad(marks, (0, -u.shape[2] % CHUNK)).contiguous()  # A copy, and so aligned
    D, delta_bias = [t if t is None else t.contiguous() for t in (D, delta_bias)]
    A = A.float().contiguous()
    return {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z, "delta_bias": delta_bias, "marks": marks}


def new_sums(inputs: dict[str, Any], nsegments: int, slots: int | None) -> dict[str, Tensor]:
    """The zeros that the backward pass adds to."""
    (batch, dim, seqlen), dstate = inputs["u"].shape, inputs["A"].shape[1]
    shapes = {"carry": (nsegments, batch, dstate, dim), "sums": (nsegments * batch, dstate + 2, dim)}
    for name, M in ("dB", inputs["B"]), ("dC", inputs["C"]):
        varying = (batch, slots or groups(M), dstate, _cdiv(seqlen, CHUNK) * CHUNK)
        shapes[name] = (nsegments * batch, dstate, dim) if M.dim() == 2 else varying
    sizes = [math.prod(shape) for shape in shapes.values()]
    parts = inputs["A"].new_zeros(sum(sizes)).split_with_sizes(sizes)
    return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts)}


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def groups(M: Tensor | Buffer) -> int:
    return M.shape[1] if len(M.shape) == 4 else 1


def _span(u: Tensor | Buffer, B: Tensor | Buffer, C: Tensor | Buffer) -> int:
    """So many channels in a row share a group of B and a group of C."""
    return math.gcd(u.shape[1] // groups(B), u.shape[1] // groups(C))


def count_blocks(u: Tensor | Buffer, B: Tensor | Buffer, C: Tensor | Buffer, block: int = BLOCK) -> int:
    span = _span(u, B, C)
    return u.shape[1] // span * _cdiv(span, block)


@functools.lru_cache(maxsize=1024)
def count_segments(device: torch.device, programs: int, nchunks: int, backward: bool) -> int:
    """The number that is quickest, by a rough count of the time that a multiprocessor takes for one chunk."""
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    summary = 0.3 if backward else 0.75

    def rounds(programs: int) -> float:  # One program alone leaves its multiprocessor waiting much of the time
        return max(_cdiv(programs, multiprocessors), 2.5)

    def time(count: int) -> float:
        length = _cdiv(nchunks, count)
        summing_up = 0 if count == 1 else summary * rounds(programs * (count - 1)) * length + 0.1 * count + 6
        return rounds(programs * count) * length + summing_up

    best = min(range(1, min(nchunks, 8 * multiprocessors // programs + 1) + 1), key=time)
    return _cdiv(nchunks, _cdiv(nchunks, best))


def _new_table(plan: Plan, u: Buffer, A: Buffer, B: Buffer, C: Buffer, marks: Buffer | None, **_: Any) -> Buffer:
    """Copy a varying B and C into the form that the kernels load fastest."""
    (batch, dim, seqlen), dstate = u.shape, A.shape[1]
    spans, nchunks = dim // _span(u, B, C), _cdiv(seqlen, CHUNK)
    table = plan.scratch(batch, spans, nchunks, dstate, 2, CHUNK)
    values: dict[str, Any] = {}
    for name, M in ("B", B), ("C", C):
        values[f"{name}_ptr"] = varying = M if len(M.shape) == 4 else None
        values.update(strides(name, varying, "batch", "group", "state", "token"))
    plan.launch(
        kernels.table_kernel, (batch * spans * nchunks * _cdiv(dstate, kernels.TABLE_STATES.value),), marks_ptr=marks,
        table_ptr=table, seqlen=seqlen, dstate=dstate, spans=spans, b_groups=groups(B), c_groups=groups(C), **values,
    )  # fmt: skip
    return table


def _launcher(
    plan: Plan, nsegments: int, block: int, softplus: bool, aligned: bool, buffers: dict[str, Any]
) -> Callable[..., None]:
    """Gives a function that launches a kernel for so many segments, with whichever of the call's values it names."""
    u, B, C = buffers["u"], buffers["B"], buffers["C"]
    batch, dim, seqlen = u.shape
    values: dict[str, Any] = {
        "batch": batch, "dim": dim, "seqlen": seqlen, "dstate": buffers["A"].shape[1], "span": _span(u, B, C),
        "nblocks": count_blocks(u, B, C, block), "segment_chunks": _cdiv(_cdiv(seqlen, CHUNK), nsegments),
        "table_ptr": _new_table(plan, **buffers), "SOFTPLUS": softplus, "ALIGNED": aligned,
    }  # fmt: skip
    for name, buffer in buffers.items():
        values[f"{name}_ptr"] = None if name in ("B", "C") and len(buffer.shape) == 4 else buffer
        if name in ("u", "delta", "z", "out", "dout", "du", "ddelta", "dz"):
            values.update(strides(name, buffer, "batch", "dim"))

    def launch(kernel: Any, segments: int, at_once: int, **more: Any) -> None:
        """Each thread gets so few registers that `at_once` programs fit a multiprocessor."""
        threads = block * kernels.LANES.value
        plain = {"BLOCK": block, "num_warps": threads // 32, "num_stages": 1}
        capped = {**plain, "maxnreg": REGISTERS // (at_once * threads) // 8 * 8}
        settings = [plain] if torch.version.hip else [capped, plain]
        named = {name: value for name, value in values.items() if name in kernel.arg_names}
        plan.launch(kernel, (segments * batch * values["nblocks"],), settings, **{**named, **more})

    return launch


def _across_segments(plan: Plan, states: Buffer, log_decays: Buffer, apart: int) -> None:
    size = math.prod(states.shape[1:])
    plan.launch(
        kernels.across_segments_kernel, (_cdiv(size, ACROSS_BLOCK),), states_ptr=states, log_decays_ptr=log_decays,
        size=size, apart=apart, nsegments=log_decays.shape[0] + 1, BLOCK=ACROSS_BLOCK,
    )  # fmt: skip


def plan_forward(plan: Plan, softplus: bool, aligned: bool, nsegments: int, from_zero: int, **buffers: Any) -> None:
    launch, states = _launcher(plan, nsegments, BLOCK, softplus, aligned, buffers), buffers["states"]
    if nsegments > 1:
        log_decays = plan.scratch(nsegments - 1, *states.shape[1:])
        launch(kernels.forward_kernel, nsegments - 1, 6, out_ptr=None, log_decays_ptr=log_decays, from_zero=from_zero)
        _across_segments(plan, states, log_decays, apart=_cdiv(states.shape[0] - 1, nsegments))
    launch(kernels.forward_kernel, nsegments, 5 if aligned and buffers["marks"] is None else 4, from_zero=from_zero)


def plan_backward(plan: Plan, softplus: bool, aligned: bool, block: int, **buffers: Any) -> None:
    nsegments, batch, dstate, dim = buffers["carry"].shape
    launch = _launcher(plan, nsegments, block, softplus, aligned, buffers)
    if nsegments > 1:
        log_decays = plan.scratch(nsegments - 1, batch, dstate, dim)
        launch(kernels.backward_summary_kernel, nsegments - 1, 6 * BLOCK // block, log_decays_ptr=log_decays)
        _across_segments(plan, buffers["carry"], log_decays, apart=1)
    if block == WIDE_BLOCK:
        at_once = 2
    elif aligned and buffers["marks"] is None:
        # Three at once are as fast as four. Where there are only a few turns, it matters that the last one is full.
        each = _cdiv(nsegments * batch * count_blocks(buffers["u"], buffers["B"], buffers["C"]), plan.multiprocessors)
        at_once = 3 if 4 < each < 16 and -each % 3 < -each % 4 else 4
    else:
        at_once = 3
    launch(kernels.backward_kernel, nsegments, at_once, b_slots=buffers["dB"].shape[1], c_slots=buffers["dC"].shape[1])
