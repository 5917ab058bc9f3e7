"""Describes any Mamba-1 or Mamba-2 layer, ours or transformers', by the stages of utils/stages.py."""

from __future__ import annotations

from torch import nn

from mamba_ssm.modules.mamba2 import Mamba2
from mamba_ssm.modules.mamba2_simple import Mamba2Simple
from mamba_ssm.modules.mamba_simple import Mamba
from mamba_ssm.ops.triton.layernorm_gated import RMSNorm
from mamba_ssm.transformers_hooks.description import describe
from mamba_ssm.transformers_hooks.families import is_mixer
from mamba_ssm.utils.stages import KernelNorm, Mamba1Stages, Mamba2Stages
from mamba_ssm.utils.submodules import is_plain


def stages_of(layer: nn.Module) -> Mamba1Stages | Mamba2Stages | None:
    """None for any other module. Mamba2Simple's learned initial state is the caller's to pass to the scan."""
    if isinstance(layer, Mamba):
        return Mamba1Stages(layer, layer.d_conv, layer.d_inner, layer.d_state, use_kernels=True, dt_rank=layer.dt_rank)
    if isinstance(layer, (Mamba2, Mamba2Simple)):
        norm = layer.norm if getattr(layer, "rmsnorm", True) else None
        plain = norm is not None and is_plain(norm, RMSNorm)
        return Mamba2Stages(
            layer,
            conv_width=layer.d_conv,
            conv_dim=layer.nheads * layer.headdim + 2 * layer.ngroups * layer.d_state,
            d_state=layer.d_state,
            use_kernels=True,
            nheads=layer.nheads,
            headdim=layer.headdim,
            ngroups=layer.ngroups,
            dt_limit=layer.dt_limit,
            norm=norm,
            kernel_norm=KernelNorm(layer.norm.eps, layer.norm.norm_before_gate) if plain else None,
        )
    return describe(layer) if is_mixer(layer) else None
