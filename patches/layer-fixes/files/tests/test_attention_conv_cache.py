"""An attention layer with a convolution, after the first piece of a prompt."""

import pytest
import torch

from kernel_testing import device  # noqa: F401
from layer_testing import assert_close, code, in_pieces  # noqa: F401


@pytest.mark.parametrize("lengths", [[6, 1], [3, 2, 2]], ids=str)
@torch.no_grad()
def test_last_token_matches_one_pass(code, device, monkeypatch, lengths):
    monkeypatch.setitem(code.MHA.forward.__globals__, "flash_attn_with_kvcache", None)
    layer, u = code.MHA(16, 2, d_conv=4, layer_idx=0, device=device), torch.randn(2, 7, 16, device=device)
    assert_close(in_pieces(layer, u, lengths)[:, -1], layer(u)[:, -1])
