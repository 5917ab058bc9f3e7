"""What a mixer of transformers computes, read from its attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.transformers_hooks import norm_groups
from mamba_ssm.utils.stages import KernelNorm, Mamba1Stages, Mamba2Stages
from mamba_ssm.utils.submodules import is_plain


def is_mamba1(mixer: Any) -> bool:
    return "x_proj" in mixer._modules


def describe(mixer: Any) -> Mamba1Stages | Mamba2Stages:
    settings = mixer.__dict__
    width, d_state, use_kernels = mixer.conv_kernel_size, mixer.ssm_state_size, settings.get("use_fast_kernels", True)
    if is_mamba1(mixer):
        dim = mixer.intermediate_size
        return Mamba1Stages(mixer, width, dim, d_state, use_kernels, mixer.time_step_rank, _mamba1_norms(mixer))
    norm_groups.tell_norm(mixer)
    norm = mixer.norm if settings.get("mamba_rms_norm", True) else None
    shortest, longest = mixer.time_step_limit or (0.0, float("inf"))
    return Mamba2Stages(
        mixer,
        conv_width=width,
        conv_dim=mixer.conv_dim,
        d_state=d_state,
        use_kernels=use_kernels,
        nheads=mixer.num_heads,
        headdim=mixer.head_dim,
        ngroups=mixer.n_groups,
        dt_limit=(shortest, longest),
        norm=norm,
        kernel_norm=None if norm is None else _kernel_norm(mixer, norm),
        multipliers=(mixer.ssm_in_multiplier, mixer.mup_vector)
        if "ssm_in_multiplier" in settings
        else None,  # Falcon-H1
    )


def _mamba1_norms(mixer: Any) -> tuple[Callable[[Tensor], Tensor], ...]:
    if "dt_layernorm" in mixer._modules:  # Jamba and Falcon-Mamba
        return mixer.dt_layernorm, mixer.b_layernorm, mixer.c_layernorm
    if "rms_eps" in mixer.__dict__:  # Falcon-Mamba in older releases
        return (functools.partial(_rms_norm, eps=mixer.rms_eps),) * 3
    return ()


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)


def _kernel_norm(mixer: Any, norm: Any) -> KernelNorm | None:
    """The norm as the kernels can compute it, if the module is plain and normalises each group of heads."""
    if not (type(norm).__module__.startswith("transformers.models.") and is_plain(norm, type(norm))):
        return None
    settings, width = norm.__dict__, mixer.intermediate_size
    if settings.get("n_groups", width // settings.get("group_size", width)) != mixer.n_groups:
        return None
    return KernelNorm(norm.variance_epsilon, settings.get("norm_before_gate", False))
