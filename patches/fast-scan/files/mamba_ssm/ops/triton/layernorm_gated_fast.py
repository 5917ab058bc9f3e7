"""Mamba-2's gated RMS norm, at about the speed of memory. self_check.py says when it is used.

For each row and group of N columns, with the gate s = z sigmoid(z), u = x s and r = 1 / sqrt(mean(u^2) + eps):

    y  = w u r                                  dx = du s
    du = r (w dy - u r mean(w dy u r))          dz = du x s'(z)           dw = the sum over the rows of dy u r

The stock kernels take rows one element at a time unless their stride is a multiple of 16, and the backward one waits
for each row's loads. These fetch 16 bytes at a time, and rows ahead.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mamba_ssm.ops.triton.launcher import Buffer, Plan, jit_for_all_sizes
from mamba_ssm.ops.triton.self_check import checked, fast_path

MAX_GROUP = 8192  # More would not fit the registers


@triton.jit
def _rows(ptr, rows, stride, columns, ALIGN: tl.constexpr):
    """The rounding tells Triton what the host has seen to: that the stride is a multiple of ALIGN."""
    return ptr + rows * (stride // ALIGN * ALIGN) + columns


@jit_for_all_sizes()
def norm_fwd_kernel(
    x_ptr, z_ptr, weight_ptr, rstd_ptr, y_ptr, nrows, ngroups, eps, stride_x, stride_z, stride_y,
    N: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """ROWS rows of one group."""
    group, tile = (tl.program_id(0) % ngroups).to(tl.int64), (tl.program_id(0) // ngroups).to(tl.int64)
    columns, in_group = group * N + tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK)[None, :] < N
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    mask = (rows < nrows) & in_group
    x = tl.load(_rows(x_ptr, rows, stride_x, columns, ALIGN), mask=mask, other=0.0).to(tl.float32)
    z = tl.load(_rows(z_ptr, rows, stride_z, columns, ALIGN), mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=in_group, other=0.0).to(tl.float32)
    u = x * (z * tl.sigmoid(z))
    rstd = 1 / tl.sqrt(tl.sum(u * u, 1)[:, None] / N + eps)
    tl.store(rstd_ptr + group * nrows + rows, rstd, mask=rows < nrows)
    tl.store(_rows(y_ptr, rows, stride_y, columns, ALIGN), u * rstd * weight, mask=mask)


@jit_for_all_sizes()
def norm_bwd_kernel(
    x_ptr, z_ptr, weight_ptr, rstd_ptr, y_ptr, dy_ptr, dx_ptr, dz_ptr, shares_ptr,
    nrows, ngroups, stride_x, stride_z, stride_y, stride_dy, stride_dx, stride_dz,
    N: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Of one group, every so many tiles of ROWS rows; and their share of dw."""
    group, turn = (tl.program_id(0) % ngroups).to(tl.int64), tl.program_id(0) // ngroups
    columns, in_group = group * N + tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK)[None, :] < N
    weight = tl.load(weight_ptr + columns, mask=in_group, other=0.0).to(tl.float32)
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(turn, tl.cdiv(nrows, ROWS), tl.num_programs(0) // ngroups, num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (rows < nrows) & in_group
        x = tl.load(_rows(x_ptr, rows, stride_x, columns, ALIGN), mask=mask, other=0.0).to(tl.float32)
        z = tl.load(_rows(z_ptr, rows, stride_z, columns, ALIGN), mask=mask, other=0.0).to(tl.float32)
        dy = tl.load(_rows(dy_ptr, rows, stride_dy, columns, ALIGN), mask=mask, other=0.0).to(tl.float32)
        rstd = tl.load(rstd_ptr + group * nrows + rows, mask=rows < nrows, other=0.0)
        opening = tl.sigmoid(z)
        gate = z * opening
        normed = x * gate * rstd
        if y_ptr is not None:
            tl.store(_rows(y_ptr, rows, stride_y, columns, ALIGN), normed * weight, mask=mask)
        dweight += dy * normed
        dy *= weight
        du = (dy - normed * (tl.sum(dy * normed, 1)[:, None] / N)) * rstd
        tl.store(_rows(dx_ptr, rows, stride_dx, columns, ALIGN), du * gate, mask=mask)
        tl.store(_rows(dz_ptr, rows, stride_dz, columns, ALIGN), du * x * (opening + gate * (1 - opening)), mask=mask)
    tl.store(shares_ptr + turn.to(tl.int64) * ngroups * N + columns, tl.sum(dweight, 0)[None, :], mask=in_group)


@jit_for_all_sizes()
def sum_shares_kernel(shares_ptr, total_ptr, nshares, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, nshares, ROWS):
        rows = tl.cast(first, tl.int64) + tl.arange(0, ROWS)[:, None]
        mask = (rows < nshares) & (columns < width)[None, :]
        total += tl.load(_rows(shares_ptr, rows, width, columns[None, :], 8), mask=mask, other=0.0)
    tl.store(total_ptr + columns, tl.sum(total, 0), mask=columns < width)


def sum_shares(plan: Plan, shares: Buffer, total: Buffer) -> None:
    """Over the first axis. The total's size is a multiple of 8."""
    width = math.prod(total.shape)
    sizes: dict[str, Any] = {"nshares": shares.shape[0], "width": width, "ROWS": 128, "BLOCK": 16}
    plan.launch(sum_shares_kernel, grid=(-(-width // 16),), shares_ptr=shares, total_ptr=total, **sizes)


def _example(group_size: int, **call: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Two groups, and rows enough for each of two programs to fill its pipeline."""
    nrows, generator = 9 * _tile(group_size)["ROWS"] + 1, torch.Generator().manual_seed(0)
    small: dict[str, Any] = dict(call, group_size=group_size)
    for name, like in call.items():
        if isinstance(like, Buffer):
            shape = (2 * group_size,) if "weight" in name else (nrows, 2 * group_size)
            small[name] = torch.randn(shape, generator=generator, dtype=torch.float32).to(like.dtype)
    x, z, weight = (small[name].double().requires_grad_() for name in ("x", "z", "weight"))
    gated = (x * F.silu(z)).view(nrows, 2, -1)
    rstd = (gated.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    y = (gated * rstd).flatten(1) * weight
    expected = {"rstd": rstd.detach()[..., 0].T.flatten().float()} | ({"y": y.detach()} if call["y"] else {})
    if "dy" not in call:
        return small | {"eps": 1e-5, "rstd": torch.zeros_like(expected["rstd"])}, expected
    dx, dz, dweight = torch.autograd.grad((y * small["dy"]).sum(), (x, z, weight))
    return small | {"rstd": expected.pop("rstd"), "turns": 2}, expected | {"dx": dx, "dz": dz, "dweight": dweight}


def _tile(group_size: int) -> dict[str, int]:
    """With 16 elements for each thread."""
    block = max(1 << (group_size - 1).bit_length(), 8)
    rows = max(2048 // block, 1)
    return {"N": group_size, "ROWS": rows, "BLOCK": block, "num_warps": rows * block // 512}


def _arguments(group_size: int, align: int, weight: Buffer, rstd: Buffer, rows: dict[str, Buffer]) -> dict[str, Any]:
    nrows, width = rows["x"].shape
    arguments: dict[str, Any] = {"weight_ptr": weight, "rstd_ptr": rstd, "nrows": nrows, "ngroups": width // group_size}
    for name, buffer in rows.items():
        arguments |= {f"{name}_ptr": buffer, f"stride_{name}": buffer.strides[0] if buffer else 0}
    return {**arguments, **_tile(group_size), "ALIGN": align}


@checked(_example)
def forward(
    plan: Plan, weight: Buffer, rstd: Buffer, group_size: int, eps: float, align: int = 8, **rows: Buffer
) -> None:
    given = _arguments(group_size, align, weight, rstd, rows)
    plan.launch(norm_fwd_kernel, grid=(-(-given["nrows"] // given["ROWS"]) * given["ngroups"],), eps=eps, **given)


@checked(_example)
def backward(
    plan: Plan,
    weight: Buffer,
    rstd: Buffer,
    dweight: Buffer,
    group_size: int,
    align: int = 8,
    turns: int = 0,
    **rows: Buffer,
) -> None:
    given = _arguments(group_size, align, weight, rstd, rows)
    turns = turns or max(min(2 * plan.multiprocessors // given["ngroups"], given["nrows"] // given["ROWS"]), 1)
    shares = plan.scratch(turns, *weight.shape)
    settings = [{"STAGES": 3}, {"STAGES": 1}]
    plan.launch(norm_bwd_kernel, grid=(turns * given["ngroups"],), settings=settings, shares_ptr=shares, **given)
    sum_shares(plan, shares, dweight)


def _serves(group_size: int, weight: Tensor, x: Tensor, *others: Tensor | None) -> bool:
    if group_size % 8 or group_size > MAX_GROUP or not 0 < x.numel() // group_size < 2**31 - 2**16:
        return False
    return weight.data_ptr() % 16 == 0 and all(
        t is None or (t.stride(0) % 8 == 0 and t.stride(0) < 2**31 and t.data_ptr() % 16 == 0) for t in (x, *others)
    )


@fast_path
def fast_norm_fwd(x: Tensor, z: Tensor, weight: Tensor, eps: float, group_size: int, y: Tensor, rstd: Tensor) -> bool:
    """Write y and rstd. For sizes and layouts that it does not serve, give False."""
    if served := _serves(group_size, weight, x, z, y):
        forward(x=x, z=z, y=y, weight=weight, rstd=rstd, group_size=group_size, eps=float(eps))
    return served


@fast_path
def fast_norm_bwd(
    dy: Tensor,
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    rstd: Tensor,
    group_size: int,
    dx: Tensor,
    dz: Tensor,
    y: Tensor | None,
) -> Tensor | None:
    """Write dx, dz and y, and return the weight's gradient. For sizes and layouts that it does not serve, give None."""
    if not _serves(group_size, weight, x, z, y, dy, dx, dz):
        return None
    dweight = torch.empty_like(weight)
    backward(x=x, z=z, y=y, dy=dy, dx=dx, dz=dz, weight=weight, rstd=rstd, dweight=dweight, group_size=group_size)
    return dweight
