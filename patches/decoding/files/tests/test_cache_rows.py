"""One cache, for batches of several sizes."""

import pytest
import torch
from helpers.closeness import assert_close
from helpers.small_layers import Cache, in_pieces, small_mamba2

LAYERS = {
    "Mamba": lambda code, device: code.Mamba(8, d_state=4, layer_idx=0, device=device),
    "Mamba2": lambda code, device: small_mamba2(code.Mamba2, device),
    "MHA": lambda code, device: code.MHA(8, 1, causal=True, d_conv=4, layer_idx=0, device=device),
}


@pytest.fixture(params=LAYERS)
def layer(request, code, device, monkeypatch):
    monkeypatch.setitem(code.MHA.forward.__globals__, "flash_attn_with_kvcache", None)
    return LAYERS[request.param](code, device).requires_grad_(False)


def used_cache(layer, batch):
    cache = Cache()
    cache.key_value_memory_dict[0] = [t.normal_() for t in layer.allocate_inference_cache(batch, 16)]
    return cache


@pytest.mark.parametrize("rows, batch", [(2, 1), (3, 2), (1, 2)])
def test_another_batch_size(layer, device, rows, batch):
    u = torch.randn(batch, 3, 8, device=device)
    assert_close(in_pieces(layer, u, [2, 1], used_cache(layer, rows)), layer(u))


def test_several_samples_from_one_prompt(code, device):
    layer, u = small_mamba2(code.Mamba2, device).requires_grad_(False), torch.randn(2, 3, 8, device=device)
    cache, u[1, :2] = used_cache(layer, 2), u[0, :2]
    in_pieces(layer, u[:1, :2], [2], cache)
    assert_close(layer(u[:, 2:], inference_params=cache), layer(u)[:, 2:])


@pytest.mark.parametrize(
    "batch, field, message", [(3, "seqlen_offset", "holds 2"), (1, "batch_size_offset", "its own")]
)
def test_rows_that_cannot_be_served(layer, device, batch, field, message):
    cache = used_cache(layer, 2)
    setattr(cache, field, 1)
    with pytest.raises(ValueError, match=message):
        layer(torch.randn(batch, 1, 8, device=device), inference_params=cache)
