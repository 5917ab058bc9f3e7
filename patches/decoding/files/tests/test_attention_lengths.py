"""Attention without flash-attn, where lengths_per_sample tells the position."""

import pytest
import torch
from helpers.closeness import assert_close
from helpers.small_layers import Cache


@pytest.mark.parametrize("causal, tokens", [(True, 1), (True, 2), (False, 2)])
@torch.no_grad()
def test_each_row_continues_from_its_length(code, device, monkeypatch, causal, tokens):
    monkeypatch.setitem(code.MHA.forward.__globals__, "flash_attn_with_kvcache", None)
    layer = code.MHA(16, 4, num_heads_kv=2, causal=causal, layer_idx=0, device=device)
    prompt, new, cache = torch.randn(2, 5, 16, device=device), torch.randn(2, tokens, 16, device=device), Cache()
    layer(prompt, cache)
    cache.seqlen_offset = cache.max_seqlen - tokens  # As in a CUDA graph
    cache.lengths_per_sample = torch.tensor([5, 3], dtype=torch.int32, device=device)

    for row, (got, length) in enumerate(zip(layer(new, cache), [5, 3])):
        assert_close(got, layer(torch.cat([prompt[row, :length], new[row]])[None])[0, length:])


@torch.inference_mode()
def test_graph_on_gpu(code, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setitem(code.MHA.forward.__globals__, "flash_attn_with_kvcache", None)
    layer, u, cache = code.MHA(16, 2, causal=True, layer_idx=0, device="cuda"), torch.randn(2, 7, 16).cuda(), Cache()
    cache.seqlen_offset, cache.lengths_per_sample = 15, torch.full((2,), 15, dtype=torch.int32, device="cuda")
    token, graph = u[:, :1].clone(), torch.cuda.CUDAGraph()
    layer(token, cache)
    with torch.cuda.graph(graph):
        out = layer(token, cache)

    cache.seqlen_offset = 0
    layer(u[:, :4], cache)
    for t in range(4, 7):
        cache.lengths_per_sample.fill_(t)
        token.copy_(u[:, t, None])
        graph.replay()
        assert_close(out, layer(u)[:, t, None])
