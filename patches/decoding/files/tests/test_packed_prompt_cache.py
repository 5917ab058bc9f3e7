"""Decoding after a packed prompt whose last document is shorter than the convolution."""

import torch
from helpers.closeness import assert_close
from helpers.small_layers import in_pieces, small_mamba2


@torch.no_grad()
def test_decoding_sees_only_the_last_document(code, device):
    layer, u = small_mamba2(code.Mamba2, device), torch.randn(1, 5, 8, device=device)
    seq_idx = torch.tensor([[0, 0, 0, 1, 1]], dtype=torch.int32, device=device)
    assert_close(in_pieces(layer, u, [4, 1], seq_idx=seq_idx)[:, 3:], layer(u[:, 3:]))
