"""Does a transformers model train right here? Tries adapters, padding and packing on a tiny model of each family."""

from __future__ import annotations

import copy
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

from doctor_checks.protocol import Answer, brief, cure, load_error, pip, present, unpatched

SWITCH = "MAMBA_TRANSFORMERS_HOOKS"
COMMON = {"vocab_size": 16, "hidden_size": 8, "pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.3}
ATTENTION = {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 8}
MAMBA_1 = {"num_hidden_layers": 1, "state_size": 4}
MAMBA_2 = {"n_groups": 1, "chunk_size": 16}
HYBRID = {**ATTENTION, "num_hidden_layers": 2, "mamba_d_state": 8}
MAMBA_2_HYBRID = {**HYBRID, "mamba_n_heads": 1, "mamba_d_head": 16, "mamba_chunk_size": 16}
FAMILIES: dict[str, dict[str, Any]] = {
    "Mamba": MAMBA_1,
    "FalconMamba": MAMBA_1,
    "Jamba": {**HYBRID, "attn_layer_offset": 1, "attn_layer_period": 2, "num_experts": 1, "num_experts_per_tok": 1},
    "Mamba2": {**MAMBA_2, "num_hidden_layers": 1, "num_heads": 1, "head_dim": 16, "state_size": 8},
    "Bamba": {**MAMBA_2_HYBRID, "attn_layer_indices": [1]},
    "FalconH1": {**MAMBA_2_HYBRID, "num_hidden_layers": 1, "mamba_d_ssm": 16},
    "GraniteMoeHybrid": {
        **MAMBA_2_HYBRID,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 8,
    },
    "NemotronH": {
        **ATTENTION,
        **MAMBA_2,
        "layers_block_type": ["mamba", "attention"],
        "head_dim": 8,
        "mamba_num_heads": 1,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
    },
    "Zamba2": {
        **HYBRID,
        "num_hidden_layers": 1,
        "layers_block_type": ["hybrid"],
        "n_mamba_heads": 1,
        "chunk_size": 16,
        "use_mem_rope": True,
    },
}
DOCUMENT = [3, 9, 4, 12]


def _tiny_model(family: str, device: str) -> Any:
    import torch
    import transformers

    options = {**COMMON, **FAMILIES[family], "use_mamba_kernels": device != "cpu", "mamba_rms_norm": True}
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**options))
    torch.nn.init.normal_(_mixer(model).conv1d.bias)  # It begins as zero, which hides what padding leaves behind.
    return model.to(device).requires_grad_(False).train()


def _mixer(model: Any) -> Any:
    return next(module for module in model.modules() if hasattr(module, "A_log"))


def _logits(model: Any, before: list[int] | None = None, **marks: list[int]) -> Any:
    """Those of DOCUMENT, which follows `before` in its row."""
    import torch

    rows = {"input_ids": [*(before or []), *DOCUMENT], **marks}
    inputs = {name: torch.tensor([row, row], device=model.device) for name, row in rows.items()}
    return model(**inputs, use_cache=False).logits[0, -len(DOCUMENT) :]


def _differ(got: Any, expected: Any) -> bool:
    tolerance = 2e-2 if got.is_cuda else 1e-3  # The kernels' float32 products have 10 bits.
    return not (got - expected).abs().max() <= tolerance * expected.abs().max()


def _documents_mix(model: Any) -> bool:
    return _differ(_logits(model, [7, 5, 6], position_ids=[0, 1, 2, 0, 1, 2, 3]), _logits(model))


def _adapters_are_skipped(model: Any) -> bool:
    """Doubling a submodule's result by a hook must equal doubling its weights."""
    hooked, merged = copy.deepcopy(model), copy.deepcopy(model)
    for name, child in _mixer(merged).named_children():
        if name.endswith("_proj"):
            getattr(_mixer(hooked), name).register_forward_hook(lambda module, inputs, output: 2 * output)
            for weight in child.parameters():
                weight *= 2
    return _differ(_logits(hooked), _logits(merged))


def _padding_counts(model: Any) -> bool:
    return _differ(_logits(model, [0, 0, 0], attention_mask=[0, 0, 0, 1, 1, 1, 1]), _logits(model))


def _modes_differ(model: Any) -> bool:
    return _differ(_logits(model), _logits(copy.deepcopy(model).eval()))


def _loading_asks_the_hub(model: Any) -> bool:
    """The model is loaded for the CPU, for which a stand-in offers the kernels."""
    if load_error("kernels"):
        return False
    hub = mock.Mock(spec=["load"], load=mock.Mock(side_effect=FileNotFoundError))
    offered = {name: {"cpu": hub} for name in ("causal_conv1d_fn", "mamba_chunk_scan_combined", "selective_scan_fn")}
    with tempfile.TemporaryDirectory() as folder, sys.modules["kernels"].use_kernel_mapping(offered):
        model.save_pretrained(folder)
        type(model).from_pretrained(folder).train()
    return bool(hub.load.called)


FAULTS: dict[str, Callable[[Any], bool]] = {
    "packed documents see each other": _documents_mix,
    "adapters are skipped": _adapters_are_skipped,
    "left padding changes a row": _padding_counts,
    "train() computes another function than eval()": _modes_differ,
    "from_pretrained() takes the Hub's unpatched kernels": _loading_asks_the_hub,
}


def _try_families(device: str) -> tuple[list[str], dict[str, list[str]], dict[str, str]]:
    """The families that were tried, those that show each fault, and why others could not run at all."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    tried, untried = [], {}
    faults: dict[str, list[str]] = {}
    for family in (name for name in FAMILIES if hasattr(transformers, f"{name}Config")):
        torch.manual_seed(0)
        try:
            _logits(model := _tiny_model(family, device))
        except Exception as error:
            untried[family] = brief(error)
            continue
        tried.append(family)
        for fault, shows in FAULTS.items():
            try:
                if shows(model):
                    faults.setdefault(fault, []).append(family)
            except Exception as error:
                faults.setdefault(f"training raises {brief(error)}", []).append(family)
    return tried, faults, untried


def _judge(device: str, right: str, wrong: str, unknown: str) -> Answer:
    os.environ["HF_HUB_OFFLINE"] = "1"
    if error := load_error("mamba_ssm", "transformers.modeling_utils"):
        return unknown, f"not tried: {error}", ""
    tried, faults, untried = _try_families(device)
    if faults:
        detail = "; ".join(f"{fault} in {', '.join(families)}" for fault, families in faults.items())
        if unpatched(["mamba_ssm"]):
            return wrong, detail, cure("mamba_ssm")
        if os.environ.get(SWITCH, "").strip() == "0":
            return wrong, f"{detail}. {SWITCH} is 0", f"unset {SWITCH}"
        return (
            wrong,
            detail,
            pip("install", "transformers==5.27.1") + "  # a release that these patches were tested with",
        )
    if untried:
        return unknown, f"{', '.join(untried)} could not be tried: {next(iter(untried.values()))}", ""
    return right, f"adapters, padding and packing are right in {len(tried)} families of transformers", ""


def check_fine_tuning() -> Answer:
    """On the CPU, which shows whether documents and adapters reach the layers. No kernel runs there."""
    if not present("transformers"):
        return "ok", "transformers is not installed", ""
    os.environ.pop("TRITON_INTERPRET", None)
    return _judge("cpu", "ok", "fail", "warn")


def probe_fine_tuning() -> Answer:
    """The same through the kernels."""
    if error := load_error("torch", "mamba_ssm"):
        return "skipped", error, ""
    import torch

    from doctor_checks.probes import skip_autotuning

    if not torch.cuda.is_available():
        return "skipped", "no GPU", ""
    skip_autotuning()
    return _judge("cuda", "right", "wrong", "skipped")
