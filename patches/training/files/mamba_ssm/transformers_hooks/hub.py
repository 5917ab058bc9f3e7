"""Keeps a model's mixers on the installed kernels.

In recent releases, from_pretrained() and train() replace them unasked with the Hub's copy, which has none of the fixes.
A kernel_config is the caller's own choice, and is followed.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from mamba_ssm.transformers_hooks.families import Family

_INSTALLED = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
)


def prepare(family: Family) -> None:
    base = family.names.get(family.prefix + "PreTrainedModel")
    if base is None or not hasattr(base, "set_use_kernels"):
        return
    own = base.set_use_kernels

    @functools.wraps(own)
    def set_use_kernels(model: Any, use_kernels: bool, kernel_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        chosen = kernel_config is not None or getattr(model, "kernel_config", None) is not None
        if chosen or torch.xpu.is_available():  # There, transformers would not call the installed kernels.
            return own(model, use_kernels, kernel_config, *args, **kwargs)
        # A mixer lists the functions that may be replaced. Ours leave that list for the time of the call.
        mixers = [module for module in model.modules() if isinstance(module, family.names[family.mixer])]
        listed = {mixer: mixer._kernel_funcs for mixer in mixers if hasattr(mixer, "_kernel_funcs")}
        try:
            for mixer, functions in listed.items():
                mixer._kernel_funcs = {
                    name: f for name, f in functions.items() if f.kernel_layer_name not in _INSTALLED
                }
            return own(model, use_kernels, kernel_config, *args, **kwargs)
        finally:
            for mixer, functions in listed.items():
                mixer._kernel_funcs = functions

    base.set_use_kernels = set_use_kernels
