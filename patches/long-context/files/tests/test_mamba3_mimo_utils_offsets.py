"""The kernels of mamba3_mimo_utils.py on tensors that reach past 2**31 elements, and on grids past 65535."""

import pytest
import torch
from helpers.importing import load
from helpers.stride_pool import assert_same_in_pool, assert_same_past_grid_limit
from triton.runtime import Autotuner

ops = load("ops.triton.mamba3.mamba3_mimo_utils")


def dense(da):
    da_cs, da_cs_rev, segsum = ops.compute_dacs_segsum_triton(da, 16)
    dadt = ops.bwd_dadt_fused_triton(segsum, segsum, da, da, da_cs, da_cs_rev, 16)
    return da_cs, da_cs_rev, segsum, dadt, *ops.bwd_dtrap_ddt_triton(da, da, da, da, 16)


def packed(da):
    cu_seqlens = torch.tensor([0, da.shape[-1]], dtype=torch.int32, device=da.device)
    da_cs, da_cs_rev, segsum = ops.compute_dacs_segsum_triton_varlen(da, 16, cu_seqlens)
    dadt = ops.bwd_dadt_fused_triton_varlen(segsum, segsum, da, da, da_cs, da_cs_rev, 16, cu_seqlens)
    return da_cs, da_cs_rev, segsum, dadt, *ops.bwd_dtrap_ddt_triton_varlen(da, da, da, da, 16, cu_seqlens)


@pytest.mark.parametrize("shape", [(3, 1, 16), (1, 3, 16)], ids=["batch", "head"])
@pytest.mark.parametrize("run", [dense, packed])
def test_far_offsets(pool, run, shape):
    assert_same_in_pool(pool, run, {"da": -torch.rand(shape)}, shape.index(3), size=3, stride=2**30)


@pytest.mark.parametrize("run", [dense, packed])
def test_long_grids(pool, run):
    assert_same_past_grid_limit(pool, run, {"da": -torch.rand(2, 1, 48)})


@pytest.mark.parametrize("run", [dense, packed])
def test_grids_fit_a_million_tokens(monkeypatch, run):
    grids = []
    monkeypatch.setattr(Autotuner, "run", lambda *_, grid, **__: grids.append(grid))
    run(torch.empty(1, 1, 2**20))
    assert len(grids) == 4
    assert max(max(grid[1:]) for grid in grids) <= 65535


@pytest.mark.parametrize("pool", ["gpu"], indirect=True)
@pytest.mark.parametrize("run", [dense, packed])
def test_a_million_tokens(pool, run):
    da = -torch.rand(1, 2, 2**20, device="cuda")
    whole, alone = run(da), run(da[..., -32:].contiguous())
    for index in 0, 1, 3, 4, 5:
        torch.testing.assert_close(whole[index][..., -16:], alone[index][..., -16:])
