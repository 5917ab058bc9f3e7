"""A packed row, cut where a document ends."""

import pytest
import torch
from helpers.closeness import assert_close
from helpers.small_layers import Cache, in_pieces, small_mamba2


@torch.no_grad()
def test_cuts_between_documents(code, device):
    layer, u = small_mamba2(code.Mamba2, device), torch.randn(1, 5, 8, device=device)
    seq_idx = torch.tensor([[0, 0, 1, 1, 2]], dtype=torch.int32, device=device)
    assert_close(in_pieces(layer, u, [2, 2, 1], seq_idx=seq_idx), layer(u, seq_idx=seq_idx))


@torch.no_grad()
def test_cuts_in_padding(code, device):
    layer, u = small_mamba2(code.Mamba2, device), torch.randn(1, 8, 8, device=device)
    seq_idx = torch.tensor([[4, -1, -1, 4, -1, 4, -1, 5]], dtype=torch.int32, device=device)
    assert_close(in_pieces(layer, u, [2, 2, 1, 1, 2], seq_idx=seq_idx), layer(u, seq_idx=seq_idx))


@torch.no_grad()
def test_a_token_numbered_afresh_is_refused_and_the_cache_is_kept(code, device):
    layer, u, cache = small_mamba2(code.Mamba2, device), torch.randn(1, 4, 8, device=device), Cache()
    seq_idx = torch.tensor([[0, 1, 1]], dtype=torch.int32, device=device)
    in_pieces(layer, u[:, :3], [3], cache, seq_idx)
    with pytest.raises(ValueError, match="pass its number or no seq_idx"):
        layer(u[:, 3:], seq_idx=seq_idx[:, :1], inference_params=cache)
    assert_close(layer(u[:, 3:], inference_params=cache), layer(u[:, 1:])[:, -1:])
