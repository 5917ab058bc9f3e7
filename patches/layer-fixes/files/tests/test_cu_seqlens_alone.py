"""cu_seqlens without seq_idx."""

import pytest
import torch

from kernel_testing import device  # noqa: F401
from layer_testing import assert_close, code, exact, recurrence, small_mamba2  # noqa: F401


@torch.no_grad()
def test_layer(code, device):
    layer, u = small_mamba2(code.Mamba2, device), torch.randn(2, 5, 8, device=device)
    cu_seqlens = torch.tensor([0, 2, 5], dtype=torch.int32, device=device)
    assert_close(layer(u[:1], cu_seqlens=cu_seqlens)[:, 2:], layer(u[:1, 2:]))
    with pytest.raises(ValueError, match="one packed row"):
        layer(u, cu_seqlens=cu_seqlens)


def test_states(code, device):
    x, dt, A = torch.randn(1, 18, 1, 4, device=device), torch.rand(1, 18, 1, device=device), torch.tensor([-0.01], device=device)
    cu_seqlens = torch.tensor([0, 9, 18], dtype=torch.int32, device=device)
    _, states = code.mamba_chunk_scan_combined(x, dt, A, x, x, 16, cu_seqlens=cu_seqlens, return_varlen_states=True)
    assert_close(states[1:], recurrence(*map(exact, (x[:, 9:], dt[:, 9:], A, x[:, 9:], x[:, 9:])))[1][-1])
