"""Loading a mamba-ssm checkout with one kernel config, and running work on it in processes of its own."""

import argparse
import importlib
import math
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import torch
import triton
from triton.runtime import Autotuner, JITFunction

T = TypeVar("T")
Work = Callable[[SimpleNamespace, str], T]  # Takes what `load` returns, and a device

MODULES = ("ssd_combined", "layer_norm", "layernorm_gated", "k_activations", "selective_state_update")
MAMBA3_MODULES = ("mamba3_siso_combined", "mamba3_siso_step", "mamba3_mimo_utils", "mamba3_mimo_rotary_step")
BLOCKS = {"BLOCK_SIZE": 1024, "BLOCK_N": 1024, "BLOCK_SIZE_H": 8, "BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64}


def environment() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def matching(parser: argparse.ArgumentParser, cases: dict[str, T]) -> tuple[argparse.Namespace, dict[str, T]]:
    """The command line, and the cases that its --match selects."""
    parser.add_argument("--match", default="", help="only the cases whose name this regular expression matches")
    args = parser.parse_args()
    chosen = {name: case for name, case in cases.items() if re.search(args.match, name)}
    if not chosen:
        parser.error(f"no case matches; the cases are: {', '.join(cases)}")
    return args, chosen


def distance(config: triton.Config) -> tuple[float, int]:
    blocks = sum(abs(math.log2(size / BLOCKS.get(name, 32))) for name, size in config.kwargs.items())
    return blocks, abs(config.num_warps - 4)


def load(tree: Path, one_config: bool = True) -> SimpleNamespace:
    """The checkout's kernel modules and Mamba2. Stock's `__init__` needs the CUDA extension, so it is not run."""
    os.environ.setdefault(
        "MAMBA_FAST_SCAN", "0"
    )  # The checks are of upstream's kernels, unless they are told otherwise
    for name in [name for name in sys.modules if name.startswith("mamba_ssm")]:
        del sys.modules[name]
    sys.modules["mamba_ssm"] = ModuleType("mamba_ssm")
    sys.modules["mamba_ssm"].__path__ = [str(tree / "mamba_ssm")]
    modules = {name: importlib.import_module(f"mamba_ssm.ops.triton.{name}") for name in MODULES}
    if (tree / "mamba_ssm/ops/triton/mamba3").is_dir():
        modules |= {name: importlib.import_module(f"mamba_ssm.ops.triton.mamba3.{name}") for name in MAMBA3_MODULES}
    for name, module in sys.modules.items():
        if name.startswith("mamba_ssm"):
            for kernel in vars(module).values():
                if one_config and isinstance(kernel, Autotuner):
                    kernel.configs = [min(kernel.configs, key=distance)]
    return SimpleNamespace(**modules, Mamba2=importlib.import_module("mamba_ssm.modules.mamba2").Mamba2)


def on_gpu(work: Work[T], tree: Path) -> T:
    torch.manual_seed(0)
    return work(load(tree), "cuda")


@contextmanager
def in_place_of_launches(
    handle: Callable[[JITFunction, dict[str, Any], Callable[[], Any]], object], card: Any
) -> Iterator[None]:
    """`handle` gets each kernel, its options and a function that compiles it. `card` holds the GPU's properties."""
    run = JITFunction.run

    def no_launch(kernel: JITFunction, *args: Any, **kwargs: Any) -> None:
        if callable(grid := kwargs["grid"]):  # A launch calls it, and the host code reads the block size from that
            grid(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        handle(kernel, kwargs, lambda: run(kernel, *args, **{**kwargs, "warmup": True}))

    with (
        mock.patch.object(JITFunction, "run", no_launch),
        mock.patch.object(torch.cuda, "device", nullcontext),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device=None: card),
    ):
        yield


def compile_only(work: Work[Any], tree: Path) -> None:
    """Fill Triton's cache by doing the work on meta tensors, which take no memory, and launching nothing."""

    def warm_up(kernel: JITFunction, options: dict[str, Any], compile_kernel: Callable[[], Any]) -> None:
        compile_kernel()._init_handles()

    with in_place_of_launches(warm_up, torch.cuda.get_device_properties(0)):
        work(load(tree), "meta")


def isolated(function: Callable[..., T], *args: Any) -> T:
    """Call it in a new process, because a wrapped address kills the CUDA context."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "triton", "huggingface_hub.hub_mixin"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def in_parallel(function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> list[T]:
    with ThreadPoolExecutor(multiprocessing.cpu_count()) as pool:
        return list(pool.map(lambda job: isolated(function, *job), jobs))
