"""The cache of a layer whose projection is quantised."""

import torch
from helpers.small_layers import in_pieces
from mamba3_testing import assert_close, exact, layer_output, small_layer, tokens

pytest_plugins = ["mamba3_testing"]


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scale = linear.weight.abs().max().item() / 127
        self.weight = (linear.weight / self.scale).round().to(torch.int8)
        linear.weight.copy_(self.weight * self.scale)

    def forward(self, x):
        return x @ (self.weight * self.scale).T


@torch.no_grad()
def test_the_states_stay_floating_point(mamba3_kernels):
    layer, u = small_layer(dt_min=0.5, dt_max=0.6), tokens(1, 4)
    quantised = Int8Linear(layer.in_proj)
    expected = layer_output(exact(layer), exact(u))
    layer.in_proj = quantised
    assert_close(in_pieces(layer, u, [2, 1, 1]), expected)
    assert all(state.is_floating_point() for state in layer.allocate_inference_cache(1, 4))
