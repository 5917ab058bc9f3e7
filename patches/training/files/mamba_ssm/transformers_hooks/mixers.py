"""The forward pass of transformers' Mamba mixers, for the calls that their own would get wrong.

In train(), theirs hands the weights of all submodules to one fused kernel, and gives it no padding mask. In any mode it
reads the weights of conv1d and dt_proj without calling them, and some releases drop seq_idx. An ordinary call is right
and stays theirs. So does each call with a cache, whose layout changes between releases.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba_ssm.transformers_hooks import norm_groups, packed_mask
from mamba_ssm.transformers_hooks.description import describe, is_mamba1
from mamba_ssm.transformers_hooks.families import Family, cache_in, parameter_names, wrap_forward
from mamba_ssm.utils.documents import can_read_values
from mamba_ssm.utils.packing import number_documents, seq_idx_from_cu_seqlens
from mamba_ssm.utils.stages import Mamba2Stages, Stages
from mamba_ssm.utils.submodules import is_plain


class Call(NamedTuple):
    """What a mixer was given, under the same names for every family and release."""

    u: Tensor
    real: Tensor | None
    seq_idx: Tensor | None
    cache: Any


def read_call(mixer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    arguments = {**dict(zip(parameter_names(type(mixer)), args)), **kwargs} if args else kwargs
    u, mask, seq_idx = arguments["hidden_states"], arguments.get("attention_mask"), arguments.get("seq_idx")
    real = mask if mask is not None and mask.shape == u.shape[:2] else None
    if mask is not None and packed_mask.is_packed(mask):
        real, seq_idx = packed_mask.unpack(mask, packed_mask.name_of(mixer))
    elif seq_idx is not None:  # From a caller that uses the mixer or its block without the model
        seq_idx = number_documents(seq_idx)
    elif arguments.get("cu_seqlens") is not None:
        seq_idx = number_documents(seq_idx_from_cu_seqlens(arguments["cu_seqlens"], *u.shape[:2]))
    return Call(u, real, seq_idx, cache_in(arguments))


def prepare(family: Family) -> None:
    wrap_forward(family.names[family.mixer], _mixer_forward)


def _mixer_forward(own: Callable[..., Tensor], mixer: Any, /, **arguments: Any) -> Tensor:
    u, real, seq_idx, cache = read_call(mixer, (), arguments)
    if cache is not None:
        _check_cached_call(mixer, u, seq_idx)
        norm_groups.tell_norm(mixer)
        return own(_calling_dt_proj(mixer, u), **arguments)

    if real is not None and pads_only_the_end(arguments["attention_mask"], real):
        real = None
    stages = describe(mixer)
    if seq_idx is None and _own_forward_is_right(stages, u, real):
        return own(_calling_dt_proj(mixer, u), **arguments)
    if real is None and mixer.training and stages.has_kernels(u) and stages.can_fuse():
        return stages.fused_forward(u, seq_idx)
    return stages.forward(u, real, seq_idx)


def _own_forward_is_right(stages: Stages, u: Tensor, real: Tensor | None) -> bool:
    mixer = stages.layer
    if not is_plain(mixer.conv1d, nn.Conv1d):
        return False
    if real is not None and (stages.has_kernels(u) or can_read_values(real)):
        return False  # Even their PyTorch code gives padding in_proj's bias, and once skipped a lone row's mask.
    if not (stages.has_kernels(u) and mixer.training):
        return True
    if isinstance(stages, Mamba2Stages) and stages.kernel_norm is not None and stages.kernel_norm.before_gate:
        return False  # Their fused call always applies the gate first.
    return stages.can_fuse() and is_plain(mixer.out_proj, nn.Linear)


_last_mask: tuple[Callable[[], Tensor | None], int, bool] = (lambda: None, 0, False)


def pads_only_the_end(mask: Tensor, real: Tensor) -> bool:
    """Whether no token follows any padding. Reading that waits for the GPU, so one layer answers for the others."""
    global _last_mask
    if not can_read_values(mask) or mask.is_inference():
        return False
    known, version, answer = _last_mask
    if known() is not mask or version != mask._version:
        answer = not ((real[:, :-1] == 0) & (real[:, 1:] != 0)).any()
        _last_mask = weakref.ref(mask), mask._version, answer
    return answer


# Calls that stay with the mixer's own forward


class _CalledLinear:
    """Stands in for a linear module where code computes `module.weight @ x` and adds `module.bias` later."""

    def __init__(self, module: Any, bias: Tensor) -> None:
        self.module, self.bias = module, bias

    @property
    def weight(self) -> _CalledLinear:
        return self

    def __matmul__(self, x: Tensor) -> Any:
        return self.module(x.transpose(1, 2)).transpose(1, 2)

    def __call__(self, x: Tensor) -> Any:
        return self.module(x)


def _calling_dt_proj(mixer: Any, u: Tensor) -> Any:
    """The mixer, or a shallow copy of it whose own forward cannot get around its dt_proj."""
    if not is_mamba1(mixer) or is_plain(mixer.dt_proj, nn.Linear):
        return mixer
    copy = object.__new__(type(mixer))
    copy.__dict__.update(mixer.__dict__, dt_proj=_CalledLinear(mixer.dt_proj, u.new_zeros(mixer.intermediate_size)))
    return copy


def _check_cached_call(mixer: Any, u: Tensor, seq_idx: Tensor | None) -> None:
    if u.shape[1] == 1:  # Its prompt was checked.
        return
    if seq_idx is not None and (seq_idx > 0).any():
        raise ValueError(f"{type(mixer).__name__} cannot cache several documents in one row. Pass no cache.")
    if not is_plain(mixer.conv1d, nn.Conv1d) and not _weights_tell_all(mixer, u):
        raise ValueError(
            f"With a cache, {type(mixer).__name__} uses the weights of conv1d without calling it, and would skip its "
            "adapter or hook. Pass use_cache=False, or merge the adapter first (in PEFT: merge_and_unload())."
        )


def _weights_tell_all(mixer: Any, u: Tensor) -> bool:
    """Whether what wraps or hooks conv1d leaves its result alone, as a merged adapter, a logger or offloading does."""
    conv1d = mixer.conv1d
    if mixer.training and torch.is_grad_enabled():
        return False
    if not hasattr(conv1d, "weight") or conv1d.weight.is_meta:
        return type(conv1d) is nn.Conv1d  # accelerate offloaded it, and transformers fetches the weights itself.
    channels, _, width = conv1d.weight.shape
    probe = torch.arange(channels * 2 * width, device=u.device).sin().view(1, channels, -1).to(conv1d.weight.dtype)
    return torch.equal(conv1d(probe), F.conv1d(probe, conv1d.weight, conv1d.bias, padding=width - 1, groups=channels))
