"""chunk_scan, for states whose last axis is strided."""

import torch
from helpers.closeness import assert_close


def test_transposed_prev_states(triton_code, device):
    C, x, dt = (
        torch.randn(1, 16, 1, 160, device=device),
        torch.zeros(1, 16, 1, 4, device=device),
        torch.zeros(1, 1, 1, 16, device=device),
    )
    states = torch.randn(1, 1, 1, 160, 4, device=device)
    assert_close(triton_code.chunk_scan(C, C, x, dt, dt, states.mT)[0, :, 0], C[0, :, 0] @ states[0, 0, 0])
