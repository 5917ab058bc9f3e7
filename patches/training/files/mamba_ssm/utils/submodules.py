"""When a fused kernel may read a submodule's weights, and what to do when the submodule must be called instead."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from mamba_ssm.utils.packing import number_documents


def is_plain(module: Any, *classes: type) -> bool:
    """Whether `module` is exactly one of `classes`, and calling it would do no more than apply its weights.

    Adapters, quantisers, parametrisations and sharding each change the class, the weight's class, `forward` or the
    hooks. All of these can come and go between two calls, so ask each time.
    """
    return (
        type(module) in classes
        and type(module.weight) in (nn.Parameter, Tensor)
        and ("forward" not in module.__dict__ or _only_moves_inputs(module))
        and not (module._forward_pre_hooks or module._forward_hooks)
        and not (module._backward_pre_hooks or module._backward_hooks)
        and not (every_module._global_forward_pre_hooks or every_module._global_forward_hooks)
        and not (every_module._global_backward_pre_hooks or every_module._global_backward_hooks)
    )


def _only_moves_inputs(module: Any) -> bool:
    """accelerate's device_map replaces every module's `forward`, also where the weights stay on their device."""
    hook = getattr(module, "_hf_hook", None)
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and not module._hf_hook.offload
        and getattr(module._old_forward, "__func__", None) is type(module).forward
        and getattr(module.forward, "args", None) == (module,)
    )


def call_conv1d(conv1d: Any, x: Tensor, width: int, seq_idx: Tensor | None = None) -> Tensor:
    """A layer's causal convolution of x (batch, dim, seqlen), by one call of its module. No activation.

    A module knows nothing of documents, so they are moved apart, with as many zeros between them as the filter reaches.
    """
    seqlen = x.shape[-1]
    numbers = number_documents(seq_idx)
    if numbers is None:
        return conv1d(x)[..., :seqlen]
    places = torch.arange(seqlen, device=x.device) + (width - 1) * torch.where(numbers < 0, ~numbers, numbers)
    index, padding = places[:, None].expand_as(x), numbers[:, None] < 0
    apart = x.new_zeros(*x.shape[:2], int(places.max()) + 1).scatter(2, index, x.masked_fill(padding, 0))
    return conv1d(apart).gather(2, index).masked_fill(padding, 0)


def step_conv1d(conv1d: Any, x: Tensor, conv_state: Tensor) -> Tensor:
    """The same for one more token x (batch, dim), which enters conv_state (batch, dim, width) in place."""
    conv_state.copy_(torch.cat([conv_state[..., 1:], x[..., None]], dim=-1))
    return conv1d(conv_state.to(x.dtype))[..., conv_state.shape[-1] - 1]
