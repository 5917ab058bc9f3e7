"""Mamba2Simple in fp16, with a decay rate that fp16 cannot hold."""

import torch
from helpers.closeness import assert_close
from helpers.small_layers import small_mamba2


def test_fast_decay(code, device):
    layer, u = small_mamba2(code.Mamba2Simple, device), torch.randn(1, 3, 8, device=device, requires_grad=True)
    torch.nn.init.constant_(layer.A_log, 12)
    results = []
    for dtype in torch.float32, torch.float16:
        out = layer.to(dtype)(u.to(dtype))
        results.append((out, *torch.autograd.grad(out.sum(), u)))
    for expected, got in zip(*results):
        assert_close(got, expected, 2e-2)
