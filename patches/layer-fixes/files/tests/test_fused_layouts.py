"""The fused call's gradient, for an input and an output gradient that are not contiguous."""

import pytest
import torch

from kernel_testing import device  # noqa: F401
from layer_testing import assert_close, assert_same_gradients, code, exact, mamba2_mixer  # noqa: F401


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1)], ids=["length first", "channels first"])
def test_gradient_of_a_permuted_input(code, device, order):
    weight, ones = torch.randn(24, 4, device=device), torch.ones(16, device=device)
    zxbcdt = torch.randn(2, 3, 41, device=device).permute(order).contiguous().permute(order).requires_grad_()
    rest = weight, None, ones[:1], -ones[:1], ones[:1]
    out = code.mamba_split_conv1d_scan_combined(zxbcdt, *rest, 16, rmsnorm_weight=ones, headdim=16)
    expected, _ = mamba2_mixer(exact(zxbcdt), *map(exact, rest), 16, rmsnorm_weight=exact(ones))
    if order == (1, 0, 2):
        assert_same_gradients(out, expected, [zxbcdt])
    else:
        assert_close(*[torch.autograd.grad(y.sum(), zxbcdt)[0] for y in (out, expected)])
