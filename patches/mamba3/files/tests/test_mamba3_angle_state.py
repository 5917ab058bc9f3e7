"""The angle's state keeps small turns."""

import math

import pytest
import torch
from mamba3_testing import DEVICE, KERNELS

pytest_plugins = ["mamba3_testing"]


def test_small_turns_add_up_over_calls(mamba3_kernels):
    rate = torch.ones(1, 1, 1, 2, dtype=torch.float16 if DEVICE == "cpu" else torch.bfloat16, device=DEVICE)
    dt, state = torch.full((1, 1, 1), 5e-4, device=DEVICE), torch.full((1, 1, 2), 5.0, device=DEVICE)
    for _ in range(4):
        _, state = KERNELS["angle_dt"].angle_dt_fwd(rate, dt, state, chunk_size=16, return_output_state=True)
    assert state[0, 0, 0].item() - 5 == pytest.approx(4 * 5e-4 * math.pi * math.tanh(1), rel=0.01)
