"""The gated norm, in the releases whose module ignores n_groups.

Up to 5.20 at least, Mamba-2, Bamba and Granite 4 normalise each group in train() on a GPU, but all channels together
in eval(). Checkpoints were trained by group, and later releases mended the module. This does so for the earlier ones.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.transformers_hooks.families import Family, wrap_forward

_ignoring_groups: list[type] = []


def prepare(family: Family) -> None:
    for name, cls in family.names.items():
        if name.endswith("RMSNormGated") and list(inspect.signature(cls).parameters) == ["hidden_size", "eps"]:
            wrap_forward(cls, _norm_forward)
            _ignoring_groups.append(cls)


def tell_norm(mixer: Any) -> None:
    """Give such a norm the size of a group, which only its mixer knows."""
    if _ignoring_groups and mixer.__dict__.get("n_groups", 1) > 1:
        for module in mixer.modules():  # An adapter may have wrapped it
            if isinstance(module, tuple(_ignoring_groups)) and "group_size" not in module.__dict__:
                module.__dict__["group_size"] = mixer.intermediate_size // mixer.n_groups


def _norm_forward(own: Callable[..., Tensor], norm: Any, /, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    size = norm.__dict__.get("group_size")
    if size is None:
        return own(norm, hidden_states, gate)
    gated = hidden_states.float() if gate is None else hidden_states.float() * F.silu(gate.float())
    normed = F.rms_norm(gated.unflatten(-1, (-1, size)), (size,), eps=norm.variance_epsilon)
    return norm.weight * normed.flatten(-2).to(hidden_states.dtype)
