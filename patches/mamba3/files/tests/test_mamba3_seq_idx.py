"""Documents that seq_idx marks stay apart."""

from functools import partial

import torch
from helpers.small_layers import in_pieces
from mamba3_testing import DEVICE, assert_close, assert_layer_right, by_each_document, exact, small_layer, tokens

pytest_plugins = ["mamba3_testing"]

SEQ_IDX = torch.tensor([[-1, 3, 3, 0, -1, 0, 3], [3, 3, 3, 3, 4, -1, 4]])


def test_training(mamba3_kernels):
    run, reference = lambda layer, u: layer(u, seq_idx=SEQ_IDX.to(DEVICE)), partial(by_each_document, seq_idx=SEQ_IDX)
    assert_layer_right(small_layer(expand=1), tokens(2, 7), run, reference)


@torch.no_grad()
def test_pieces(mamba3_kernels):
    layer, u = small_layer(expand=1), tokens(2, 7)
    assert_close(
        in_pieces(layer, u, [2, 2, 2, 1], seq_idx=SEQ_IDX.to(DEVICE)), by_each_document(exact(layer), exact(u), SEQ_IDX)
    )


def test_nothing_but_padding(mamba3_kernels):
    layer = small_layer(expand=1)
    out = layer(tokens(1, 3), seq_idx=torch.full((1, 3), -1, device=DEVICE))
    out.sum().backward()
    assert not out.any() and not layer.in_proj.weight.grad.any()
