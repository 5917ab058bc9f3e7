"""cu_seqlens without seq_idx."""

import pytest
import torch
from helpers.closeness import assert_close, exact
from helpers.reference_ssd import recurrence
from helpers.small_layers import small_mamba2


@torch.no_grad()
def test_layer(code, device):
    layer, u = small_mamba2(code.Mamba2, device), torch.randn(2, 5, 8, device=device)
    cu_seqlens = torch.tensor([0, 2, 5], dtype=torch.int32, device=device)
    assert_close(layer(u[:1], cu_seqlens=cu_seqlens)[:, 2:], layer(u[:1, 2:]))
    with pytest.raises(ValueError, match="does not mark the end of each"):
        layer(u, cu_seqlens=cu_seqlens)


@pytest.mark.parametrize("edges", [[0, 5, 10], [0, 5], [0, 5, 7, 10]], ids=str)
@torch.no_grad()
def test_several_rows(code, device, edges):
    layer, u = small_mamba2(code.Mamba2, device), torch.randn(2, 5, 8, device=device)
    start = 2 if 7 in edges else 0
    out = layer(u, cu_seqlens=torch.tensor(edges, dtype=torch.int32, device=device))
    assert_close(out[1:, start:], layer(u[1:, start:]))


def test_scan(code, device):
    x, dt, A = torch.randn(1, 5, 1, 4, device=device), torch.rand(1, 5, 1, device=device), -torch.rand(1, device=device)
    cu_seqlens = torch.tensor([0, 2, 5], dtype=torch.int32, device=device)
    out = code.mamba_chunk_scan_combined(x, dt, A, x, x, 16, cu_seqlens=cu_seqlens)
    assert_close(out[:, 2:], recurrence(*map(exact, (x[:, 2:], dt[:, 2:], A, x[:, 2:], x[:, 2:])))[0])


def test_states(code, device):
    x, dt, A = (
        torch.randn(1, 18, 1, 4, device=device),
        torch.rand(1, 18, 1, device=device),
        torch.tensor([-0.01], device=device),
    )
    cu_seqlens = torch.tensor([0, 9, 18], dtype=torch.int32, device=device)
    _, states = code.mamba_chunk_scan_combined(x, dt, A, x, x, 16, cu_seqlens=cu_seqlens, return_varlen_states=True)
    assert_close(states[1:], recurrence(*map(exact, (x[:, 9:], dt[:, 9:], A, x[:, 9:], x[:, 9:])))[1][-1])
