"""The kernels of angle_dt.py on tensors that reach past 2**31 elements, and on grids past 65535."""

import pytest
import torch
from helpers.importing import load
from helpers.stride_pool import assert_long_batch_ends_right, assert_same_in_pool, assert_same_past_grid_limit

ops = load("ops.triton.mamba3.angle_dt")


# Sizes, then the axis to spread: its third step, or its token 32, is at 2**31.
CASES = {
    "batch": ({"batch": 3}, (0, 3, 2**30)),
    "sequence": ({"seqlen": 34}, (1, 34, 2**26)),
    "packed": ({"seqlen": 34, "cu_seqlens": [0, 32, 34]}, (1, 34, 2**26)),
    "packed_states": ({"cu_seqlens": [0, 1, 2, 5]}, (0, 3, 2**30)),
}


def forward(angle, dt, state, cu_seqlens=None):
    return ops.angle_dt_fwd(angle, dt.transpose(1, 2), state, 16, True, cu_seqlens)


def backward(angle, dt, state, cu_seqlens=None):
    return ops.angle_dt_bwd(angle, angle, dt.transpose(1, 2), True, 16, state, cu_seqlens)


def small_inputs(batch=1, seqlen=5, cu_seqlens=None):
    nseqs = len(cu_seqlens) - 1 if cu_seqlens else batch
    inputs = {
        "angle": torch.randn(batch, seqlen, 1, 4),
        "dt": torch.rand(batch, seqlen, 1),
        "state": torch.rand(nseqs, 1, 4),
    }
    return inputs | ({"cu_seqlens": torch.tensor(cu_seqlens, dtype=torch.int32)} if cu_seqlens else {})


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("run", [forward, backward])
def test_far_offsets(pool, run, case):
    sizes, spread = CASES[case]
    assert_same_in_pool(pool, run, small_inputs(**sizes), *spread)


@pytest.mark.parametrize("case", ["batch", "packed_states"])
@pytest.mark.parametrize("run", [forward, backward])
def test_long_grids(pool, run, case):
    assert_same_past_grid_limit(pool, run, small_inputs(**CASES[case][0]))


@pytest.mark.parametrize("pool", ["gpu"], indirect=True)
@pytest.mark.parametrize("run", [forward, backward])
def test_many_rows(pool, run):
    assert_long_batch_ends_right(run, small_inputs(batch=65537))
