"""An attention layer with a convolution, decoding after a prompt."""

import torch
from helpers.closeness import assert_close
from helpers.small_layers import in_pieces


@torch.no_grad()
def test_last_token_matches_one_pass(code, device, monkeypatch):
    monkeypatch.setitem(code.MHA.forward.__globals__, "flash_attn_with_kvcache", None)
    layer, u = code.MHA(16, 2, d_conv=4, layer_idx=0, device=device), torch.randn(2, 7, 16, device=device)
    assert_close(in_pieces(layer, u, [6, 1])[:, -1], layer(u)[:, -1])
