import os
import sys
from functools import partial

import torch
from triton.runtime import Autotuner


def keep_tuning_on_disk():
    """Have the kernels imported so far keep their tuning in Triton's cache, so that a later process need not repeat it.

    Triton can from 3.4. Where TRITON_CACHE_AUTOTUNING is set, to 0 or 1, it is left to do as that says.
    """
    if os.environ.get("TRITON_CACHE_AUTOTUNING") or os.environ.get("TRITON_INTERPRET", "0") != "0":
        return
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("mamba_ssm.ops.triton.")]
    for kernel in [k for module in modules if module for k in vars(module).values() if isinstance(k, Autotuner)]:
        if hasattr(kernel, "check_disk_cache"):
            kernel.cache_results = True
            kernel.check_disk_cache = partial(_check_disk_cache, kernel)


def _check_disk_cache(kernel, key, *args, **kwargs):
    """The kernels' keys hold no length. Add the launch's size, to within a factor of 4, for the disk alone.

    Otherwise one call on a few tokens, whose timings are noise, would choose the configs of all later runs.
    """
    numel = max((t.numel() for t in kernel.nargs.values() if torch.is_tensor(t)), default=0)
    sized_key = (*key, numel.bit_length() // 2)
    found = Autotuner.check_disk_cache(kernel, sized_key, *args, **kwargs)
    if sized_key in kernel.cache:
        kernel.cache[key] = kernel.cache.pop(sized_key)
    return found
