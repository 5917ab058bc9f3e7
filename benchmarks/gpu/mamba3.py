"""Calls that between them launch Mamba-3's 18 Triton kernels, below their edges. Each returns a step to run."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

Step = Callable[[], list[Tensor]]
HEADS, HEADDIM, STATE, ANGLES, RANK = 32, 64, 128, 32, 4


def states(count: int, device: str) -> list[Tensor]:
    shapes = (ANGLES,), (HEADDIM, STATE), (STATE,), (HEADDIM,)
    return [torch.randn(count, HEADS, *shape, device=device) for shape in shapes]


def projected(tokens: tuple[int, ...], device: str) -> list[Tensor]:
    """Q, K, V, Z and the angles."""
    shapes = (1, STATE), (1, STATE), (HEADS, HEADDIM), (HEADS, HEADDIM), (HEADS, ANGLES)
    return [torch.randn(*tokens, *shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def siso(mamba: SimpleNamespace, device: str) -> Step:
    """Forward and backward at 4 x 4,096. The gradients that atomics feed are left out."""
    q, k, v, z, angles = projected((4, 4096), device)
    dt, trap = torch.rand(2, 4, HEADS, 4096, device=device) / 10
    bias, d, before = torch.randn(HEADS, STATE, device=device), torch.randn(HEADS, device=device), states(4, device)
    adt, leaves = -dt, [t.requires_grad_() for t in (q, v, z, trap.detach())]

    def step() -> list[Tensor]:
        combined = mamba.mamba3_siso_combined.mamba3_siso_combined
        out = combined(q, k, v, adt, dt, leaves[3], bias, bias, angles, d, z, before, return_final_states=True)
        return [*out, *torch.autograd.grad(out, leaves, [t.detach() for t in out])]

    return step


def mimo(mamba: SimpleNamespace, device: str) -> Step:
    """The helpers at 4 x 8,192, and on two packed sequences."""
    ops, da = mamba.mamba3_mimo_utils, -torch.rand(4, HEADS, 8192, device=device) / 10
    packed, ends = da[:1], torch.tensor([0, 4096, 8192], dtype=torch.int32, device=device)

    def step() -> list[Tensor]:
        cs, rev, segsum = ops.compute_dacs_segsum_triton(da, 16)
        found = [cs, rev, ops.bwd_dadt_fused_triton(segsum, segsum, da, da, cs, rev, 16)]
        found += ops.bwd_dtrap_ddt_triton(da, da, da, da, 16)
        cs, rev, segsum = ops.compute_dacs_segsum_triton_varlen(packed, 16, ends)
        found += cs, rev, ops.bwd_dadt_fused_triton_varlen(segsum, segsum, packed, packed, cs, rev, 16, ends)
        return [*found, *ops.bwd_dtrap_ddt_triton_varlen(packed, packed, packed, packed, 16, ends)]

    return step


def decode(mamba: SimpleNamespace, device: str) -> Step:
    """The SISO step and the rotary step, for a batch of 64."""
    q, k, v, z, angles = projected((64,), device)
    dt, before = torch.rand(64, HEADS, device=device), states(64, device)
    adt, bias, d = -dt, torch.randn(RANK, HEADS, STATE, device=device), torch.randn(HEADS, device=device)
    ranked = torch.randn(64, RANK, HEADS, STATE, device=device, dtype=torch.bfloat16)

    def step() -> list[Tensor]:
        out, after = mamba.mamba3_siso_step.mamba3_siso_step(
            q, k, v, adt, dt, dt, bias[0], bias[1], angles, d, z, before
        )
        rotate = mamba.mamba3_mimo_rotary_step.apply_rotary_qk_inference_fwd
        return [out, *after, *rotate(ranked, ranked, before[0], angles, dt, bias, bias)]

    return step


CASES = {"Mamba-3 SISO": siso, "Mamba-3 MIMO helpers": mimo, "Mamba-3 decoding": decode}
