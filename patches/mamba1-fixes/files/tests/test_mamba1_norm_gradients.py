"""mamba_inner_fn with norms on B, C and dt."""

import pytest
import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_mamba1 import mamba1_mixer


def assert_gradients_are_right(code, device, options, **shapes):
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
    assert_same_gradients(code.mamba_inner_fn(**inputs, **options), expected, list(leaves.values()))


@pytest.mark.parametrize("level", [0, 1])
def test_norms(code, device, level):
    assert_gradients_are_right(
        code,
        device,
        {"checkpoint_lvl": level},
        b_rms_weight=(4,),
        c_rms_weight=(4,),
        dt_rms_weight=(8,),
        B_proj_bias=(4,),
    )
