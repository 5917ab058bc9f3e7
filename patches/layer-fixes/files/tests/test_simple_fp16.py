"""Mamba2Simple in fp16, with a decay rate that fp16 cannot hold."""

import torch
from layer_testing import assert_close, small_mamba2


@torch.no_grad()
def test_fast_decay(code, device):
    layer, u = small_mamba2(code.Mamba2Simple, device), torch.randn(1, 3, 8, device=device)
    layer.A_log.fill_(12)
    expected = layer(u)
    assert_close(layer.half()(u.half()), expected, 2e-2)
