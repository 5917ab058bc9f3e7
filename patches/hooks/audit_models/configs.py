"""Reads a layer's sizes from a Hugging Face config, or from one of mamba-ssm's own."""

from fractions import Fraction
from typing import Any

import torch

from audit_models.layers import Layer, Mamba1, Mamba2, Mamba3

# What each family's Hugging Face config calls Mamba2's sizes. "a|b" is either spelling.
_BAMBA = {
    "nheads": "mamba_n_heads",
    "headdim": "mamba_d_head",
    "d_state": "mamba_d_state",
    "ngroups": "mamba_n_groups",
    "d_conv": "mamba_d_conv",
    "chunk_size": "mamba_chunk_size",
}
MAMBA2_FAMILIES = {
    "mamba2": {
        "nheads": "num_heads",
        "headdim": "head_dim",
        "d_state": "state_size",
        "ngroups": "n_groups",
        "d_conv": "conv_kernel",
        "chunk_size": "chunk_size",
    },
    "nemotron_h": {
        "nheads": "mamba_num_heads",
        "headdim": "mamba_head_dim",
        "d_state": "ssm_state_size",
        "ngroups": "mamba_n_groups|n_groups",
        "d_conv": "mamba_d_conv|conv_kernel",
        "chunk_size": "mamba_chunk_size|chunk_size",
    },
    "bamba": _BAMBA,
    "falcon_h1": _BAMBA,
    "granitemoehybrid": _BAMBA,
    "zamba2": _BAMBA
    | {"nheads": "n_mamba_heads", "headdim": "mamba_headdim", "ngroups": "mamba_ngroups", "chunk_size": "chunk_size"},
}
_MAMBA = {"d_state": "state_size", "d_conv": "conv_kernel", "inner": "intermediate_size|expand"}
MAMBA1_FAMILIES = {
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA,
    "jamba": {"d_state": "mamba_d_state", "d_conv": "mamba_d_conv", "inner": "mamba_expand"},
}
# mamba-ssm's own configs hold only what differs from these, which are the layers' defaults.
_HEADS = {"d_state": 128, "expand": 2, "headdim": 64, "ngroups": 1}
UPSTREAM: dict[str, tuple[type[Layer], dict[str, Any]]] = {
    "mamba1": (Mamba1, {"d_state": 16, "d_conv": 4, "expand": 2, "use_fast_path": True}),
    "mamba2": (
        Mamba2,
        _HEADS
        | {"d_conv": 4, "chunk_size": 256}
        | {"D_has_hdim": False, "rmsnorm": True, "norm_before_gate": False, "use_mem_eff_path": True},
    ),
    "mamba3": (
        Mamba3,
        _HEADS | {"chunk_size": 64, "mimo_rank": 4, "rope_fraction": 0.5, "is_mimo": False, "is_outproj_norm": False},
    ),
}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def layer_of(config: dict[str, Any], packed: int) -> Layer:
    dtype = DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")).lower(), torch.bfloat16)
    kind = str(config.get("model_type", "")).lower()
    if kind in MAMBA1_FAMILIES:
        return Mamba1(_mamba1_sizes(config, kind), dtype, fused_norm=False, packed=packed)
    if kind in MAMBA2_FAMILIES:
        return Mamba2(_mamba2_sizes(config, kind), dtype, fused_norm=False, packed=packed)
    if "d_model" in config:
        layer, arguments = _from_upstream(config)
        return layer(arguments, dtype, config.get("fused_add_norm", True), packed)
    found = f"its model_type is {kind!r}" if kind else "it has neither model_type nor d_model"
    families = ", ".join([*MAMBA1_FAMILIES, *MAMBA2_FAMILIES])
    raise ValueError(f"{found}; the audit reads {families} and mamba-ssm's own configs")


def _keys(config: dict[str, Any], family: dict[str, str]) -> dict[str, str]:
    spellings = {name: keys.split("|") for name, keys in {"d_model": "hidden_size", **family}.items()}
    return {name: next((key for key in options if key in config), options[-1]) for name, options in spellings.items()}


def _sizes(config: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    if lacking := [key for key in keys.values() if key not in config]:
        raise ValueError(f"it lacks {', '.join(lacking)}, and the audit does not guess a size")
    return {name: _size(config, key) for name, key in keys.items()}


def _mamba1_sizes(config: dict[str, Any], kind: str) -> dict[str, Any]:
    sizes = _sizes(config, keys := _keys(config, MAMBA1_FAMILIES[kind]))
    inner = sizes.pop("inner")
    return sizes | {"expand": inner if keys["inner"].endswith("expand") else Fraction(inner, sizes["d_model"])}


def _mamba2_sizes(config: dict[str, Any], kind: str) -> dict[str, Any]:
    keys = _keys(config, MAMBA2_FAMILIES[kind])
    if keys["headdim"] in ("mamba_d_head", "mamba_headdim") and config.get(keys["headdim"]) in (None, "auto"):
        del keys["headdim"]  # These families work it out from the layer's width.
        keys |= {"inner": "mamba_d_ssm"} if config.get("mamba_d_ssm") else {"expand": "mamba_expand"}
    sizes = _sizes(config, keys)
    heads = sizes.pop("nheads")
    if "headdim" not in sizes:
        inner = sizes.pop("inner", None) or sizes["expand"] * sizes["d_model"]
        sizes["headdim"], spare = divmod(inner, heads)
        if spare:
            raise ValueError(f"{inner} channels do not divide into {heads} heads")
    if kind == "falcon_h1":
        sizes["rmsnorm"] = bool(config.get("mamba_rms_norm"))
        sizes["norm_before_gate"] = bool(config.get("mamba_norm_before_gate", True))
    return sizes | {"expand": Fraction(heads * sizes["headdim"], sizes["d_model"])}


def _from_upstream(config: dict[str, Any]) -> tuple[type[Layer], dict[str, Any]]:
    given = config.get("ssm_cfg") or {}
    name = str(given.get("layer", "Mamba1")) if isinstance(given, dict) else repr(given)
    if name.lower() not in UPSTREAM:
        raise ValueError(f"its ssm_cfg names the layer {name}, and the audit knows Mamba1, Mamba2 and Mamba3")
    layer, defaults = UPSTREAM[name.lower()]
    arguments = {
        key: _size(given, key, default) if type(default) is int else given.get(key, default)
        for key, default in defaults.items()
    }
    if arguments.get("rope_fraction", 1) not in (0.5, 1):
        raise ValueError(f"rope_fraction is {arguments['rope_fraction']!r}, not 0.5 or 1.0")
    arguments |= {"d_ssm": _size(given, "d_ssm")} if layer is Mamba2 and given.get("d_ssm") else {}
    return layer, arguments | {"d_model": _size(config, "d_model")}


def _size(config: dict[str, Any], key: str, default: int = 0) -> int:
    value = config.get(key, default)
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} is {value!r}, not a positive integer")
    return value
