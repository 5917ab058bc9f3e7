"""The choice of a launch's index type and grid."""

import pytest
import torch
import triton
import triton.language as tl
from helpers.importing import load

program_id = num_programs = None  # A kernel finds only global names, so the test puts the package's here


@triton.jit
def note_first_axis(out_ptr, LONG_AXIS: tl.constexpr):
    place = program_id(0, LONG_AXIS) * num_programs(1, LONG_AXIS) + program_id(1, LONG_AXIS)
    tl.store(out_ptr + place * num_programs(2, LONG_AXIS) + program_id(2, LONG_AXIS), tl.num_programs(0))


@pytest.mark.parametrize(
    "shape, strides, reach, dtype",
    [
        ((2, 3), (2**31 - 3, 1), 2**31, tl.int32),
        ((2, 3), (2**31 - 2, 1), 2**31 + 1, tl.int64),
        ((4, 3), (0, 1), 12, tl.int32),
    ],
)
def test_reach_and_index_type(shape, strides, reach, dtype):
    indexing, t = load("ops.triton.indexing"), torch.empty_strided(shape, strides, device="meta")
    assert (indexing.reach(t), indexing.index_dtype(None, t)) == (reach, dtype)


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("grid, first_axis", [((2, 3, 3), 2), ((2, 4, 3), 4), ((2, 3, 5), 5)])
def test_each_program_finds_its_place(device, monkeypatch, grid, first_axis, as_function):
    indexing = load("ops.triton.indexing")
    monkeypatch.setattr(indexing, "GRID_LIMIT", 3)
    for name in "program_id", "num_programs":
        monkeypatch.setitem(globals(), name, getattr(indexing, name))
    out = torch.zeros(grid, dtype=torch.int32, device=device)
    indexing.fit_grid(note_first_axis, (lambda config: grid) if as_function else grid)(out)
    assert (out == first_axis).all()
