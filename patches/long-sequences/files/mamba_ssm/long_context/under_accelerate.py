"""accelerate's context parallelism, which transformers' Trainer uses. Nothing here imports accelerate."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn


def accelerate_cuts_rows() -> bool:
    """If so, it gives all ranks the whole row, and cuts that only within torch's context_parallel."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return False
    return bool(getattr(getattr(state.AcceleratorState(), "parallelism_config", None), "cp_enabled", False))


def let_accelerate_accept(model: Any, has_attention: bool) -> None:
    """accelerate asks this property of the model's class, which is false wherever there is a recurrent layer."""
    cls = type(model)
    inherited = getattr(cls, "supports_context_parallel", None)
    if isinstance(inherited, property) and "supports_context_parallel" not in vars(cls):
        cls.supports_context_parallel = property(
            lambda self: "_mamba_context_parallel" in vars(self) or inherited.__get__(self)
        )
    vars(model)["_mamba_context_parallel"] = True
    if not has_attention:  # Trainer asks for this even so
        model.config._attn_implementation = "sdpa"
    for name in "accelerate.accelerator", "accelerate.big_modeling":
        attach = getattr(sys.modules.get(name), "_attach_context_parallel_hooks", None)
        if attach is not None and getattr(attach, "func", None) is not _attach_hooks:
            vars(sys.modules[name])["_attach_context_parallel_hooks"] = functools.partial(_attach_hooks, attach)


def _attach_hooks(attach: Callable[[nn.Module], None], model: nn.Module) -> None:
    """Not for our models. accelerate 1.15 refuses them here, and its hooks would drop an uncut row's padding mask."""
    if not getattr(model, "_mamba_context_parallel", False):
        attach(model)
