"""A prompt fed to Mamba in pieces."""

import torch
from layer_testing import assert_close, in_pieces


@torch.no_grad()
def test_pieces_match_one_pass(code, device):
    layer, u = code.Mamba(8, d_state=4, dt_min=0.1, layer_idx=0, device=device), torch.randn(2, 11, 8, device=device)
    layer.D.zero_()
    assert_close(in_pieces(layer, u, [3, 2, 5, 1]), layer(u))
