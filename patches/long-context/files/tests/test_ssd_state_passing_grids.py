"""The launch grids of ssd_state_passing.py, past CUDA's limit of 65535 on axes 1 and 2."""

from types import SimpleNamespace

import pytest
import torch
from helpers.equality import assert_equal, integers
from helpers.gpu_memory import reserve
from helpers.importing import load
from helpers.long_grids import assert_grid_fits, assert_same_with_swapped_axes

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.ssd_state_passing")

KERNELS = {
    "fwd": lambda t: ops._state_passing_fwd(t.states, t.dA, t.initial),
    "bwd": lambda t: ops._state_passing_bwd(t.states, t.dA, t.states, t.initial, has_initial_states=True),
}


def make_inputs(batch, device):
    return {
        "states": integers(batch, 2, 2, 96, device=device),
        "initial": integers(batch, 2, 96, device=device),
        "dA": torch.zeros(batch, 2, 2, device=device),
    }


@pytest.mark.parametrize("kernel", KERNELS)
def test_grid_fits(interpreter, monkeypatch, kernel):
    assert_grid_fits(KERNELS[kernel], make_inputs(65536, "meta"), monkeypatch)


@pytest.mark.parametrize("kernel", KERNELS)
def test_swapped_axes(interpreter, monkeypatch, kernel):
    assert_same_with_swapped_axes(KERNELS[kernel], make_inputs(3, "cpu"), monkeypatch)


def test_gpu_large_batch():
    reserve(1)
    inputs = make_inputs(65537, "cuda")
    for run in KERNELS.values():
        alone = run(SimpleNamespace(**{name: t[-2:] for name, t in inputs.items()}))
        assert_equal([t[-2:] for t in run(SimpleNamespace(**inputs))], alone)
