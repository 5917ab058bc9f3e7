"""Decoding with a D for each channel."""

import torch
from helpers.closeness import assert_close
from helpers.small_layers import in_pieces, small_mamba2


@torch.no_grad()
def test_step_matches_forward(code, device):
    layer, u = small_mamba2(code.Mamba2, device, D_has_hdim=True), torch.randn(1, 3, 8, device=device)
    layer.D.normal_()
    assert_close(in_pieces(layer, u, [2, 1]), layer(u))
