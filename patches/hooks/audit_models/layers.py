"""One Mamba layer of a model's widths, run on `meta` tensors for inference and for training."""

import os
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import patch

import torch

from audit_models import stand_ins
from audit_models.stand_ins import convolution_is_stock
from patchstack.errors import PatchstackError

LONGEST = 4_194_304
MOST_TOKENS = 2**29  # In one batch.


@dataclass
class Layer:
    """What the three generations share."""

    arguments: dict[str, Any]  # The module's, on one rank.
    dtype: torch.dtype
    fused_norm: bool  # Whether upstream's fused add and norm comes before the layer, as in its own models.
    packed: int = 1  # Sequences in each row.
    rank: str = ""

    MODULE: ClassVar[tuple[str, str]]

    def __post_init__(self) -> None:
        self.width = self.heads = self.conv_channels = self.conv_width = 0
        sizes = self.measure(SimpleNamespace(**self.arguments, inner=int(self.arguments["expand"] * self.d_model)))
        packing = f", {self.packed:,} sequences packed in a row" * (self.packed > 1)
        self.description = f"{sizes}, projection {self.width:,} wide{self.rank}{packing}"
        self.modes = {"inference": self.inference, "training": self.training}

    def measure(self, sizes: Any) -> str:
        """Sets the widths above, and describes the layer. Raises ValueError if the sizes do not fit together."""
        raise NotImplementedError

    @property
    def d_model(self) -> int:
        return int(self.arguments["d_model"])

    def one_rank(self, tp: int, cp: int) -> "Layer":
        """As in Megatron, both kinds divide the heads: context-parallel ranks trade tokens for heads before the scan,
        so that each scans the whole sequence. With fewer groups than ranks, each rank has a copy of one.
        """
        ranks, arguments = tp * cp, dict(self.arguments)
        groups = arguments.get("ngroups", 1)
        if self.heads % ranks or (groups % ranks and ranks % groups):
            parts = f"heads in {groups} groups" if "ngroups" in arguments else "channels"
            raise ValueError(f"its {self.heads} {parts} do not divide among {ranks} ranks")
        arguments["expand"] = Fraction(arguments["expand"], ranks)
        arguments |= {key: max(arguments[key] // ranks, 1) for key in ("ngroups", "d_ssm") if key in arguments}
        return replace(self, arguments=arguments, rank=f" on each of {tp} x {cp} tensor- and context-parallel ranks")

    @property
    def uncovered(self) -> dict[str, str]:
        convolution = "its kernels are CUDA C++, so what was audited is a model of their addressing in Triton"
        if not convolution_is_stock():
            convolution = "it is another package; run patchstack --stack causal-conv1d audit --model"
        others = "attention, MLP and expert layers, and torch's own operators"
        uncovered = {"causal-conv1d": convolution} if self.conv_channels else {}
        return uncovered | {others: "they are not upstream's Triton kernels"}

    @property
    def not_analysed(self) -> dict[str, str]:
        return stand_ins.scans_not_read

    def tokens_per_step(self, tensor: Any, batch: int, seqlen: int) -> dict[int, int]:
        """For the axes of a kernel's tensor that count batch rows, chunks or tokens: how many tokens one step is."""
        shape, chunk = tensor.shape, self.arguments.get("chunk_size", 1)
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
        self.generate(batch, seqlen, batch, self.packing(batch, seqlen))

    def generate(self, batch: int, seqlen: int, sequences: int, packing: dict[str, torch.Tensor]) -> None:
        layer, cache = self.layer(), SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
        with torch.no_grad():
            layer(self.hidden(batch, seqlen), inference_params=cache, **packing)
            cache.seqlen_offset = seqlen
            if sequences:
                layer(self.hidden(sequences, 1), inference_params=cache)

    def training(self, batch: int, seqlen: int) -> None:
        out = self.layer()(self.hidden(batch, seqlen), **self.packing(batch, seqlen))
        out.backward(torch.empty_like(out))

    def packing(self, batch: int, seqlen: int) -> dict[str, torch.Tensor]:
        return {"seq_idx": torch.empty(batch, seqlen, dtype=torch.int32, device="meta")} if self.packed > 1 else {}

    def layer(self) -> Any:
        file, name = self.MODULE
        if not find_spec(f"mamba_ssm.modules.{file}"):
            raise PatchstackError(f"this mamba-ssm has no {name} layer", "Name a later release with --upstream.")
        module = import_module(f"mamba_ssm.modules.{file}")
        return getattr(module, name)(**self.arguments, layer_idx=0, device="meta", dtype=self.dtype)

    def hidden(self, batch: int, seqlen: int) -> Any:
        x = torch.empty(batch, seqlen, self.d_model, device="meta", dtype=self.dtype, requires_grad=True)
        if not self.fused_norm:
            return x
        norm = import_module("mamba_ssm.ops.triton.layer_norm").rms_norm_fn
        return norm(x, x.new_empty(x.shape[-1]), None, residual=x.float(), prenorm=True, residual_in_fp32=True)[0]


class Mamba1(Layer):
    MODULE = "mamba_simple", "Mamba"

    def measure(self, sizes: Any) -> str:
        self.width, self.heads = 2 * sizes.inner, sizes.inner
        self.conv_channels, self.conv_width = sizes.inner, sizes.d_conv
        return f"Mamba-1, {sizes.inner:,} channels, state {sizes.d_state}"

    def inference(self, batch: int, seqlen: int) -> None:
        super().inference(batch, seqlen)
        with torch.no_grad():
            self.scan_as_transformers_does(batch, seqlen)

    def training(self, batch: int, seqlen: int) -> None:
        super().training(batch, seqlen)
        out = self.scan_as_transformers_does(batch, seqlen)
        out.backward(torch.empty_like(out))

    def scan_as_transformers_does(self, batch: int, seqlen: int) -> Any:
        """There the batch is a tensor's outermost axis in memory. In mamba-ssm's own layer, the channels are."""
        layer, options = self.layer(), self.packing(batch, seqlen)
        x, z = layer.in_proj(self.hidden(batch, seqlen)).mT.chunk(2, dim=1)
        B, A = x[:, :1].repeat(1, layer.d_state, 1), layer.A_log.float()
        scan = import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
        return scan(x, x, A, B, B, layer.D.float(), z, layer.dt_proj.bias.float(), True, **options)

    def packing(self, batch: int, seqlen: int) -> dict[str, torch.Tensor]:
        if self.packed > 1 and "seq_idx" not in signature(self.layer().forward).parameters:
            raise PatchstackError("this Mamba-1 layer takes no packed sequences", "Leave out --packed, or --stock.")
        return super().packing(batch, seqlen)


class Mamba2(Layer):
    MODULE = "mamba2", "Mamba2"

    def measure(self, sizes: Any) -> str:
        scanned, B_and_C = self.arguments.get("d_ssm", sizes.inner), 2 * sizes.ngroups * sizes.d_state
        self.heads = _count_heads(scanned, sizes)
        self.width = 2 * sizes.inner + B_and_C + self.heads
        self.conv_channels, self.conv_width = scanned + B_and_C, sizes.d_conv
        self.variants = [self.other_options]
        return f"Mamba-2, {_describe_heads(self.heads, sizes)}"

    def assumptions(self, batch: int, seqlen: int) -> dict[str, str]:
        """transformers hands a view of the projection straight to causal-conv1d, past any guard in mamba-ssm."""
        if convolution_is_stock() or max(seqlen - 1, (batch - 1) * seqlen) * self.width < 2**32:
            return {}
        longest = (2**32 - 1) // (self.width * max(batch - 1, 1)) + (batch < 2)
        return {
            "causal-conv1d": "it is patched too, as `patchstack install` leaves it. transformers calls it directly for"
            f" a prompt, and at this batch the stock package is right only up to {longest:,} tokens"
        }

    def inference(self, batch: int, seqlen: int) -> None:
        packing, sequences = self.packing(batch, seqlen), batch
        if packing and batch == 1:  # The layer keeps a state for each packed sequence only then.
            sequences = min(self.packed, seqlen)
            packing["cu_seqlens"] = _boundaries(seqlen, sequences)
        self.generate(batch, seqlen, sequences, packing)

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


class Mamba3(Layer):
    MODULE = "mamba3", "Mamba3"

    def measure(self, sizes: Any) -> str:
        self.heads, rank = _count_heads(sizes.inner, sizes), sizes.mimo_rank if sizes.is_mimo else 1
        angles = int(sizes.d_state * sizes.rope_fraction) // 2
        self.width = 2 * sizes.inner + 2 * sizes.ngroups * sizes.d_state * rank + 3 * self.heads + angles
        return f"Mamba-3 {f'MIMO of rank {rank}' if sizes.is_mimo else 'SISO'}, {_describe_heads(self.heads, sizes)}"

    def inference(self, batch: int, seqlen: int) -> None:
        rows, tokens, sequences, packing = self.as_one_row(batch, seqlen)
        if self.arguments["is_mimo"]:
            self.layer()(self.hidden(rows, tokens), **packing)
        else:  # The stock layer decodes in CuTe.
            self.generate(rows, tokens, sequences if find_spec("mamba_ssm.modules.mamba3_siso") else 0, packing)

    def training(self, batch: int, seqlen: int) -> None:
        rows, tokens, _, packing = self.as_one_row(batch, seqlen)
        out = self.layer()(self.hidden(rows, tokens), **packing)
        out.backward(torch.empty_like(out))

    def as_one_row(self, batch: int, seqlen: int) -> tuple[int, int, int, dict[str, torch.Tensor]]:
        """The rows, tokens, sequences and options of the call. Its kernels take packed sequences only in one row."""
        if self.packed == 1:
            return batch, seqlen, batch, {}
        sequences = batch * min(self.packed, seqlen)
        return 1, batch * seqlen, sequences, {"cu_seqlens": _boundaries(batch * seqlen, sequences)}


def _count_heads(channels: int, sizes: Any) -> int:
    heads, spare = divmod(channels, sizes.headdim)
    if spare or heads % sizes.ngroups or channels > sizes.inner:
        raise ValueError(f"{channels} channels do not divide into {sizes.ngroups} groups of heads of {sizes.headdim}")
    return int(heads)


def _describe_heads(heads: int, sizes: Any) -> str:
    groups = f"{sizes.ngroups} group{'s' * (sizes.ngroups > 1)}"
    return f"{heads} heads of {sizes.headdim}, {groups}, state {sizes.d_state}, chunk {sizes.chunk_size}"


def _boundaries(tokens: int, sequences: int) -> torch.Tensor:
    starts = [number * tokens // sequences for number in range(sequences + 1)]
    return torch.tensor(starts, dtype=torch.int32, device="meta")
