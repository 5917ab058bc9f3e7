"""The stages of a layer compute what the layer does, also when the row is cut in two."""

import pytest
import torch
from helpers.closeness import assert_close
from helpers.importing import load

pytestmark = pytest.mark.usefixtures("smallest_config")
stages_of = load("modules.stages").stages_of
HEADS = {"d_state": 4, "headdim": 16, "chunk_size": 16}
LAYERS = {
    "Mamba": ("mamba_simple", "Mamba", {"d_state": 4, "bias": True}),
    "Mamba2": ("mamba2", "Mamba2", {**HEADS, "ngroups": 2, "norm_before_gate": True, "dt_limit": (0.0, 0.05)}),
    "Mamba2-with-an-MLP": ("mamba2", "Mamba2", {**HEADS, "d_ssm": 16, "D_has_hdim": True, "rmsnorm": False}),
    "Mamba2Simple": ("mamba2_simple", "Mamba2Simple", HEADS),
}


def build(name, device):
    module, kind, options = LAYERS[name]
    layer = getattr(load("modules." + module), kind)(16, device=device, **options)
    torch.nn.init.normal_(layer.D)
    return layer, stages_of(layer)


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_with_documents_fused_or_not(device, name):
    (layer, stages), u = build(name, device), torch.randn(1, 6, 16, device=device)
    seq_idx = torch.tensor([[0, 0, 0, 0, 1, 1]], dtype=torch.int32, device=device)
    expected = layer(u, seq_idx=seq_idx)
    assert_close(stages.forward(u, None, seq_idx), expected)
    assert stages.can_fuse()
    assert_close(stages.fused_forward(u, seq_idx), expected)


@pytest.mark.parametrize("name, use_kernels", [("Mamba", True), ("Mamba2", True), ("Mamba2-with-an-MLP", False)])
@torch.no_grad()
def test_the_scan_continues_from_its_state(device, name, use_kernels):
    (layer, stages), u = build(name, device), torch.randn(2, 6, 16, device=device)
    stages.use_kernels = use_kernels
    gate, x, dt = stages.project(u, None)
    x, state = stages.convolve(x, None, None), None
    for part in slice(0, 4), slice(4, 6):
        inputs = stages.scan_inputs(gate[:, part], x[:, part], None if dt is None else dt[:, part])
        y, state = stages.scan(inputs, None, state)
    assert_close(stages.finish(y, gate[:, 4:]), layer(u)[:, 4:])


def test_other_modules_have_none():
    assert stages_of(torch.nn.Linear(2, 2)) is None
