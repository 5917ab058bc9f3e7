"""A decoding step's larger tiles."""

import pytest
import torch
from helpers.importing import load


@pytest.mark.parametrize("value, programs", [("1", 3), ("0", 10)])
def test_a_head_takes_fewer_programs_unless_the_variable_is_0(device, monkeypatch, value, programs):
    monkeypatch.setenv("MAMBA_FAST_SCAN", value)
    ops, grids = load("ops.triton.selective_state_update"), []
    fit_grid = ops.fit_grid
    monkeypatch.setattr(ops, "fit_grid", lambda kernel, grid: grids.append(grid) or fit_grid(kernel, grid))
    torch.manual_seed(0)
    state, x = torch.randn(1, 1, 40, 100, device=device).half(), torch.randn(1, 1, 40, device=device)
    one = torch.ones(1, 1, 1, device=device)
    B, C = torch.randn(2, 1, 1, 100, device=device)
    expected = state.float() * (-one).exp() + x[..., None] * B
    out = ops.selective_state_update(state, x, one.expand(1, 1, 40), (-one).expand(1, 40, 100), B, C)
    torch.testing.assert_close(state, expected.half())
    torch.testing.assert_close(out, (expected * C).sum(-1), rtol=1e-4, atol=1e-4)
    assert grids == [(programs, 1, 1)]
