"""CUDA allows more than 65535 programs only on a grid's first axis."""

from types import SimpleNamespace

import pytest
from triton.runtime import Autotuner

from helpers.equality import assert_equal
from helpers.importing import load


class Launch(Exception):
    pass


def assert_grid_fits(run, inputs, monkeypatch):
    """Run the host code on meta tensors as far as the launch, and hold its grid to CUDA's limits."""

    def stop(kernel, *args, grid, **kwargs):
        raise Launch(*grid({**kernel.configs[0].kwargs, **kwargs}))

    monkeypatch.setattr(Autotuner, "run", stop)
    with pytest.raises(Launch) as launch:
        run(SimpleNamespace(**inputs))
    assert all(size <= limit for size, limit in zip(launch.value.args, (2**31 - 1, 65535, 65535))), launch.value


def assert_same_with_swapped_axes(run, inputs, monkeypatch):
    """Whichever axis of the grid trades places with the first, each program must still find its own part."""
    usual = run(SimpleNamespace(**inputs))
    for axis in 1, 2:
        monkeypatch.setattr(load("ops.triton.indexing"), "long_axis", lambda grid, axis=axis: axis)
        assert_equal(run(SimpleNamespace(**inputs)), usual)
