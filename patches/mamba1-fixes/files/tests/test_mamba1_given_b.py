"""mamba_inner_fn's gradients with a B that does not depend on the input."""

import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_mamba1 import mamba1_mixer


def assert_gradients_are_right(code, device, **shapes):
    shapes = {
        "xz": (2, 16, 5),
        "conv1d_weight": (8, 1, 4),
        "conv1d_bias": (8,),
        "x_proj_weight": (10, 8),
        "delta_proj_weight": (8, 2),
        "out_proj_weight": (3, 8),
    } | shapes
    leaves = {name: (0.5 * torch.randn(shape, device=device)).requires_grad_() for name, shape in shapes.items()}
    inputs = {"out_proj_bias": None, "A": -torch.rand(8, 4, device=device)} | leaves
    expected = mamba1_mixer(**{name: exact(t) for name, t in inputs.items()})
    assert_same_gradients(code.mamba_inner_fn(**inputs), expected, list(leaves.values()))


def test_given_B(code, device):
    assert_gradients_are_right(code, device, B=(8, 4))
