"""Layers whose sizes causal_conv1d's kernels do not take. The result must be that without the package."""

import pytest
import torch
from helpers.closeness import assert_close, exact
from helpers.reference_mamba2 import mamba2_mixer
from helpers.small_layers import Cache, in_pieces, small_mamba2


@pytest.mark.parametrize("options", [{}, {"d_state": 3}, {"d_conv": 1}, {"d_conv": 5}], ids=str)
@torch.no_grad()
def test_prompt_and_decoding(strict_code, device, options):
    """With one head, the projection's width is odd."""
    layer, u = small_mamba2(strict_code.Mamba2, device, **options), torch.randn(1, 3, 8, device=device)
    inputs = layer.in_proj(u), layer.conv1d.weight[:, 0], layer.conv1d.bias, layer.dt_bias, -layer.A_log.exp(), layer.D
    expected, _ = mamba2_mixer(
        *map(exact, inputs),
        16,
        rmsnorm_weight=exact(layer.norm.weight),
        rmsnorm_eps=1e-5,
        outproj_weight=exact(layer.out_proj.weight),
        norm_before_gate=False,
    )
    assert_close(in_pieces(layer, u, [2, 1]), expected)


@torch.no_grad()
def test_cache_of_another_dtype(strict_code, device):
    layer = strict_code.Mamba(8, d_state=4, layer_idx=0, device=device, dtype=torch.float16)
    u, cache = torch.randn(1, 3, 8, device=device, dtype=torch.float16), Cache()
    cache.key_value_memory_dict[0] = layer.allocate_inference_cache(1, 3, dtype=torch.float32)
    assert_close(in_pieces(layer, u, [2, 1], cache), layer(u), 1e-2)
