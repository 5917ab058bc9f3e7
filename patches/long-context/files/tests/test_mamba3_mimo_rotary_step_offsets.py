"""The kernels of mamba3_mimo_rotary_step.py on tensors that reach past 2**31 elements, and on grids past 65535."""

import pytest
import torch
from helpers.importing import load
from helpers.stride_pool import assert_long_batch_ends_right, assert_same_in_pool, assert_same_past_grid_limit

ops = load("ops.triton.mamba3.mamba3_mimo_rotary_step")


def rotate(q, angles, dt):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.library, "wrap_triton", lambda kernel: kernel)  # It imports the whole compiler
        return ops.apply_rotary_qk_inference_fwd(q, q, angles, angles, dt)


def small_inputs(batch=3):
    return {"q": torch.randn(batch, 2, 1, 16), "angles": torch.rand(batch, 1, 4), "dt": torch.rand(batch, 1)}


def test_far_batch_rows(pool):
    assert_same_in_pool(pool, rotate, small_inputs(), axis=0, size=3, stride=2**30)


def test_long_grid(pool):
    assert_same_past_grid_limit(pool, rotate, small_inputs())


@pytest.mark.parametrize("pool", ["gpu"], indirect=True)
def test_many_rows(pool):
    assert_long_batch_ends_right(rotate, small_inputs(65537))
