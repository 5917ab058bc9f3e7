"""A row cut at any token gives what it gives whole, with gradients through the states at the cuts."""

import itertools

import pytest
import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_mamba1 import mamba1_mixer


@pytest.mark.parametrize("seq_idx", [None, [-1, 0, 0, 0, 1, 0, 0, -1, 0, 0]])
def test_every_cut(code, device, seq_idx):
    stretch, layer = code.module("utils.stretch"), code.Mamba(8, d_state=4, device=device, dt_min=0.1, dt_max=0.3)
    stages, u = code.module("modules.stages").stages_of(layer), torch.randn(1, 10, 8, device=device, requires_grad=True)
    seq_idx = seq_idx and torch.tensor([seq_idx], device=device)
    marks = stretch.Marks.of(seq_idx)
    for cut in range(1, 9):
        states, outs = stretch.States(), []
        for tokens in itertools.starmap(slice, itertools.pairwise([0, cut, cut + 1, 10])):
            out, states = stretch.run_stretch(stages, u[:, tokens], marks.at(tokens), states)
            outs.append(out)
        weights = (
            layer.conv1d.weight,
            layer.conv1d.bias,
            layer.x_proj.weight,
            layer.dt_proj.weight,
            layer.out_proj.weight,
        )
        expected = mamba1_mixer(
            *map(exact, (layer.in_proj(u).mT, *weights, None, -layer.A_log.exp())),
            D=exact(layer.D),
            delta_bias=exact(layer.dt_proj.bias),
            seq_idx=seq_idx,
        )
        assert_same_gradients(torch.cat(outs, dim=1), expected, [u, *layer.parameters()])
