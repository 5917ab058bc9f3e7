"""A prompt fed to Mamba in pieces."""

import pytest
import torch
from helpers.closeness import assert_close
from helpers.small_layers import in_pieces


@torch.no_grad()
def test_pieces_match_one_pass(code, device):
    layer, u = code.Mamba(8, d_state=4, dt_min=0.1, layer_idx=0, device=device), torch.randn(2, 11, 8, device=device)
    layer.D.zero_()
    assert_close(in_pieces(layer, u, [3, 2, 5, 1]), layer(u))


@pytest.mark.parametrize("lengths", [[3, 8], [4, 1, 1, 1, 4], [1] * 11, [2, 7, 2]], ids=str)
@torch.no_grad()
def test_documents_and_padding_wherever_the_cuts_fall(code, device, lengths):
    layer, u = code.Mamba(8, d_state=4, dt_min=0.1, layer_idx=0, device=device), torch.randn(2, 11, 8, device=device)
    seq_idx = torch.tensor([[1, 1, 1, 2, 2, 3, 3, 3, 3, 3, 4], [-1, -1, 5, 5, -1, 5, 5, 6, -1, 6, 6]], device=device)
    assert_close(in_pieces(layer, u, lengths, seq_idx=seq_idx)[seq_idx >= 0], layer(u, seq_idx=seq_idx)[seq_idx >= 0])
