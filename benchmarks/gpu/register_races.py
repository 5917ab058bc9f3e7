"""Compile a checkout's kernels for Hopper, and look for a race in the machine code: python register_races.py TREE

It needs no GPU. It exits 1 if any config of any kernel writes to a register that a running product may still read.
"""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import mamba3
import torch
import triton
from harness import Work, in_parallel, in_place_of_launches, load, matching
from machine_code import disassemble, early_writes
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, JITFunction

HOPPER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
    get_benchmarker=lambda: None,
)


def scan(mamba: SimpleNamespace, device: str, path: str, dtype: torch.dtype, options: bool) -> None:
    """Forward and backward. With the options it is gated, has a state of 256 and, where the path allows, is packed."""
    os.environ["MAMBA_FAST_SCAN"] = str(int(path == "fast"))
    leaf = partial(torch.empty, device=device, requires_grad=True)
    x, dt, a = leaf(1, 4096, 64, 64, dtype=dtype), leaf(1, 4096, 64, dtype=dtype), leaf(64)
    b = leaf(1, 4096, 2, 256 if options else 128, dtype=dtype)
    given: dict[str, Any] = {"D": a, "z": x if options else None, "dt_bias": a, "dt_softplus": True}
    if options and path != "unfused":
        given["seq_idx"] = torch.empty(1, 4096, dtype=torch.int32, device=device)
    function = (
        mamba.ssd_combined.mamba_chunk_scan if path == "unfused" else mamba.ssd_combined.mamba_chunk_scan_combined
    )
    function(x, dt, a, b, b, 256, **given).backward(x.detach())


def siso(mamba: SimpleNamespace, device: str) -> None:
    with mock.patch.object(torch.Tensor, "is_cuda", True):  # Its backward pass asserts that
        mamba3.siso(mamba, device)()


CASES: dict[str, Work[None]] = {
    "Mamba-3 SISO": siso,
    **{
        f"{path} scan, {dtype}{', options' * options}": partial(
            scan, path=path, dtype=getattr(torch, dtype), options=options
        )
        for path in ("combined", "unfused", "fast")
        for dtype in ("bfloat16", "float16", "float32")
        for options in (False, True)
    },
}


def survey(name: str, tree: Path) -> Counter[str]:
    """Do the case on meta tensors, compiling every config and launching none."""
    seen, counts = set(), Counter[str]()

    def every_config(tuner: Autotuner, *args: Any, **kwargs: Any) -> None:
        for config in tuner.configs:
            tuner.best_config = config
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    def inspect(kernel: JITFunction, options: dict[str, Any], compile_kernel: Callable[[], Any]) -> None:
        may_multiply = "dot" in kernel.src or "ssd_fast_walks" in kernel.__module__
        if not may_multiply or options.get("num_warps", 4) % 4:  # Such a product takes four warps
            return
        compiled = compile_kernel()
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            writes = early_writes(disassemble(compiled.asm["cubin"]))
            counts.update(compiled=1, racing=int(bool(writes)))
            if writes:
                config = {key: value for key, value in options.items() if key.startswith(("BLOCK", "num_", "maxnreg"))}
                print(f"RACE {name}: {kernel.__name__} {config}, first at {min(writes):#x}", flush=True)

    triton.runtime.driver.set_active(HOPPER)
    with (
        mock.patch.object(Autotuner, "run", every_config),
        in_place_of_launches(inspect, SimpleNamespace(multi_processor_count=132)),
    ):
        CASES[name](load(tree, one_config=False), "meta")
    print(f"{name}: {counts['racing']} of {counts['compiled']} compiled kernels race", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a folder that holds mamba_ssm/")
    args, cases = matching(parser, CASES)
    total = sum(in_parallel(survey, [(name, args.tree) for name in cases]), Counter[str]())
    print(f"Triton {triton.__version__}: {total['racing']} of {total['compiled']} compiled kernels race")
    sys.exit(total["racing"] > 0)


if __name__ == "__main__":
    main()
