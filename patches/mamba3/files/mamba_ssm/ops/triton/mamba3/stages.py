"""Keeps the autotuner from choosing a pipeline that Triton miscompiles on Blackwell."""

from __future__ import annotations

from typing import Any

import torch
from triton import Config
from triton.runtime import Autotuner


def one_stage_on_blackwell(kernel: Autotuner) -> None:
    """For a kernel whose loop carries a state through dots. Any pruning that the kernel has already comes first."""
    earlier = kernel.early_config_prune

    def prune(configs: list[Config], named_args: dict[str, Any], **kwargs: Any) -> list[Config]:
        configs = earlier(configs, named_args, **kwargs) if earlier else configs
        device = named_args["Q"].device
        if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 10:
            return [config for config in configs if config.num_stages == 1]
        return configs

    kernel.early_config_prune = prune
