"""Autotuning whose choices outlive the process, and are found quickly."""

from __future__ import annotations

import os
from typing import Any

import torch
from triton.runtime import Autotuner


class QuickAutotuner(Autotuner):  # type: ignore[misc]
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Triton's own search for a tuned config takes time in the square of the arguments, and these kernels have 50.

        This makes the same key. Whatever it does not find is left to Triton.
        """
        named = dict(zip(self.arg_names, args), **kwargs)
        dtypes = [str(value.dtype) for value in named.values() if isinstance(value, torch.Tensor)]
        config = self.cache.get((*[named[name] for name in self.keys if name in named], *dtypes))
        if config is None or config.pre_hook is not None or len(self.configs) == 1:
            return super().run(*args, **kwargs)
        self.best_config = config
        return self.fn.run(*args, **kwargs, **config.all_kwargs())


class DiskAutotuner(QuickAutotuner):
    def check_disk_cache(self, key: tuple[Any, ...], *args: Any, **kwargs: Any) -> bool:
        """The kernels' keys hold no length. Add the launch's size, to within a factor of 4, for the disk alone.

        Otherwise one call on a few tokens, whose timings are noise, would choose the configs of all later runs.
        """
        numel = max((t.numel() for t in self.nargs.values() if torch.is_tensor(t)), default=0)
        sized_key = (*key, numel.bit_length() // 2)
        found = super().check_disk_cache(sized_key, *args, **kwargs)
        if sized_key in self.cache:
            self.cache[key] = self.cache.pop(sized_key)
        return found


def tuned_on_disk(kernel: Autotuner) -> Autotuner:
    """Above @triton.autotune, has the kernel keep its tuning in Triton's cache, so that no later process repeats it.

    Triton can from 3.4. Where TRITON_CACHE_AUTOTUNING is set, to 0 or 1, it is left to do as that says.
    """
    if os.environ.get("TRITON_INTERPRET", "0") != "0" or not hasattr(Autotuner, "check_disk_cache"):
        return kernel
    arguments = kernel.fn, kernel.arg_names, kernel.configs, kernel.keys, kernel.reset_to_zero, kernel.restore_value
    if os.environ.get("TRITON_CACHE_AUTOTUNING"):
        return QuickAutotuner(*arguments)
    return DiskAutotuner(*arguments, cache_results=True)
