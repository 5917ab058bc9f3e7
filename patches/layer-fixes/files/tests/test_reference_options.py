"""The package's own references must compute what the fused functions do."""

import torch

from kernel_testing import device  # noqa: F401
from layer_testing import assert_close, code, exact, mamba1_mixer, mamba2_mixer  # noqa: F401


def test_groups(code, device):
    reference = code.mamba_split_conv1d_scan_combined.__globals__["mamba_split_conv1d_scan_ref"]
    ones = torch.ones(16, device=device)
    inputs = torch.randn(1, 2, 56, device=device), torch.randn(32, 4, device=device), None, ones[:8], -ones[:8], ones[:8]
    expected, _ = mamba2_mixer(*map(exact, inputs), 2, rmsnorm_weight=exact(ones), ngroups=2)
    assert_close(reference(*inputs, 16, rmsnorm_weight=ones, headdim=2, ngroups=2), expected)


def test_no_softplus(code, device):
    reference = code.mamba_inner_fn.__globals__["mamba_inner_ref"]
    inputs = [torch.rand(shape, device=device) for shape in [(1, 16, 3), (8, 1, 4), (8,), (10, 8), (8, 2), (3, 8), (3,), (8, 4)]]
    inputs[0] *= 0.01
    inputs[4] *= 0.01
    inputs[-1] *= -1
    assert_close(reference(*inputs, delta_softplus=False), mamba1_mixer(*map(exact, inputs), delta_softplus=False))
