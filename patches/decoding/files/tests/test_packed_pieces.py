"""A packed row, cut where a document ends."""

import torch
from layer_testing import assert_close, in_pieces, small_mamba2


@torch.no_grad()
def test_cuts_between_documents(code, device):
    layer, u = small_mamba2(code.Mamba2, device), torch.randn(1, 5, 8, device=device)
    seq_idx = torch.tensor([[0, 0, 1, 1, 2]], dtype=torch.int32, device=device)
    assert_close(in_pieces(layer, u, [2, 2, 1], seq_idx=seq_idx), layer(u, seq_idx=seq_idx))
