"""Mamba2Simple's fused and unfused paths must normalise over the same groups."""

import torch
from helpers.closeness import assert_close
from helpers.small_layers import small_mamba2


@torch.no_grad()
def test_mamba2_simple(code, device):
    layer, u = small_mamba2(code.Mamba2Simple, device, headdim=8, ngroups=2), torch.randn(1, 2, 8, device=device)
    fused, layer.use_mem_eff_path = layer(u), False
    assert_close(layer(u), fused)
