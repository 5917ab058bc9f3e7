"""Autotune configs with fewer registers."""

import copy

import torch
from triton.runtime import Autotuner


def offer_register_cap(kernel: Autotuner, block_sizes: dict[str, int], **options: int) -> None:
    """Give an autotuned kernel one more config: its first with these block sizes, with options such as maxnreg set.

    With 64-bit offsets ptxas takes more registers for some kernels than they need, which costs occupancy.
    Where a cap hurts, the autotuner passes it over.
    """
    if torch.version.hip or len(kernel.configs) == 1:  # ROCm has no maxnreg, and deterministic mode does not tune
        return
    config = copy.copy(next(c for c in kernel.configs if block_sizes.items() <= c.kwargs.items()))
    vars(config).update(options)
    kernel.configs.insert(-1, config)
