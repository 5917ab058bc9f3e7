"""Tiny models of transformers' nine Mamba families, which reach this tree's kernels on the CPU as on a GPU.

The interpreter is slow, so there the longer tests run only with MAMBA_TEST_THOROUGHLY=1.
"""

import os
import sys
from importlib.metadata import version

import pytest
import torch
from helpers import INTERPRET
from packaging.version import Version

import mamba_ssm  # noqa: F401 (some releases of transformers import it only where they see a GPU)

os.environ["HF_HUB_OFFLINE"] = "1"
if Version(version("transformers")) < Version("5.15"):  # With that package, they take only the Hub's kernels.
    sys.modules.setdefault("kernels", None)
transformers = pytest.importorskip("transformers")
transformers.logging.set_verbosity_error()
hub_kernels = pytest.importorskip("transformers.integrations.hub_kernels")
if INTERPRET:
    getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()

COMMON = {"vocab_size": 32, "hidden_size": 16, "pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.3}
ATTENTION = {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 16}
HYBRID = {**ATTENTION, "num_hidden_layers": 2, "mamba_d_state": 16}
HEADS = {**HYBRID, "mamba_n_heads": 2, "mamba_d_head": 16, "mamba_chunk_size": 16}
MAMBA_1 = {"num_hidden_layers": 1, "state_size": 4}
FAMILIES = {
    "Mamba": MAMBA_1,
    "FalconMamba": MAMBA_1,
    "Jamba": {**HYBRID, "attn_layer_offset": 1, "attn_layer_period": 2, "num_experts": 1, "num_experts_per_tok": 1},
    "Mamba2": {
        "num_hidden_layers": 1,
        "num_heads": 2,
        "head_dim": 16,
        "n_groups": 1,
        "state_size": 16,
        "chunk_size": 16,
    },
    "Bamba": {**HEADS, "attn_layer_indices": [1]},
    "FalconH1": {**HEADS, "num_hidden_layers": 1, "mamba_d_ssm": 32, "ssm_in_multiplier": 0.7},
    "GraniteMoeHybrid": {
        **HEADS,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 16,
    },
    "NemotronH": {
        **ATTENTION,
        "layers_block_type": ["mamba", "attention"],
        "head_dim": 16,
        "mamba_num_heads": 2,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
    "Zamba2": {
        **HYBRID,
        "num_hidden_layers": 1,
        "layers_block_type": ["hybrid"],
        "n_mamba_heads": 2,
        "use_mem_rope": True,
        "chunk_size": 16,
    },
}
THOROUGH = not INTERPRET or os.environ.get("MAMBA_TEST_THOROUGHLY") == "1"
long_test = pytest.mark.skipif(not THOROUGH, reason="needs a GPU or MAMBA_TEST_THOROUGHLY=1")


def families(*always):
    """Parametrises a test over all nine. For those not named, it is a long test."""
    cases = [pytest.param(family, marks=() if family in always else long_test) for family in FAMILIES]
    return pytest.mark.parametrize("family", cases)


def tiny_model(family, device, **options):
    if not hasattr(transformers, family + "Config"):
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    options = {**COMMON, **FAMILIES[family], **options}
    if family == "Jamba" and device == "cpu" and not hasattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES"):
        options["use_mamba_kernels"] = False  # Older releases refuse a CPU otherwise.
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, family + "Config")(**options))
    for name, weight in model.named_parameters():
        if name.endswith(("conv1d.bias", "in_proj.bias", "dt_bias", "dt_proj.bias")):
            torch.nn.init.normal_(weight)  # As they begin, they would hide what padding and earlier documents leave.
    return model.to(device).train()


def enable_checkpoints(model, **options):
    if not model.supports_gradient_checkpointing:
        pytest.skip(f"transformers {transformers.__version__} cannot checkpoint {type(model).__name__}")
    model.gradient_checkpointing_enable(options or None)


def mixer_of(model):
    return next(module for module in model.modules() if hasattr(module, "A_log"))


def logits(model, tokens, **arguments):
    return model(input_ids=tokens, **{"use_cache": False, **arguments}).logits


def assert_same_training(model, got, expected):
    """Two results of one model must agree, and so must the gradients of all its trainable weights."""
    direction, gradients = torch.randn_like(got), []
    for result in (got, expected):
        model.zero_grad()
        result.backward(direction)
        gradients.append({name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None})
    assert_near(got, expected)
    assert gradients[0].keys() == gradients[1].keys()
    for name, gradient in gradients[0].items():
        assert_near(gradient, gradients[1][name], name)


def assert_near(got, expected, name="result"):
    """On a GPU, the kernels' float32 products have 10 bits."""
    assert got.shape == expected.shape
    assert (got - expected).abs().max() <= (2e-2 if got.is_cuda else 1e-3) * expected.abs().max() + 1e-5, name
