"""The output at padding is 0, so padding passes on no gradient, with the extension too."""

from unittest import mock

import pytest
import torch
from reference import check_training_step, needs_gpu, needs_interpreter, packed, randn

import causal_conv1d
from causal_conv1d import cpp_functions

ROWS = [[-2, 5, -1, 2, -2], [9, -3]]


@needs_interpreter
@pytest.mark.parametrize("channel_last", [False, True])
def test_the_extension_gets_no_gradient_at_padding(channel_last):
    x, dout, seq_idx = randn(2, 8, 12), randn(2, 8, 12, channel_last), packed(ROWS, "cpu")
    before = dout.clone()
    with mock.patch.object(cpp_functions, "causal_conv1d_cuda") as extension:
        cpp_functions.causal_conv1d_bwd_function(
            x, torch.ones(8, 4), None, dout, seq_idx, None, None, None, False, True
        )
    given = extension.causal_conv1d_bwd.call_args.args[3]
    assert torch.equal(given, before * (seq_idx >= 0)[:, None]) and given.mT.is_contiguous()
    assert torch.equal(dout, before)


@needs_gpu
@pytest.mark.skipif(cpp_functions.causal_conv1d_cuda is None, reason="needs causal_conv1d_cuda")
@pytest.mark.parametrize("rows", [ROWS, [[1], [-1]]])
def test_gpu_gradients_with_padding(rows):
    seq_idx = packed(rows, "cuda")
    check_training_step(causal_conv1d, randn(2, 16, seq_idx.shape[1], device="cuda"), seq_idx=seq_idx)
