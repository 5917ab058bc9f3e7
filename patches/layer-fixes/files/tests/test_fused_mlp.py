"""The fused call with a gated MLP beside the scan."""

import pytest
import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_mamba2 import mamba2_mixer


@pytest.mark.parametrize("projected", [False, True])
def test_mlp_without_norm(code, device, projected):
    zxbcdt, outproj = [torch.randn(shape, device=device, requires_grad=True) for shape in [(1, 3, 41), (5, 16)]]
    ones = torch.ones(1, device=device)
    inputs = zxbcdt, torch.randn(16, 4, device=device), None, ones, -ones, ones
    outproj = outproj if projected else None
    out = code.mamba_split_conv1d_scan_combined(*inputs, 16, outproj_weight=outproj, headdim=8)
    expected, _ = mamba2_mixer(*map(exact, inputs), 8, outproj_weight=exact(outproj))
    assert_same_gradients(out, expected, [zxbcdt, outproj][: 1 + projected])
