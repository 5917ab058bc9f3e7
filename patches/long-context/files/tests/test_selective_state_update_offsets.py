"""selective_state_update on a state cache that reaches past 2**31 elements, and on a batch past 65535."""

import pytest
import torch
from helpers.gpu_memory import reserve
from helpers.huge_strides import spread
from helpers.importing import load

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.selective_state_update")


def make_inputs(batch, nheads, dim, dstate, device="cpu"):
    options = {"device": device}
    return dict(
        {name: torch.randn(batch, nheads, dim, **options) for name in ("x", "dt", "z")},
        A=-torch.rand(nheads, dim, dstate, **options),
        B=torch.randn(batch, nheads, dstate, **options),
        C=torch.randn(batch, nheads, dstate, **options),
        D=torch.randn(nheads, dim, **options),
        dt_bias=torch.randn(nheads, dim, **options),
    )


def assert_step_is_right(state, inputs, slots=None):
    rows = slots.long() if slots is not None else slice(None)
    expected_state = state[rows].clone()
    expected = ops.selective_state_update_ref(expected_state, **inputs, dt_softplus=True)
    out = ops.selective_state_update(state, **inputs, dt_softplus=True, state_batch_indices=slots)
    assert torch.allclose(out, expected, rtol=1e-3, atol=1e-3)
    assert torch.allclose(state[rows], expected_state, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("batch, nheads", [(3, 2), (2, 3)])
def test_far_batch_and_head(interpreter, monkeypatch, batch, nheads):
    def far(t):
        return spread(t, {3: 2**30})

    monkeypatch.setattr(torch, "empty_like", far)
    inputs = {name: far(t) for name, t in make_inputs(batch, nheads, 40, 16).items()}
    assert_step_is_right(far(torch.randn(batch, nheads, 40, 16)), inputs)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_far_slot(interpreter, dtype):
    state = spread(torch.randn(3, 1, 8, 16), {3: 2**30})
    assert_step_is_right(state, make_inputs(2, 1, 8, 16), torch.tensor([2, 0], dtype=dtype))


def test_grid_fits(interpreter, monkeypatch):
    grids = []

    def record(*args, grid, **kwargs):
        return grids.append(grid({"BLOCK_SIZE_M": 32}) if callable(grid) else grid)

    monkeypatch.setattr(ops._selective_scan_update_kernel, "run", record)
    ops.selective_state_update(torch.empty(65536, 1, 2, 2), **make_inputs(65536, 1, 2, 2))
    assert grids and max(grids[0][1:]) <= 65535


@pytest.mark.parametrize("slot", [1023, 1024])
def test_gpu_ultra_cache(slot):
    """Nemotron 3 Ultra's state is 2**21 elements a slot. The cache follows live data, where a wrapped offset lands."""
    reserve(18)
    state = torch.randn(1024 + 1025, 256, 64, 128, device="cuda")[1024:]
    slots = torch.tensor([slot, 0], dtype=torch.int32, device="cuda")
    assert_step_is_right(state, make_inputs(2, 256, 64, 128, "cuda"), slots)


def test_gpu_large_batch():
    reserve(1)
    assert_step_is_right(torch.randn(65536, 1, 8, 16, device="cuda"), make_inputs(65536, 1, 8, 16, "cuda"))


def test_gpu_compiles_as_one_graph(importable):
    reserve(1)
    step = torch.compile(lambda state, inputs: ops.selective_state_update(state, **inputs), fullgraph=True)
    for batch in 2, 5:  # The second makes the batch dynamic
        state, inputs = torch.randn(batch, 2, 8, 16, device="cuda"), make_inputs(batch, 2, 8, 16, "cuda")
        torch.testing.assert_close(step(state.clone(), inputs), ops.selective_state_update(state, **inputs))
