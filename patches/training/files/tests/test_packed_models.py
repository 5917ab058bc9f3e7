"""Whole models keep documents apart, by whichever mark, with either Mamba layer and with attention."""

import pytest
import torch
from helpers.closeness import assert_close
from helpers.small_layers import Cache

pytestmark = pytest.mark.usefixtures("smallest_config")
LAYERS = {
    "Mamba1": {"layer": "Mamba1", "d_state": 4},
    "Mamba2": {"layer": "Mamba2", "d_state": 4, "headdim": 16, "chunk_size": 16},
}
MARKS = {"position_ids": [[0, 1, 2, 0, 1]], "seq_idx": [[0, 0, 0, 1, 1]], "cu_seqlens": [0, 3, 5]}


def hybrid(code, layer, device):
    attention = {"attn_layer_idx": [1], "attn_cfg": {"num_heads": 1, "causal": True, "d_conv": 4}}
    config = code.module("models.config_mamba").MambaConfig(
        8, 0, 2, 16, LAYERS[layer], rms_norm=False, fused_add_norm=False, **attention
    )
    return code.module("models.mixer_seq_simple").MambaLMHeadModel(config, device=device)


def marked(mark, device):
    return {mark: torch.tensor(MARKS[mark], dtype=torch.int32, device=device)}


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("layer", LAYERS)
@torch.no_grad()
def test_the_second_document_is_as_alone(code, device, layer, mark):
    model, tokens = hybrid(code, layer, device), torch.tensor([[1, 2, 3, 4, 5]], device=device)
    assert_close(model(tokens, **marked(mark, device)).logits[:, 3:], model(tokens[:, 3:]).logits)


@torch.no_grad()
def test_the_simple_layer_takes_cu_seqlens(code, device):
    layer = code.Mamba2Simple(8, d_state=4, headdim=16, chunk_size=16, device=device)
    u = torch.randn(1, 5, 8, device=device)
    assert_close(layer(u, **marked("cu_seqlens", device))[:, 3:], layer(u[:, 3:]))


@pytest.mark.parametrize("causal", [True, False])
@torch.no_grad()
def test_attention_skips_padding(code, device, causal):
    layer, u = code.MHA(8, 1, causal=causal, device=device), torch.randn(1, 6, 8, device=device)
    got = layer(u, seq_idx=torch.tensor([[-1, 0, -1, 0, 1, 1]], device=device))
    assert got.isfinite().all()
    assert_close(got[:, [1, 3]], layer(u[:, [1, 3]]))


@pytest.mark.parametrize("mark", ["position_ids", "seq_idx"])
@torch.no_grad()
def test_a_cache_that_would_mix_documents_is_refused(code, device, mark):
    model, tokens = hybrid(code, "Mamba2", device), torch.tensor([[1, 2, 3, 4, 5]], device=device)
    with pytest.raises(ValueError, match="row of its own"):
        model(tokens, inference_params=Cache(), **marked(mark, device))


@torch.no_grad()
def test_the_positions_with_which_graphs_are_captured_mark_nothing(code, device):
    model, tokens = hybrid(code, "Mamba2", device), torch.tensor([[1, 2, 3]], device=device)
    assert_close(model(tokens, torch.zeros_like(tokens), inference_params=Cache()).logits, model(tokens).logits)
