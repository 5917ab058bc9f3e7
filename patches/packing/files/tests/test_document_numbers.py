"""A document begins wherever seq_idx changes, and the initial state belongs to the first."""

import pytest
import torch
from helpers.closeness import assert_close, exact
from helpers.reference_ssd import recurrence
from helpers.small_layers import small_mamba2


def test_scan(code, device):
    seq_idx = torch.tensor([[7, 7, 0, 7, 7]], device=device)
    x, B, C = torch.randn(3, 1, 5, 1, 4, device=device)
    inputs = x, torch.rand(1, 5, 1, device=device), -torch.rand(1, device=device), B, C
    state = torch.randn(1, 1, 4, 4, device=device)
    expected, _ = recurrence(*map(exact, inputs), initial_states=exact(state), seq_idx=seq_idx)
    assert_close(code.mamba_chunk_scan_combined(*inputs, 16, initial_states=state, seq_idx=seq_idx), expected)


@pytest.mark.parametrize("fused", [True, False])
@torch.no_grad()
def test_layer(code, device, fused):
    layer, u = small_mamba2(code.Mamba2, device, use_mem_eff_path=fused), torch.randn(1, 5, 8, device=device)
    assert_close(layer(u, seq_idx=torch.tensor([[1, 1, 0, 1, 1]], device=device))[:, 3:], layer(u[:, 3:]))
