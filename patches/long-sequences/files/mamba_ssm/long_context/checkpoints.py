"""Keeps transformers' checkpoints from running a layer in pieces a third time.

A checkpoint computes its block again, and the layer then computes each piece again. torch's non-reentrant checkpoint
stops at the layer's input if nothing after it needs a value. The reentrant one cannot stop.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from mamba_ssm.transformers_hooks.families import is_mixer


def let_checkpoints_stop_early(backbone: nn.Module) -> None:
    """At each call, since Trainer turns checkpoints on later."""
    if _before_call not in backbone._forward_pre_hooks.values():
        backbone.register_forward_pre_hook(_before_call)


def _before_call(backbone: nn.Module, _: Any) -> None:
    if backbone.training:
        _make_non_reentrant(backbone)


@torch.compiler.disable
def _make_non_reentrant(backbone: nn.Module) -> None:
    for block in backbone.modules():
        found = vars(block).get("_gradient_checkpointing_func")
        if isinstance(found, functools.partial) and found.keywords.get("use_reentrant") and _can_stop_early(block):
            vars(block)["_gradient_checkpointing_func"] = functools.partial(found, use_reentrant=False)


def _can_stop_early(block: nn.Module) -> bool:
    """Whether it is only a norm and a mixer. DeepSpeed's ZeRO-3 needs the reentrant checkpoint for frozen weights."""
    mixers = [module for module in block.modules() if is_mixer(module)]
    inside = {id(weight) for mixer in mixers for weight in mixer.parameters()}
    outside = [weight for weight in block.parameters() if id(weight) not in inside]
    return bool(mixers) and all(weight.dim() == 1 and not hasattr(weight, "ds_id") for weight in outside)
