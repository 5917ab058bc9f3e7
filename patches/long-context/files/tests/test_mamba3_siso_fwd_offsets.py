"""The kernels of mamba3_siso_fwd.py on tensors that reach past 2**31 elements, and on grids past 65535."""

import pytest
import torch
from helpers.importing import load
from helpers.stride_pool import assert_long_batch_ends_right, assert_same_in_pool, assert_same_past_grid_limit

ops = load("ops.triton.mamba3.mamba3_siso_fwd")


# Sizes, then the axis to spread: its third step, or its token 32, is at 2**31.
CASES = {
    "batch": ({"batch": 3}, (0, 3, 2**30)),
    "sequence": ({"seqlen": 34}, (1, 34, 2**26)),
    "packed": ({"seqlen": 34, "cu_seqlens": [0, 32, 34]}, (1, 34, 2**26)),
    "packed_states": ({"cu_seqlens": [0, 1, 2, 5]}, (0, 3, 2**30)),
    "head": ({"nheads": 3}, (1, 3, 2**30)),
}


def forward(x, dt, bias, angles, ssm_state, state, cu_seqlens=None):
    *outputs, final_states = ops.mamba3_siso_fwd(
        x,
        x,
        x,
        -dt,
        dt,
        dt,
        bias,
        bias,
        angles,
        Z=x,
        Initial_States=(ssm_state, state, state),
        chunk_size=16,
        store_states_adt_outv=True,
        return_final_states=True,
        cu_seqlens=cu_seqlens,
    )
    return *outputs, *final_states


def small_inputs(batch=1, seqlen=5, nheads=1, cu_seqlens=None):
    nseqs = len(cu_seqlens) - 1 if cu_seqlens else batch
    inputs = {
        "x": torch.randn(batch, seqlen, nheads, 16),
        "dt": torch.rand(batch, nheads, seqlen),
        "bias": torch.randn(nheads, 16),
        "angles": torch.rand(batch, seqlen, nheads, 4),
        "ssm_state": torch.randn(nseqs, nheads, 16, 16),
        "state": torch.randn(nseqs, nheads, 16),
    }
    return inputs | ({"cu_seqlens": torch.tensor(cu_seqlens, dtype=torch.int32)} if cu_seqlens else {})


@pytest.mark.parametrize("case", CASES)
def test_far_offsets(pool, case):
    sizes, spread = CASES[case]
    assert_same_in_pool(pool, forward, small_inputs(**sizes), *spread)


@pytest.mark.parametrize("case", ["batch", "packed_states"])
def test_long_grids(pool, case):
    assert_same_past_grid_limit(pool, forward, small_inputs(**CASES[case][0]))


@pytest.mark.parametrize("pool", ["gpu"], indirect=True)
def test_many_rows(pool):
    assert_long_batch_ends_right(forward, small_inputs(batch=65537))
