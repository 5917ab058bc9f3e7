"""64-bit offsets and long grids for the kernels that they would slow down: each launch gets them only if it needs them.

Such a kernel takes INDEX_DTYPE and LONG_AXIS, and finds its place with program_id(axis, LONG_AXIS).to(INDEX_DTYPE).
"""

from functools import partial

import torch
import triton
import triton.language as tl

GRID_LIMIT = 65535  # CUDA's, on axes 1 and 2


def index_dtype(*tensors):
    """The type for a kernel's offsets into these tensors: int32, which is faster, wherever it reaches all of them."""
    traced = torch.compiler.is_compiling()
    for t in tensors:
        if t is not None and (traced or t.untyped_storage().size() >= 2**31):  # Cheap, and this runs at every launch
            if sum([(size - 1) * stride for size, stride in zip(t.shape, t.stride())]) >= 2**31:
                return tl.int64
    return tl.int32


def long_axis(grid):
    """The axis that must trade places with axis 0 for this grid to launch. Usually that is 0 itself."""
    return grid.index(max(grid)) if max(grid) > GRID_LIMIT else 0


def swap_axes(grid, axis):
    return (grid[axis], *grid[1:axis], grid[0], *grid[axis + 1:]) if axis else grid


def fit_grid(kernel, grid):
    """kernel[grid] for a grid that may be too long on one axis."""
    axis = long_axis(grid)
    return partial(kernel[swap_axes(grid, axis)], LONG_AXIS=axis)


@triton.jit
def program_id(axis: tl.constexpr, LONG_AXIS: tl.constexpr):
    return tl.program_id(LONG_AXIS if axis == 0 else 0 if axis == LONG_AXIS else axis)
