"""The fused call, with channels that are no multiple of 8."""

import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_mamba2 import mamba2_mixer


def test_odd_channels(code, device):
    zxbcdt, ones = torch.randn(1, 3, 17, device=device, requires_grad=True), torch.ones(1, device=device)
    inputs = zxbcdt, torch.randn(11, 4, device=device), None, ones, -ones, ones
    expected, _ = mamba2_mixer(*map(exact, inputs), 5)
    assert_same_gradients(code.mamba_split_conv1d_scan_combined(*inputs, 16, headdim=5), expected, [zxbcdt])
