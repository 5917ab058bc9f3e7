"""Packed documents in Mamba2Simple."""

import torch
from helpers.closeness import assert_close
from helpers.small_layers import small_mamba2


@torch.no_grad()
def test_unfused_path(code, device):
    layer, u = small_mamba2(code.Mamba2Simple, device, use_mem_eff_path=False), torch.randn(1, 4, 8, device=device)
    assert_close(layer(u, torch.tensor([[0, 0, 1, 1]], dtype=torch.int32, device=device))[:, 2:], layer(u[:, 2:]))
