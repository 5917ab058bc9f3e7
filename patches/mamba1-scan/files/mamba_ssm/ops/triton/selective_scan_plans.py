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
from mamba_ssm.ops.triton.launcher import Buffer, Plan, Setting, strides

BLOCK = 32  # Channels a program, with four threads each
PLAIN: Setting = {"BLOCK": BLOCK, "num_warps": 4, "num_stages": 1}
FOUR_AT_ONCE: Setting = {**PLAIN, "maxnreg": 128}  # So many programs then fit a multiprocessor
ACROSS_BLOCK = 128
DTYPES = torch.bfloat16, torch.float16, torch.float32


def for_kernels(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, marks: Tensor | None,
) -> dict[str, Any]:  # fmt: skip
    """The inputs as the kernels read them."""
    missing = -u.shape[2] % CHUNK

    def whole_chunks(t: Tensor) -> Tensor:
        t = (F.pad(t, (0, missing)) if missing else t).contiguous()
        return t.clone() if t.data_ptr() % 16 else t

    if marks is not None and B.dim() > 2:  # A step of 0 would not keep a NaN out of the state
        B = B.masked_fill(marks.reshape(len(B), *[1] * (B.dim() - 2), -1) > 1, 0)
    B, C = [M.contiguous() if M.dim() == 2 else whole_chunks(M) for M in (B, C)]
    marks = None if marks is None else whole_chunks(marks)
    D, delta_bias = [t if t is None else t.contiguous() for t in (D, delta_bias)]
    A = A.float().contiguous()
    return {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z, "delta_bias": delta_bias, "marks": marks}


def new_sums(inputs: dict[str, Any], nsegments: int, slots: int | None) -> dict[str, Tensor]:
    """The zeros that the backward pass adds to."""
    (batch, dim, _), dstate = inputs["u"].shape, inputs["A"].shape[1]
    shapes = {"carry": (nsegments, batch, dstate, dim), "sums": (nsegments * batch, dstate + 2, dim)}
    for name, M in ("dB", inputs["B"]), ("dC", inputs["C"]):
        varying = (batch, slots or groups(M), dstate, M.shape[-1])
        shapes[name] = (nsegments * batch, dstate, dim) if M.dim() == 2 else varying
    return {name: inputs["A"].new_zeros(shape) for name, shape in shapes.items()}


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def groups(M: Tensor | Buffer) -> int:
    return M.shape[1] if len(M.shape) == 4 else 1


def _span(u: Tensor | Buffer, B: Tensor | Buffer, C: Tensor | Buffer) -> int:
    """So many channels in a row share a group of B and a group of C."""
    return math.gcd(u.shape[1] // groups(B), u.shape[1] // groups(C))


def count_blocks(u: Tensor | Buffer, B: Tensor | Buffer, C: Tensor | Buffer) -> int:
    span = _span(u, B, C)
    return u.shape[1] // span * _cdiv(span, BLOCK)


@functools.lru_cache(maxsize=1024)
def count_segments(device: torch.device, programs: int, nchunks: int, backward: bool) -> int:
    """The number that is quickest, by a rough count of the time that a multiprocessor takes for one chunk."""
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    summary = 0.3 if backward else 0.7

    def rounds(programs: int) -> float:  # One program alone leaves its multiprocessor waiting much of the time
        return max(_cdiv(programs, multiprocessors), 1.5)

    def time(count: int) -> float:
        length = _cdiv(nchunks, count)
        summing_up = 0 if count == 1 else summary * rounds(programs * (count - 1)) * length + 0.05 * count + 3
        return rounds(programs * count) * length + summing_up

    best = min(range(1, min(nchunks, 4 * multiprocessors // programs + 1) + 1), key=time)
    return _cdiv(nchunks, _cdiv(nchunks, best))


def _launcher(
    plan: Plan, nsegments: int, softplus: bool, aligned: bool, buffers: dict[str, Any]
) -> Callable[..., None]:
    """Gives a function that launches a kernel for so many segments, with whichever of the call's values it names."""
    u, B, C = buffers["u"], buffers["B"], buffers["C"]
    batch, dim, seqlen = u.shape
    values: dict[str, Any] = {
        "batch": batch, "dim": dim, "seqlen": seqlen, "dstate": buffers["A"].shape[1], "span": _span(u, B, C),
        "b_groups": groups(B), "c_groups": groups(C), "segment_chunks": _cdiv(_cdiv(seqlen, CHUNK), nsegments),
        "SOFTPLUS": softplus, "CONSTANT_B": len(B.shape) == 2, "CONSTANT_C": len(C.shape) == 2, "ALIGNED": aligned,
    }  # fmt: skip
    for name, buffer in buffers.items():
        values[f"{name}_ptr"] = buffer
        if name in ("u", "delta", "z", "out", "dout", "du", "ddelta", "dz"):
            values.update(strides(name, buffer, "batch", "dim"))

    def launch(kernel: Any, segments: int, settings: list[Setting], **more: Any) -> None:
        named = {name: value for name, value in values.items() if name in kernel.arg_names}
        plan.launch(kernel, (segments * batch * count_blocks(u, B, C),), settings, **{**named, **more})

    return launch


def _across_segments(plan: Plan, states: Buffer, log_decays: Buffer, apart: int) -> None:
    size = math.prod(states.shape[1:])
    plan.launch(
        kernels.across_segments_kernel, (_cdiv(size, ACROSS_BLOCK),), states_ptr=states, log_decays_ptr=log_decays,
        size=size, apart=apart, nsegments=log_decays.shape[0] + 1, BLOCK=ACROSS_BLOCK,
    )  # fmt: skip


def plan_forward(plan: Plan, softplus: bool, aligned: bool, nsegments: int, **buffers: Any) -> None:
    launch, states = _launcher(plan, nsegments, softplus, aligned, buffers), buffers["states"]
    needs_few_registers = aligned and buffers["marks"] is None and buffers["u"].dtype.itemsize == 2
    settings = [FOUR_AT_ONCE, PLAIN] if needs_few_registers and not torch.version.hip else [PLAIN]
    if nsegments > 1:
        log_decays = plan.scratch(nsegments - 1, *states.shape[1:])
        launch(kernels.forward_kernel, nsegments - 1, settings, out_ptr=None, log_decays_ptr=log_decays)
        _across_segments(plan, states, log_decays, apart=_cdiv(states.shape[0] - 1, nsegments))
    launch(kernels.forward_kernel, nsegments, settings)


def plan_backward(plan: Plan, softplus: bool, aligned: bool, **buffers: Any) -> None:
    nsegments, *state = buffers["carry"].shape
    launch = _launcher(plan, nsegments, softplus, aligned, buffers)
    if nsegments > 1:
        log_decays = plan.scratch(nsegments - 1, *state)
        launch(kernels.backward_summary_kernel, nsegments - 1, [PLAIN], log_decays_ptr=log_decays)
        _across_segments(plan, buffers["carry"], log_decays, apart=1)
    has_bf16 = getattr(torch.cuda.get_device_properties(plan.device), "major", 8) >= 8
    settings = [{**PLAIN, "TENSOR_CORES": used} for used in ([True, False] if has_bf16 else [False])]
    precise = any(buffers[name].dtype != torch.bfloat16 for name in "BC" if len(buffers[name].shape) > 2)
    launch(
        kernels.backward_kernel, nsegments, settings, b_slots=buffers["dB"].shape[1], c_slots=buffers["dC"].shape[1],
        PRECISE=precise,
    )  # fmt: skip
