"""What `patchstack audit --model` runs: one Mamba-2 layer of a config's widths, built from the tree under audit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

LONGEST = 4_194_304
MOST_TOKENS = 2**29  # In one batch. Past this the patched convolution refuses to run.

# Mamba2's argument, then each spelling of it in a Hugging Face config, then that config's default.
HUGGING_FACE = {
    "mamba2": {
        "d_model": (["hidden_size"], 4096),
        "nheads": (["num_heads"], 128),
        "headdim": (["head_dim"], 64),
        "d_state": (["state_size"], 128),
        "ngroups": (["n_groups"], 8),
        "d_conv": (["conv_kernel"], 4),
        "chunk_size": (["chunk_size"], 256),
    },
    "nemotron_h": {
        "d_model": (["hidden_size"], 4096),
        "nheads": (["mamba_num_heads"], 128),
        "headdim": (["mamba_head_dim"], 64),
        "d_state": (["ssm_state_size"], 128),
        "ngroups": (["mamba_n_groups", "n_groups"], 8),
        "d_conv": (["mamba_d_conv", "conv_kernel"], 4),
        "chunk_size": (["mamba_chunk_size", "chunk_size"], 128),
    },
}
UPSTREAM_SIZES = {"d_state": 128, "d_conv": 4, "expand": 2, "headdim": 64, "ngroups": 1, "chunk_size": 256}
UPSTREAM_SWITCHES = ("D_has_hdim", "rmsnorm", "norm_before_gate", "use_mem_eff_path")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass
class Model:
    arguments: dict[str, Any]  # Mamba2's.
    dtype: torch.dtype
    fused_norm: bool  # Whether upstream's fused add and norm comes before the layer, as in its own models.

    def __post_init__(self) -> None:
        sizes = SimpleNamespace(**self.arguments)
        inner = int(sizes.expand * sizes.d_model)
        scanned = self.arguments.get("d_ssm", inner)
        heads, spare = divmod(scanned, sizes.headdim)
        if spare or heads % sizes.ngroups or scanned > inner:
            raise ValueError(
                f"{scanned} channels do not divide into {sizes.ngroups} groups of heads of {sizes.headdim}"
            )
        self.width = 2 * inner + 2 * sizes.ngroups * sizes.d_state + heads
        self.description = (
            f"Mamba-2, {heads} heads of {sizes.headdim}, {sizes.ngroups} group{'s' * (sizes.ngroups > 1)}, "
            f"state {sizes.d_state}, chunk {sizes.chunk_size}, projection {self.width:,} wide"
        )
        self.modes = {"inference": self.inference, "training": self.training}
        self.uncovered = {
            "causal-conv1d": "its kernels are CUDA C++; only the layout of their results is followed",
            "attention, MLP and expert layers, and torch's own operators": "they are not upstream's Triton kernels",
        }

    def lengths(self, batch: int) -> tuple[int, int]:
        """Starts where the projection is a quarter of what 32 bits reach."""
        end = max(min(LONGEST, MOST_TOKENS // batch), 1)
        return min(max(2**29 // (batch * self.width), 1), end), end

    def inference(self, batch: int, seqlen: int) -> None:
        """A prompt, then one decoded token."""
        layer = self.layer()
        cache = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
        with torch.no_grad():
            layer(self.hidden(batch, seqlen), inference_params=cache)
            cache.seqlen_offset = seqlen
            layer(self.hidden(batch, 1), inference_params=cache)

    def training(self, batch: int, seqlen: int) -> None:
        out = self.layer()(self.hidden(batch, seqlen))
        out.backward(torch.empty_like(out))

    def layer(self) -> Any:
        mamba2 = import_module("mamba_ssm.modules.mamba2")
        if guard := sys.modules.get("mamba_ssm.ops.conv1d_guard"):
            vars(guard)["PIECE_NUMEL"] = 2**62  # It would make thousands of calls to the stand-in, to the same effect.
        return mamba2.Mamba2(**self.arguments, layer_idx=0, device="meta", dtype=self.dtype)

    def hidden(self, batch: int, seqlen: int) -> Any:
        x = torch.empty(batch, seqlen, self.arguments["d_model"], device="meta", dtype=self.dtype, requires_grad=True)
        if not self.fused_norm:
            return x
        norm = import_module("mamba_ssm.ops.triton.layer_norm").rms_norm_fn
        return norm(x, x.new_empty(x.shape[-1]), None, residual=x.float(), prenorm=True, residual_in_fp32=True)[0]


def read(config: dict[str, Any]) -> Model:
    dtype = DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")).lower(), torch.bfloat16)
    kind = str(config.get("model_type", "")).lower()
    if kind in HUGGING_FACE:
        sizes = {
            argument: _size(config, next((key for key in keys if key in config), keys[-1]), default)
            for argument, (keys, default) in HUGGING_FACE[kind].items()
        }
        expand = Fraction(sizes.pop("nheads") * sizes["headdim"], sizes["d_model"])
        return Model(sizes | {"expand": expand}, dtype, fused_norm=False)
    if "d_model" not in config:
        found = f"its model_type is {kind!r}" if kind else "it has neither model_type nor d_model"
        raise ValueError(f"{found}; the audit reads mamba2, nemotron_h and mamba-ssm's own configs")
    layer = config.get("ssm_cfg")
    if not isinstance(layer, dict) or str(layer.get("layer")).lower() != "mamba2":
        raise ValueError('its ssm_cfg does not say "layer": "Mamba2", and the audit has a driver for no other layer')
    arguments: dict[str, Any] = {key: _size(layer, key, default) for key, default in UPSTREAM_SIZES.items()}
    arguments |= {key: layer[key] for key in UPSTREAM_SWITCHES if key in layer}
    arguments |= {"d_ssm": _size(layer, "d_ssm")} if layer.get("d_ssm") else {}
    return Model(arguments | {"d_model": _size(config, "d_model")}, dtype, config.get("fused_add_norm", True))


def _size(config: dict[str, Any], key: str, default: int = 0) -> int:
    value = config.get(key, default)
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} is {value!r}, not a positive integer")
    return value


@contextmanager
def using(tree: Path) -> Iterator[None]:
    """Import mamba_ssm from `tree`, without its __init__ (which needs compiled extensions) or what it lacks here."""
    stand_ins: dict[str, dict[str, Any]] = {
        "mamba_ssm": {"__path__": [str(tree / "mamba_ssm")]},
        "huggingface_hub": {"PyTorchModelHubMixin": type("PyTorchModelHubMixin", (), {})},
        "causal_conv1d": {"causal_conv1d_fn": _forward, "causal_conv1d_update": _forward},
        "causal_conv1d.causal_conv1d_varlen": {"causal_conv1d_varlen_states": _varlen_states},
        "causal_conv1d.cpp_functions": {
            "causal_conv1d_fwd_function": _forward,
            "causal_conv1d_bwd_function": _backward,
            "causal_conv1d_update_function": _forward,
        },
        "causal_conv1d_cuda": {"causal_conv1d_fwd": _forward, "causal_conv1d_bwd": _backward},
    }

    def take_out() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name in stand_ins or name.startswith("mamba_ssm.")]
        return {name: sys.modules.pop(name) for name in names}

    before, wrote_bytecode = take_out(), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # The tree may be the user's checkout.
    for name, attributes in stand_ins.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes)
    try:
        yield
    finally:
        take_out()
        sys.modules.update(before)
        sys.dont_write_bytecode = wrote_bytecode


# causal-conv1d's results, as it lays them out.


def _forward(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x.clone()


def _backward(x: torch.Tensor, weight: torch.Tensor, bias: Any, *rest: Any) -> tuple[Any, ...]:
    dx = torch.empty_like(x) if rest[4] is None else rest[4]
    return dx, torch.empty_like(weight), None if bias is None else torch.empty_like(bias), None


def _varlen_states(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    return x.new_empty(len(cu_seqlens) - 1, state_len, x.shape[1]).transpose(1, 2)
