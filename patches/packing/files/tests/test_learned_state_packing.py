"""Mamba2Simple's learned initial state, with seq_idx."""

import pytest
import torch
from helpers.closeness import assert_close
from helpers.small_layers import small_mamba2


def test_several_documents_are_refused(code, device):
    layer = small_mamba2(code.Mamba2Simple, device, learnable_init_states=True)
    with pytest.raises(ValueError, match="learnable_init_states"):
        layer(torch.randn(1, 2, 8, device=device), torch.tensor([[0, 1]], dtype=torch.int32, device=device))


@torch.no_grad()
def test_one_document_a_row_is_served(code, device):
    layer, u = small_mamba2(code.Mamba2Simple, device, learnable_init_states=True), torch.randn(2, 3, 8, device=device)
    layer.init_states.normal_()
    assert_close(layer(u, torch.tensor([[0, 0, 0], [4, 4, 4]], dtype=torch.int32, device=device)), layer(u))


@pytest.mark.parametrize("fused", [True, False])
@torch.no_grad()
def test_one_document_between_padding_is_served(code, device, fused):
    layer = small_mamba2(code.Mamba2Simple, device, learnable_init_states=True, use_mem_eff_path=fused)
    layer.init_states.normal_()
    u, seq_idx = torch.randn(1, 5, 8, device=device), torch.tensor([[-1, -1, 0, 0, -1]], device=device)
    assert_close(layer(u, seq_idx.int())[:, 2:4], layer(u[:, 2:4]))
