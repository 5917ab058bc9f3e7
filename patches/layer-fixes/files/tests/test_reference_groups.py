"""mamba_split_conv1d_scan_ref must normalise as the fused function does."""

import torch
from helpers.closeness import assert_close, exact
from helpers.reference_mamba2 import mamba2_mixer


def test_groups(code, device):
    reference = code.mamba_split_conv1d_scan_combined.__globals__["mamba_split_conv1d_scan_ref"]
    ones = torch.ones(16, device=device)
    inputs = (
        torch.randn(1, 2, 56, device=device),
        torch.randn(32, 4, device=device),
        None,
        ones[:8],
        -ones[:8],
        ones[:8],
    )
    expected, _ = mamba2_mixer(*map(exact, inputs), 2, rmsnorm_weight=exact(ones), ngroups=2)
    assert_close(reference(*inputs, 16, rmsnorm_weight=ones, headdim=2, ngroups=2), expected)
