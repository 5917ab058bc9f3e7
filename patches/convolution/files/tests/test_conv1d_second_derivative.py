"""The convolution's second derivatives, which its kernels do not have."""

import pytest
import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.layer_code import code_with
from helpers.reference_conv import convolution


@pytest.mark.filterwarnings("ignore:causal_conv1d cannot")
@pytest.mark.parametrize("package", [True, False])
def test_gradient_penalty(device, package):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 6, 8), (8, 4), (8,)]]
    x, weight, bias = leaves
    seq_idx = torch.tensor([[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, -1, -1]], dtype=torch.int32, device=device)

    def slopes(out):
        return torch.cat([t.flatten() for t in torch.autograd.grad(out.square().sum(), leaves, create_graph=True)])

    with code_with("missing" if not package else "installed" if device == "cuda" else "stand-in") as code:
        out = code.module("modules.mamba2").causal_conv1d_fn(x.mT, weight, bias, seq_idx, activation="silu").mT
        assert_same_gradients(slopes(out), slopes(convolution(*map(exact, leaves), seq_idx)), leaves)
