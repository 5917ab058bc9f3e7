"""A SISO layer continues from its cache, with Triton alone."""

import pytest
import torch
from helpers.small_layers import Cache, in_pieces
from mamba3_testing import DEVICE, assert_close, exact, layer_output, small_layer, tokens

pytest_plugins = ["mamba3_testing"]


@pytest.mark.parametrize("options", [{}, {"expand": 4, "ngroups": 2, "is_outproj_norm": True}], ids=["plain", "groups"])
@torch.no_grad()
def test_pieces_and_decoding(mamba3_kernels, options):
    layer, u = small_layer(**options), tokens(1, 10)
    assert_close(in_pieces(layer, u, [4, 1, 3, 1, 1]), layer_output(exact(layer), exact(u)))


@torch.no_grad()
def test_step_and_a_batch_smaller_than_the_cache(mamba3_kernels):
    layer, u, state = small_layer(), tokens(1, 5), Cache()
    state.key_value_memory_dict[0] = layer.allocate_inference_cache(3, 5)
    in_pieces(layer, u[:, :4], [3, 1], state)
    out, *_ = layer.step(u[:, 4], *(t[:1] for t in state.key_value_memory_dict[0]))
    assert_close(out, layer_output(exact(layer), exact(u))[:, 4])


@torch.no_grad()
def test_decoding_after_a_packed_prompt(mamba3_kernels):
    layer, u, state = small_layer(), tokens(2, 4), Cache()
    cu_seqlens = torch.tensor([0, 3, 6], dtype=torch.int32, device=DEVICE)
    layer(u[:, :3].reshape(1, 6, -1), cu_seqlens=cu_seqlens, inference_params=state)
    state.seqlen_offset = 3
    out = layer(u[:, 3:], cu_seqlens=cu_seqlens, inference_params=state)
    assert_close(out, layer_output(exact(layer), exact(u))[:, 3:])
