"""Adds a tensor to a sum of a wider dtype. Where the dtypes differ, PyTorch's kernel reads one value at a time."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _wide_add_kernel(total_ptr, part_ptr, count, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(total_ptr + places, mask=places < count)
    part = tl.load(part_ptr + places, mask=places < count)
    tl.store(total_ptr + places, total + part.to(total.dtype), mask=places < count)


def wide_add(total: Tensor, part: Tensor) -> None:
    """total += part, for tensors of one shape. `total` is contiguous."""
    with torch.cuda.device(total.device.index):
        _wide_add_kernel[(triton.cdiv(total.numel(), BLOCK),)](total, part.contiguous(), total.numel(), BLOCK)
