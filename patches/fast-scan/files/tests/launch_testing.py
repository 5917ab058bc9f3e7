"""A compiler for machines without a GPU, so that the launcher takes the path that it takes on one."""

import ctypes
import hashlib
from types import SimpleNamespace

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime import KernelInterface


class Interpreted(CompiledKernel):
    """Takes bare addresses, as a compiled kernel does, and runs the source in Triton's interpreter."""

    def __init__(self, kernel, keywords):
        self.source, self.keywords = kernel, keywords
        constants = {name: getattr(v, "dtype", v if name.isupper() else v is None) for name, v in keywords.items()}
        self.hash = hashlib.sha256(repr((kernel.fn.__name__, sorted(constants.items()))).encode()).hexdigest()

    def _init_handles(self):
        self.function = self.packed_metadata = None

    def run(self, x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *values):
        def argument(name, value):
            dtype = getattr(self.keywords[name], "dtype", None)
            return torch.frombuffer((ctypes.c_char * 8).from_address(value), dtype=dtype) if dtype else value

        self.source.run(*map(argument, self.source.arg_names, values), grid=(x, y, z), warmup=False)


def watch_compiles(monkeypatch, device, before=lambda kernel, keywords: None):
    """The names of the kernels that the launcher asks Triton for from now on. `before` may raise, as a compile does."""
    asked, real = [], KernelInterface.warmup

    def warmup(kernel, grid, **keywords):
        asked.append(kernel.fn.__name__)
        before(kernel, keywords)
        return Interpreted(kernel, keywords) if device == "cpu" else real(kernel, grid=grid, **keywords)

    if device == "cpu":
        driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda index: 0))
        monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(KernelInterface, "warmup", warmup)
    return asked
