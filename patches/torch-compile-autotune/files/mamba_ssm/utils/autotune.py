"""Launches whose result depends on the config that the autotuner chose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Grid = Callable[[dict[str, Any]], tuple[int, ...]]


class AutotunedLaunch:
    """One launch of a kernel that writes a partial sum per block, with an autotuned block size.

    The buffer has room for the smallest block size, so the caller must know how much of it was written.
    kernel.best_config cannot tell: it is shared by all launches, and torch.compile never sets it.

    In eager mode, the launch's grid function is given its config, which is kept here. A traced launch has
    no config yet, so its buffer starts at zero and is summed whole. For that, the kernel must list the
    buffer in reset_to_zero.
    """

    def __init__(self) -> None:
        self.traced = torch.compiler.is_compiling()
        self.meta: dict[str, Any] = {}

    def alloc(self, *size: int, **kwargs: Any) -> torch.Tensor:
        return (torch.zeros if self.traced else torch.empty)(*size, **kwargs)

    def record(self, grid: Grid) -> Grid:
        if self.traced:
            return grid

        def recording_grid(META: dict[str, Any]) -> tuple[int, ...]:
            self.meta = META  # Autotuning calls this too, but the launch that counts comes last
            return grid(META)

        return recording_grid

    def block_size(self, name: str) -> int:
        """The block size of the launch, or 1 if it is traced, which selects the whole buffer."""
        return 1 if self.traced else self.meta[name]
