"""What lets a kernel take tensors and grids of any size.

Offsets. Triton multiplies an index and a stride in 32 bits, so a kernel casts the index first: `pid.to(tl.int64)`.
Where 64 bits are measured to slow it down, it casts to its argument INDEX_DTYPE instead, which index_dtype() chooses
for each launch.

Grids. CUDA ends axes 1 and 2 at 65,535. fit_grid() has a longer one trade places with axis 0, and tells the kernel in
its argument LONG_AXIS. The kernel reads program_id(axis, LONG_AXIS). Any other launch runs the code that it would
without them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

GRID_LIMIT = 65535


def reach(t: torch.Tensor) -> int:
    """How many elements a kernel's offsets must cover: those that t spans, or all of a compact tensor of its shape."""
    last_offset = 0
    for size, stride in zip(t.shape, t.stride()):
        last_offset += (size - 1) * stride
    return max(last_offset + 1, t.numel())


def index_dtype(*tensors: torch.Tensor | None) -> tl.dtype:
    """The type for a kernel's offsets into these tensors: int32, which is faster, wherever it reaches all of them."""
    traced = torch.compiler.is_compiling()
    for t in tensors:
        # The storage's size is cheap to ask for, and this runs at every launch
        if t is not None and (traced or t.untyped_storage().size() >= 2**31) and reach(t) > 2**31:
            return tl.int64
    return tl.int32


class _SmallestBlocks:
    """Stands for the config that a grid function is given, and so bounds its grid before any config is chosen."""

    def __getitem__(self, name: str) -> int:
        return 1


def long_axis(grid: tuple[int, ...]) -> int:
    """The axis that must trade places with axis 0 for this grid to launch. Usually that is 0 itself."""
    for axis in range(1, len(grid)):
        if grid[axis] > GRID_LIMIT:
            return axis
    return 0


def _swapped(grid: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (grid[axis], *grid[1:axis], grid[0], *grid[axis + 1 :])


def fit_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
    """kernel[grid], for a grid that may be too long on one axis. It is a tuple, or a function of the config."""
    axis = long_axis(grid(_SmallestBlocks()) if callable(grid) else grid)
    if axis == 0:
        return partial(kernel[grid], LONG_AXIS=0)
    if callable(grid):
        return partial(kernel[lambda config: _swapped(grid(config), axis)], LONG_AXIS=axis)
    return partial(kernel[_swapped(grid, axis)], LONG_AXIS=axis)


@triton.jit
def program_id(axis: tl.constexpr, LONG_AXIS: tl.constexpr):
    return tl.program_id(LONG_AXIS if axis == 0 else 0 if axis == LONG_AXIS else axis)


@triton.jit
def num_programs(axis: tl.constexpr, LONG_AXIS: tl.constexpr):
    return tl.num_programs(LONG_AXIS if axis == 0 else 0 if axis == LONG_AXIS else axis)
