"""The fused call's gradient for a transposed (length, batch, width) input."""

import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_mamba2 import mamba2_mixer


def test_length_first(code, device):
    """With larger weights the scan can cancel D's term, and the norm then magnifies a GPU's rounding."""
    weight, ones = 0.3 * torch.randn(24, 4, device=device), torch.ones(16, device=device)
    zxbcdt = torch.randn(2, 3, 41, device=device).transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    rest = weight, None, ones[:1], -ones[:1], ones[:1]
    out = code.mamba_split_conv1d_scan_combined(zxbcdt, *rest, 16, rmsnorm_weight=ones, headdim=16)
    expected, _ = mamba2_mixer(exact(zxbcdt), *map(exact, rest), 16, rmsnorm_weight=exact(ones))
    assert_same_gradients(out, expected, [zxbcdt])
