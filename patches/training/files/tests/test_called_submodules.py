"""A submodule that is hooked, wrapped, parametrised or quantised gets called, and not bypassed for its weight."""

import copy

import pytest
import torch
from helpers.closeness import assert_close
from helpers.importing import load
from helpers.small_layers import in_pieces
from torch import nn

pytestmark = pytest.mark.usefixtures("smallest_config")
HEADS = {"d_state": 4, "headdim": 16, "chunk_size": 16}
LAYERS = {
    "Mamba": ({"d_state": 4}, ["in_proj", "conv1d", "x_proj", "dt_proj", "out_proj"]),
    "Mamba2": (HEADS, ["conv1d", "norm", "out_proj"]),
    "Mamba2Simple": (HEADS, ["conv1d", "norm", "out_proj"]),
    "MHA": ({"num_heads": 1, "d_conv": 4, "causal": True}, ["conv1d"]),
}


def build(code, kind, device):
    return getattr(code, kind)(8, layer_idx=0, device=device, **LAYERS[kind][0])


def with_doubled_weights(model, name):
    model = copy.deepcopy(model)
    for weight in model.get_submodule(name).parameters():
        weight.data *= 2
    return model


def double_by_hook(model, name):
    model.get_submodule(name).register_forward_hook(lambda module, inputs, output: 2 * output)


@pytest.mark.parametrize("kind, name", [(kind, name) for kind, (_, names) in LAYERS.items() for name in names])
@torch.no_grad()
def test_a_hook_counts_in_a_whole_pass_and_in_decoding(code, device, kind, name):
    layer, u = build(code, kind, device), torch.randn(1, 5, 8, device=device)
    expected = with_doubled_weights(layer, name)(u)
    double_by_hook(layer, name)
    assert_close(layer(u), expected)
    if kind != "Mamba2Simple":  # It has no cache.
        assert_close(in_pieces(layer, u, [2, 2, 1]), expected)


@torch.no_grad()
def test_a_hooked_convolution_keeps_documents_apart(code, device):
    layer, u = build(code, "Mamba2", device), torch.randn(2, 6, 8, device=device)
    seq_idx = torch.tensor([[0, 0, 1, 2, 2, 2], [-1, 0, 0, 0, 1, 1]], dtype=torch.int32, device=device)
    expected = with_doubled_weights(layer, "conv1d")(u, seq_idx=seq_idx)
    double_by_hook(layer, "conv1d")
    assert_close(layer(u, seq_idx=seq_idx), expected)


class Int8Linear(nn.Linear):
    """Holds its weight as integers, as bitsandbytes does."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.weight = nn.Parameter((linear.weight * 100).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.T.to(x.dtype) / 100


@pytest.mark.parametrize("kind", ["Mamba", "Mamba2"])
@torch.no_grad()
def test_quantised_projections_do_not_set_the_caches_type(code, device, kind):
    layer, u = build(code, kind, device), torch.randn(1, 4, 8, device=device)
    quantised = copy.deepcopy(layer)
    for name in ("in_proj", "out_proj"):
        setattr(quantised, name, Int8Linear(getattr(layer, name)))
        getattr(layer, name).weight.copy_(getattr(quantised, name).weight / 100)
    assert_close(quantised(u), layer(u))
    assert_close(in_pieces(quantised, u, [3, 1]), layer(u))
    assert [state.dtype for state in quantised.allocate_inference_cache(1, 4)] == [torch.float32] * 2


@pytest.mark.parametrize("kind", ["Mamba", "Mamba2"])
def test_lora_gets_the_gradient_of_the_merged_weight(code, device, kind):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    layer, u = build(code, kind, device), torch.randn(1, 5, 8, device=device)
    names = [name for name, child in layer.named_children() if isinstance(child, nn.Linear)]
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=names, init_lora_weights=False)
    adapted = peft.get_peft_model(nn.Sequential(layer), config)
    merged = copy.deepcopy(adapted).merge_and_unload().requires_grad_()[0]
    for model in (adapted, merged):
        model(u).square().sum().backward()
    for name in names:
        down, up = getattr(layer, name).lora_A.default.weight, getattr(layer, name).lora_B.default.weight
        assert up.grad is not None, name
        assert_close(up.grad, getattr(merged, name).weight.grad @ down.T)


@pytest.mark.parametrize("name", ["layers.0.norm", "layers.0.norm2", "norm_f"])
@torch.no_grad()
def test_norms_that_are_fused_with_the_residual(code, device, name):
    options = {"attn_layer_idx": [0], "attn_cfg": {"num_heads": 1}, "rms_norm": True, "fused_add_norm": True}
    model = code.module("models.mixer_seq_simple").MixerModel(8, 1, 8, 16, device=device, **options)
    tokens = torch.tensor([[1, 2, 3]], device=device)
    expected = with_doubled_weights(model, name)(tokens)
    double_by_hook(model, name)
    assert_close(model(tokens), expected)


def test_what_counts_as_plain():
    is_plain, linear = load("utils.submodules").is_plain, nn.Linear(2, 2)
    hooks = linear.register_forward_pre_hook, linear.register_full_backward_hook
    for register in (*hooks, nn.modules.module.register_module_forward_hook):
        with register(lambda *_: None):
            assert not is_plain(linear, nn.Linear)
        assert is_plain(linear, nn.Linear)
    assert not is_plain(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.Linear)
    linear.forward = torch.relu
    assert not is_plain(linear, nn.Linear)


@pytest.mark.parametrize("offload", [False, True])
def test_a_device_map_keeps_the_fused_path_unless_it_offloads(offload):
    hooks, linear = pytest.importorskip("accelerate.hooks", exc_type=ImportError), nn.Linear(2, 2)
    hooks.add_hook_to_module(linear, hooks.AlignDevicesHook("cpu", offload=offload))
    assert load("utils.submodules").is_plain(linear, nn.Linear) != offload
