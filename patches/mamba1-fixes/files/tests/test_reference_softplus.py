"""mamba_inner_ref must honour delta_softplus, as the fused function does."""

import torch
from helpers.closeness import assert_close, exact
from helpers.reference_mamba1 import mamba1_mixer


def test_no_softplus(code, device):
    reference = code.mamba_inner_fn.__globals__["mamba_inner_ref"]
    inputs = [
        torch.rand(shape, device=device)
        for shape in [(1, 16, 3), (8, 1, 4), (8,), (10, 8), (8, 2), (3, 8), (3,), (8, 4)]
    ]
    inputs[0] *= 0.01
    inputs[4] *= 0.01
    inputs[-1] *= -1
    assert_close(reference(*inputs, delta_softplus=False), mamba1_mixer(*map(exact, inputs), delta_softplus=False))
