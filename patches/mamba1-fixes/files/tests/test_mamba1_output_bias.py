"""The gradient of Mamba's output bias."""

import torch
from helpers.closeness import assert_same_gradients


def test_fused_path_agrees_with_the_unfused(code, device):
    layer, u = code.Mamba(8, d_state=4, bias=True, device=device), torch.randn(2, 5, 8, device=device)
    fused, layer.use_fast_path = layer(u), False
    assert_same_gradients(fused, layer(u), [layer.out_proj.bias])
