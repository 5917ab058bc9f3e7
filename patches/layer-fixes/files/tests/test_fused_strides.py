"""The fused call, for an input and an output gradient whose last axis is strided."""

import torch
from helpers.closeness import assert_close, exact
from helpers.reference_mamba2 import mamba2_mixer


def test_channels_first(code, device):
    weight, ones = torch.randn(24, 4, device=device), torch.ones(16, device=device)
    zxbcdt = torch.randn(2, 3, 41, device=device).mT.contiguous().mT.requires_grad_()
    rest = weight, None, ones[:1], -ones[:1], ones[:1]
    out = code.mamba_split_conv1d_scan_combined(zxbcdt, *rest, 16, rmsnorm_weight=ones, headdim=16)
    expected, _ = mamba2_mixer(exact(zxbcdt), *map(exact, rest), 16, rmsnorm_weight=exact(ones))
    assert_close(*[torch.autograd.grad(y.sum(), zxbcdt)[0] for y in (out, expected)])
