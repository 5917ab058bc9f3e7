"""What `patchstack audit --model` runs: one Mamba-2 layer of a config's widths, built from the tree under audit."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.language as tl

LONGEST = 4_194_304
MOST_TOKENS = 2**29  # In one batch. Past this the patched convolution refuses to run.

# What each family's Hugging Face config calls Mamba2's sizes. "a|b" is either spelling.
_BAMBA = {
    "nheads": "mamba_n_heads",
    "headdim": "mamba_d_head",
    "d_state": "mamba_d_state",
    "ngroups": "mamba_n_groups",
    "d_conv": "mamba_d_conv",
    "chunk_size": "mamba_chunk_size",
}
HUGGING_FACE = {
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
# mamba-ssm's own configs hold only what differs from these, which are the layer's.
UPSTREAM_SIZES = {"d_state": 128, "d_conv": 4, "expand": 2, "headdim": 64, "ngroups": 1, "chunk_size": 256}
UPSTREAM_SWITCHES = ("D_has_hdim", "rmsnorm", "norm_before_gate", "use_mem_eff_path")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass
class Model:
    arguments: dict[str, Any]  # Mamba2's, on one rank.
    dtype: torch.dtype
    fused_norm: bool  # Whether upstream's fused add and norm comes before the layer, as in its own models.
    packed: int = 1  # Sequences in each row.
    rank: str = ""

    def __post_init__(self) -> None:
        sizes = SimpleNamespace(**self.arguments)
        inner = int(sizes.expand * sizes.d_model)
        scanned = self.arguments.get("d_ssm", inner)
        self.heads, spare = divmod(scanned, sizes.headdim)
        if spare or self.heads % sizes.ngroups or scanned > inner:
            raise ValueError(
                f"{scanned} channels do not divide into {sizes.ngroups} groups of heads of {sizes.headdim}"
            )
        self.width = 2 * inner + 2 * sizes.ngroups * sizes.d_state + self.heads
        self.conv_channels, self.conv_width = scanned + 2 * sizes.ngroups * sizes.d_state, sizes.d_conv
        self.description = (
            f"Mamba-2, {self.heads} heads of {sizes.headdim}, {sizes.ngroups} group{'s' * (sizes.ngroups > 1)}, "
            f"state {sizes.d_state}, chunk {sizes.chunk_size}, projection {self.width:,} wide{self.rank}"
            + f", {self.packed:,} sequences packed in a row"
            * (self.packed > 1)
        )
        self.modes = {"inference": self.inference, "training": self.training}
        self.variants = [self.other_options]

    @property
    def uncovered(self) -> dict[str, str]:
        convolution = "its kernels are CUDA C++, so what was audited is a model of their addressing in Triton"
        if not _convolution_is_stock():
            convolution = "it is another package; run patchstack --stack causal-conv1d audit --model"
        return {
            "causal-conv1d": convolution,
            "attention, MLP and expert layers, and torch's own operators": "they are not upstream's Triton kernels",
        }

    def assumptions(self, batch: int, seqlen: int) -> dict[str, str]:
        """transformers hands a view of the projection straight to causal-conv1d, past any guard in mamba-ssm."""
        if _convolution_is_stock() or max(seqlen - 1, (batch - 1) * seqlen) * self.width < 2**32:
            return {}
        longest = (2**32 - 1) // (self.width * max(batch - 1, 1)) + (batch < 2)
        return {
            "causal-conv1d": "it is patched too, as `patchstack install` leaves it. transformers calls it directly for"
            f" a prompt, and at this batch the stock package is right only up to {longest:,} tokens"
        }

    def tokens_per_step(self, tensor: Any, batch: int, seqlen: int) -> dict[int, int]:
        """For the axes of a kernel's tensor that count batch rows, chunks or tokens: how many tokens one step is."""
        shape, chunk = tensor.shape, self.arguments["chunk_size"]
        if len(shape) <= 2 and shape[:1] == (batch * seqlen,):
            return {0: 1}
        steps = {0: seqlen} if shape[:1] == (batch,) else {}
        if len(shape) == 4 and shape[1:] == (self.heads, -(-seqlen // chunk), chunk):
            return steps | {2: chunk, 3: 1}
        for axis, size in list(enumerate(shape))[1:3]:
            if size in (seqlen, -(-seqlen // chunk)):
                return steps | {axis: 1 if size == seqlen else chunk}
        return steps

    def lengths(self, batch: int) -> tuple[int, int]:
        """Starts where the projection is a quarter of what 32 bits reach."""
        end = max(min(LONGEST, MOST_TOKENS // batch), 1)
        return min(max(2**29 // (batch * self.width), 1), end), end

    def inference(self, batch: int, seqlen: int) -> None:
        """A prompt, then one decoded token."""
        layer, packing = self.layer(), self.packing(batch, seqlen)
        cache = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
        sequences = batch
        if packing and batch == 1:  # The layer keeps a state for each packed sequence only then.
            sequences = min(self.packed, seqlen)
            starts = [number * seqlen // sequences for number in range(sequences + 1)]
            packing["cu_seqlens"] = torch.tensor(starts, dtype=torch.int32, device="meta")
        with torch.no_grad():
            layer(self.hidden(batch, seqlen), inference_params=cache, **packing)
            cache.seqlen_offset = seqlen
            layer(self.hidden(sequences, 1), inference_params=cache)

    def training(self, batch: int, seqlen: int) -> None:
        out = self.layer()(self.hidden(batch, seqlen), **self.packing(batch, seqlen))
        out.backward(torch.empty_like(out))

    def other_options(self, batch: int, seqlen: int) -> None:
        """The branches of the same kernels that other runs take, for a fix that is to hold for those too."""
        with patch.dict(os.environ, MAMBA_DETERMINISTIC="1"):
            replace(self, packed=1 if self.packed > 1 else 2).training(batch, seqlen)
        replace(self, packed=2).inference(1, seqlen)
        # A server decodes from slots of a shared cache.
        sizes = self.heads, self.arguments["headdim"], self.arguments["d_state"]
        state = torch.empty(batch, *sizes, device="meta")
        x, B, slots = state[..., 0], state[:, :, 0], torch.empty(batch, dtype=torch.int32, device="meta")
        update = import_module("mamba_ssm.ops.triton.selective_state_update").selective_state_update
        update(state, x, x, state[0], B, B, D=x[0], z=x, dt_bias=x[0], state_batch_indices=slots)

    def packing(self, batch: int, seqlen: int) -> dict[str, torch.Tensor]:
        return {"seq_idx": torch.empty(batch, seqlen, dtype=torch.int32, device="meta")} if self.packed > 1 else {}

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


def read(config: dict[str, Any], tp: int = 1, cp: int = 1, packed: int = 1) -> Model:
    dtype = DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")).lower(), torch.bfloat16)
    kind = str(config.get("model_type", "")).lower()
    if kind in HUGGING_FACE:
        whole = Model(_from_hugging_face(config, kind), dtype, fused_norm=False, packed=packed)
    elif "d_model" in config:
        whole = Model(_from_upstream(config), dtype, config.get("fused_add_norm", True), packed)
    else:
        found = f"its model_type is {kind!r}" if kind else "it has neither model_type nor d_model"
        raise ValueError(f"{found}; the audit reads {', '.join(HUGGING_FACE)} and mamba-ssm's own configs")
    return _one_rank(whole, tp, cp) if tp * cp > 1 else whole


def _from_hugging_face(config: dict[str, Any], kind: str) -> dict[str, Any]:
    spellings = {name: keys.split("|") for name, keys in {"d_model": "hidden_size", **HUGGING_FACE[kind]}.items()}
    keys = {name: next((key for key in options if key in config), options[-1]) for name, options in spellings.items()}
    if keys["headdim"] in ("mamba_d_head", "mamba_headdim") and config.get(keys["headdim"]) in (None, "auto"):
        del keys["headdim"]  # These families work it out from the layer's width.
        keys |= {"inner": "mamba_d_ssm"} if config.get("mamba_d_ssm") else {"expand": "mamba_expand"}
    if lacking := [key for key in keys.values() if key not in config]:
        raise ValueError(f"it lacks {', '.join(lacking)}, and the audit does not guess a size")
    sizes: dict[str, Any] = {name: _size(config, key) for name, key in keys.items()}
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


def _from_upstream(config: dict[str, Any]) -> dict[str, Any]:
    layer = config.get("ssm_cfg")
    if not isinstance(layer, dict) or str(layer.get("layer")).lower() != "mamba2":
        raise ValueError('its ssm_cfg does not say "layer": "Mamba2", and the audit has a driver for no other layer')
    arguments: dict[str, Any] = {key: _size(layer, key, default) for key, default in UPSTREAM_SIZES.items()}
    arguments |= {key: layer[key] for key in UPSTREAM_SWITCHES if key in layer}
    arguments |= {"d_ssm": _size(layer, "d_ssm")} if layer.get("d_ssm") else {}
    return arguments | {"d_model": _size(config, "d_model")}


def _one_rank(whole: Model, tp: int, cp: int) -> Model:
    """As in Megatron, both kinds divide the heads: context-parallel ranks trade tokens for heads before the scan, so
    that each scans the whole sequence. With fewer groups than ranks, each rank has a copy of one.
    """
    ranks, arguments = tp * cp, dict(whole.arguments)
    groups = arguments["ngroups"]
    if whole.heads % ranks or (groups % ranks and ranks % groups):
        raise ValueError(f"its {whole.heads} heads in {groups} groups do not divide among {ranks} ranks")
    arguments |= {"expand": Fraction(arguments["expand"], ranks), "ngroups": max(groups // ranks, 1)}
    arguments |= {"d_ssm": arguments["d_ssm"] // ranks} if "d_ssm" in arguments else {}
    return replace(whole, arguments=arguments, rank=f" on each of {tp} x {cp} tensor- and context-parallel ranks")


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
        "causal_conv1d": {"causal_conv1d_fn": _forward, "causal_conv1d_update": _update},
        "causal_conv1d.causal_conv1d_varlen": {"causal_conv1d_varlen_states": _varlen_states},
        "causal_conv1d.cpp_functions": {
            "causal_conv1d_fwd_function": _forward,
            "causal_conv1d_bwd_function": _backward,
            "causal_conv1d_update_function": _update,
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


# Stand-ins for causal-conv1d: its results as it lays them out, and on a stock tree a model of its addressing.


def _convolution_is_stock() -> bool:
    """It is taken to be patched where mamba-ssm is."""
    return "mamba_ssm.ops.conv1d_guard" not in sys.modules


@triton.jit
def causal_conv1d_addressing(x, seqlen, batch_stride, token_stride):  # type: ignore[no-untyped-def]
    """Its CUDA kernels hold strides as uint32_t. A block takes 64 tokens, in four loads of 16."""
    row = tl.program_id(0).to(tl.uint32)
    token = (tl.program_id(1) * 64 + tl.arange(0, 16)[None, :]).to(tl.uint32)
    step = (tl.arange(0, 4)[:, None] * 16).to(tl.uint32)
    x += row * tl.cast(batch_stride, tl.uint32)
    x += token * tl.cast(token_stride, tl.uint32)
    tl.load(x + step * tl.cast(token_stride, tl.uint32), mask=token + step < seqlen)


def _address(*tensors: torch.Tensor) -> None:
    for x in tensors if _convolution_is_stock() else ():
        batch, _, seqlen = x.shape
        causal_conv1d_addressing[batch, triton.cdiv(seqlen, 64)](x, seqlen, x.stride(0), x.stride(2))


def _forward(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    _address(x, out := x.clone())
    return out


def _update(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x.clone()


def _backward(x: torch.Tensor, weight: torch.Tensor, bias: Any, *rest: Any) -> tuple[Any, ...]:
    dx = torch.empty_like(x) if rest[4] is None else rest[4]
    _address(x, dx)
    return dx, torch.empty_like(weight), None if bias is None else torch.empty_like(bias), None


def _varlen_states(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    return x.new_empty(len(cu_seqlens) - 1, state_len, x.shape[1]).transpose(1, 2)
