"""Mamba's cache, where expand is no integer."""

import torch
from helpers.closeness import assert_close
from helpers.small_layers import in_pieces


@torch.no_grad()
def test_decoding(code, device):
    layer, u = code.Mamba(8, d_state=4, expand=1.5, layer_idx=0, device=device), torch.randn(1, 3, 8, device=device)
    assert [state.shape[1] for state in layer.allocate_inference_cache(1, 3)] == [12, 12]
    assert_close(in_pieces(layer, u, [2, 1]), layer(u))
