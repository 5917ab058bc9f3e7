"""The kernels of mamba3_siso_step.py on tensors that reach past 2**31 elements, and on grids past 65535."""

import pytest
import torch
from helpers.importing import load
from helpers.stride_pool import assert_long_batch_ends_right, assert_same_in_pool, assert_same_past_grid_limit

ops = load("ops.triton.mamba3.mamba3_siso_step")


def step(x, dt, bias, angles, ssm_state):
    out, states = ops.mamba3_siso_step(x, x, x, -dt, dt, dt, bias, bias, angles, None, x, (angles, ssm_state, x, x))
    return out, *states


def small_inputs(batch=3):
    return {
        "x": torch.randn(batch, 1, 16),
        "dt": torch.rand(batch, 1),
        "bias": torch.randn(1, 16),
        "angles": torch.rand(batch, 1, 4),
        "ssm_state": torch.randn(batch, 1, 16, 16),
    }


def test_far_batch_rows(pool):
    assert_same_in_pool(pool, step, small_inputs(), axis=0, size=3, stride=2**30)


def test_long_grid(pool):
    assert_same_past_grid_limit(pool, step, small_inputs())


@pytest.mark.parametrize("pool", ["gpu"], indirect=True)
def test_many_rows(pool):
    assert_long_batch_ends_right(step, small_inputs(65537))
