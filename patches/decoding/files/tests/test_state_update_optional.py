"""selective_state_update with its defaults."""

import pytest
import torch
from helpers.closeness import assert_close


@pytest.mark.parametrize("tied", [False, True])
def test_without_D_and_dt_bias(code, device, tied):
    state, x, B, C = [torch.randn(shape, device=device) for shape in [(1, 8, 4), (1, 8), (1, 4), (1, 4)]]
    dt, A = torch.full((1, 1), 0.5, device=device).expand(1, 8), torch.full((1, 1), -2.0, device=device).expand(8, 4)
    expected = (state * torch.e**-1 + 0.5 * x[..., None] * B) @ C[0]
    dt, A = (dt, A) if tied else (dt.contiguous(), A.contiguous())
    assert_close(code.selective_state_update(state, x, dt, A, B, C), expected)
