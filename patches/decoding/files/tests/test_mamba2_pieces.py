"""A prompt fed to Mamba2 in pieces."""

import pytest
import torch
from helpers.closeness import assert_same_gradients
from helpers.small_layers import Cache, in_pieces, small_mamba2


def test_outputs_and_gradients(code, device):
    """The middle piece is shorter than the convolution."""
    layer, u = small_mamba2(code.Mamba2, device), torch.randn(1, 7, 8, device=device, requires_grad=True)
    assert_same_gradients(in_pieces(layer, u, [3, 2, 2]), layer(u), [u, layer.A_log])


def test_packed_prompts_are_refused(code, device):
    layer, cache = small_mamba2(code.Mamba2, device), Cache()
    cache.seqlen_offset = 5
    with pytest.raises(ValueError, match="cannot be continued"):
        layer(
            torch.randn(1, 4, 8, device=device),
            cu_seqlens=torch.tensor([0, 2, 4], device=device),
            inference_params=cache,
        )
