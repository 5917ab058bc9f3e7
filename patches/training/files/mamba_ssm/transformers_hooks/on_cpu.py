"""Keeps a model on a CPU on transformers' PyTorch code, as it was before this package was installed.

Releases 5.15 to 5.25 hand tensors of any device to the installed functions. On a CPU most of those raise, and Mamba-1's
fused call, which does not, skips adapters.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mamba_ssm.transformers_hooks.families import Family
from mamba_ssm.utils.stages import kernels_take


def prepare(family: Family) -> None:
    chooser = sys.modules.get("transformers.integrations.hub_kernels")
    minds_the_device = "mamba_ssm" in getattr(chooser, "_PACKAGE_SUPPORTED_DEVICES", ())
    if minds_the_device or "use_kernel_func_from_hub_with_fallback" not in family.names:
        return
    for name, function in family.names.items():
        if name.startswith(("mamba_", "mamba2_")) and (in_pytorch := _pytorch_code(function)):
            family.names[name] = _by_device(function, in_pytorch)


def _pytorch_code(function: Any) -> Callable[..., Any] | None:
    """What transformers would call without this package."""
    if isinstance(function, nn.Module):  # The package `kernels` has put it in a module
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return getattr(function, "__wrapped__", None)


def _by_device(own: Callable[..., Any], in_pytorch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(in_pytorch)
    def function(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (in_pytorch if first.is_cpu and not kernels_take(first) else own)(first, *args, **kwargs)

    return function
