"""Time stock mamba-ssm beside a patched tree on one GPU: python bench.py STOCK PATCHED > result.json

It needs torch, Triton and einops, and nothing of patchstack. Stock is loaded twice, and each of the three copies is
autotuned on its own, so that stock against stock shows the noise of tuning as well as that of timing. The
patched copy runs upstream's kernels. Where it has the fast scan, it is timed with that too, and on more shapes.
Mamba-1 is timed where this Python can import selective_scan_cuda.
"""

import argparse
import copy
import gc
import importlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import permutations
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import bench_mamba1
import torch
import triton
import triton.testing
from triton.runtime import Autotuner, OutOfResources

# The host's speed wanders within tens of milliseconds, so samples are short and many.
SAMPLE_MS = 3
CASE_SECONDS = 1
MIN_ROUNDS = 24

HEADDIM, DSTATE = 64, 128
FAST_SCAN = "MAMBA_FAST_SCAN"


def has_extension() -> bool:
    try:
        importlib.import_module("selective_scan_cuda")
    except ImportError:
        return False
    return True


class Tree:
    """One private import of a tree's Triton modules. Its `__init__` is skipped: stock's needs the CUDA extension."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.fast_scan = folder, False
        sys.modules["mamba_ssm"] = ModuleType("mamba_ssm")
        sys.modules["mamba_ssm"].__path__ = [str(folder / "mamba_ssm")]
        self.scan, self.gated, self.norm, self.activations, self.update = (
            importlib.import_module(f"mamba_ssm.ops.triton.{name}")
            for name in ("ssd_combined", "layernorm_gated", "layer_norm", "k_activations", "selective_state_update")
        )
        if has_extension():
            self.mamba1 = importlib.import_module("mamba_ssm.ops.selective_scan_interface")
        self.modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "mamba_ssm"}
        members = [member for module in self.modules.values() for member in vars(module).values()]
        self.launchers = [member for member in members if type(member).__name__.endswith("Launcher")]
        self.tuners = {member for member in members if isinstance(member, Autotuner)}

    def with_fast_scan(self) -> "Tree | None":
        if "mamba_ssm.ops.triton.ssd_fast" not in self.modules:
            return None
        tree = copy.copy(self)
        tree.fast_scan = True
        return tree


Step = Callable[[Tree], object]


@dataclass(frozen=True)
class Model:
    name: str
    heads: int
    groups: int
    chunk: int

    @property
    def widths(self) -> list[int]:
        """Of z, xBC and dt in the fused projection."""
        return [self.heads * HEADDIM, self.heads * HEADDIM + 2 * self.groups * DSTATE, self.heads]


SMALL, MEDIUM, LARGE = Model("130M", 24, 1, 256), Model("1.3B", 64, 1, 256), Model("2.7B", 80, 1, 256)
ULTRA = Model("Ultra", 256, 8, 128)
ULTRA_RANK = Model("Ultra / 8", 32, 1, 128)  # One of eight ranks under tensor parallelism


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=dtype)


def with_backward(forward: Callable[[Tree], Any], inputs: Sequence[torch.Tensor], *grads: torch.Tensor) -> Step:
    for tensor in inputs:
        tensor.requires_grad_()
    return lambda tree: torch.autograd.grad(forward(tree), inputs, grads)


def scan(model: Model, batch: int, seqlen: int, backward: bool) -> Step:
    """As Mamba2 calls it: x, B and C are views of the convolution's output, and dt is one of the projection."""
    inner, conv, _ = model.widths
    dt = random(batch, seqlen, sum(model.widths))[..., -model.heads :]
    x, B, C = torch.split(random(batch, seqlen, conv), [inner, model.groups * DSTATE, model.groups * DSTATE], dim=-1)
    x, B, C = (torch.unflatten(t, -1, (-1, size)).detach() for t, size in [(x, HEADDIM), (B, DSTATE), (C, DSTATE)])
    D, dt_bias = (random(model.heads, dtype=torch.float32) + shift for shift in (0, -4))
    A = -torch.linspace(1, 16, model.heads, device=x.device)

    def forward(tree: Tree) -> Any:
        return tree.scan.mamba_chunk_scan_combined(x, dt, A, B, C, model.chunk, D=D, dt_bias=dt_bias, dt_softplus=True)

    return with_backward(forward, [x, dt, A, B, C, D, dt_bias], random(*x.shape)) if backward else forward


def gated_norm(model: Model, rows: int) -> Step:
    inner = model.widths[0]
    x, z, weight = random(rows, inner), random(rows, sum(model.widths))[:, :inner], random(inner)
    options = {"z": z, "group_size": inner // model.groups, "norm_before_gate": False}
    return with_backward(
        lambda tree: tree.gated.rmsnorm_fn(x, weight, None, **options), [x, z, weight], random(rows, inner)
    )


def residual_norm(rows: int, width: int) -> Step:
    x, residual, weight = random(rows, width), random(rows, width, dtype=torch.float32), random(width)
    return with_backward(
        lambda tree: tree.norm.rms_norm_fn(x, weight, None, residual=residual, prenorm=True, residual_in_fp32=True),
        [x, residual, weight],
        torch.randn_like(x),
        torch.randn_like(residual),
    )


def swiglu(rows: int, width: int) -> Step:
    xy = random(rows, 2 * width)
    return with_backward(lambda tree: tree.activations.swiglu(xy), [xy], random(rows, width))


def other_scan(
    batch: int = 4,
    seqlen: int = 2048,
    headdim: int = HEADDIM,
    groups: int = 1,
    dstate: int = DSTATE,
    padding: int = 0,
    document: int = 0,
    dtype: torch.dtype = torch.bfloat16,
) -> Step:
    """32 heads. x, B and C are views of one tensor, whose rows end in `padding`. `document` is a length."""
    widths = [32 * headdim, groups * dstate, groups * dstate, padding]
    x, B, C, _ = torch.split(random(batch, seqlen, sum(widths), dtype=dtype), widths, dim=-1)
    x, B, C = (torch.unflatten(t, -1, (-1, size)).detach() for t, size in [(x, headdim), (B, dstate), (C, dstate)])
    inputs = [x, random(batch, seqlen, 32, dtype=dtype) - 4, -torch.linspace(1, 2, 32, device=x.device), B, C]
    seq_idx = (torch.arange(seqlen, device=x.device) // document).int().repeat(batch, 1) if document else None
    return with_backward(
        lambda tree: tree.scan.mamba_chunk_scan_combined(*inputs, 128, seq_idx=seq_idx, dt_softplus=True),
        inputs,
        random(*x.shape, dtype=dtype),
    )


def decoding(model: Model, batch: int, dtype: torch.dtype) -> Step:
    """As Mamba2.step calls it, with one dt, A and D for each head."""
    state, x = random(batch, model.heads, HEADDIM, DSTATE, dtype=dtype), random(batch, model.heads, HEADDIM)
    dt, D = random(batch, model.heads, 1).expand(x.shape), random(model.heads, 1).expand(x.shape[1:])
    A = -random(model.heads, 1, 1, dtype=torch.float32).abs()
    inputs = (state, x, dt, A.expand(state.shape[1:]), *random(2, batch, model.groups, DSTATE), D)
    return lambda tree: tree.update.selective_state_update(*inputs, dt_bias=D, dt_softplus=True)


SHAPES = [
    (SMALL, 4, 512),
    (SMALL, 8, 2048),
    (MEDIUM, 4, 4096),
    (LARGE, 8, 2048),
    (LARGE, 2, 16384),
    (ULTRA, 1, 4096),
    (ULTRA, 1, 16384),
    (ULTRA, 1, 32768),
    (ULTRA_RANK, 1, 32768),
    (ULTRA_RANK, 1, 131072),
]

# Each case makes its inputs only when its turn comes.
CASES: dict[str, Callable[[], Step]] = {
    **{
        f"scan {passes}, {model.name}, {batch} x {seqlen:,}": partial(scan, model, batch, seqlen, backward)
        for passes, backward in [("fwd+bwd", True), ("fwd", False)]
        for model, batch, seqlen in SHAPES
    },
    "gated norm fwd+bwd, 130M, 2,048 rows": partial(gated_norm, SMALL, 2048),
    "gated norm fwd+bwd, Ultra, 32,768 rows": partial(gated_norm, ULTRA, 32768),
    "residual norm fwd+bwd, 65,536 x 2,560": partial(residual_norm, 65536, 2560),
    "SwiGLU fwd+bwd, 32,768 x 8,192": partial(swiglu, 32768, 8192),
}

# Only for the fast path, and in CUDA graphs: the host would hide the GPU's own time at these sizes.
GRAPHED_CASES: dict[str, Callable[[], Step]] = {
    **{
        f"graphed scan fwd+bwd, {name}": case
        for name, case in {
            "4 x 2,048": partial(other_scan),
            "row stride 8 x odd": partial(other_scan, padding=8),
            "4 x 2,047": partial(other_scan, seqlen=2047),
            "documents of 300": partial(other_scan, document=300),
            "state 16": partial(other_scan, dstate=16),
            "heads of 32, state 64": partial(other_scan, headdim=32, dstate=64),
            "heads of 128, state 256": partial(other_scan, headdim=128, dstate=256),
            "32 groups": partial(other_scan, groups=32),
            "256 x 32": partial(other_scan, batch=256, seqlen=32),
            "1 x 512": partial(other_scan, batch=1, seqlen=512),
            "fp16": partial(other_scan, dtype=torch.float16),
            "fp32": partial(other_scan, dtype=torch.float32),
        }.items()
    },
    "graphed decoding, Ultra, batch 128, bf16 state": partial(decoding, ULTRA, 128, torch.bfloat16),
}
FAST_CASES = [name for name in CASES if name.startswith(("scan", "gated norm"))] + list(GRAPHED_CASES)

# Triton tunes a kernel at the first shape that it sees for each chunk size, and keeps that config for the others.
TUNING = [partial(scan, LARGE, 2, 16384, True), partial(scan, ULTRA, 1, 16384, True)]
# A rank with few heads is tuned anew, as its own process would be. Configs that tie for all heads differ by 9% there.
RANK_TUNING = [partial(scan, ULTRA_RANK, 1, 32768, True)]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def missing_kernels(tree: Tree, cases: Iterable[Callable[[], Step]]) -> set[tuple[Path, str, str, str]]:
    """Go through the cases, noting each kernel that Triton would compile in place of compiling and launching it."""
    missing = set()

    def note(*, fn: Any, compile: dict[str, Any], **_: object) -> bool:
        missing.add((tree.folder, fn.module, fn.name, compile["specialization_data"]))
        return True

    def try_once(call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        call()
        return [0.0] * len(quantiles)

    run = triton.JITFunction.run

    def run_with_grid(kernel: Any, *args: Any, grid: Any, **options: Any) -> Any:
        if callable(grid):  # A launch calls it, and the patched host code learns its block size that way
            grid(dict(zip(kernel.arg_names, args, strict=False)) | options)
        return run(kernel, *args, grid=grid, **options)

    os.environ[FAST_SCAN] = str(int(tree.fast_scan))
    tuned = {tuner: (dict(tuner.cache), tuner.do_bench) for tuner in tree.tuners}
    for tuner in tree.tuners:
        tuner.do_bench = try_once
    with (
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note),
        mock.patch.object(triton.JITFunction, "run", run_with_grid),
    ):
        for case in cases:
            case()(tree)
    for tuner, before in tuned.items():
        tuner.cache, tuner.do_bench = before
    for launcher in tree.launchers:  # These plans have no compiled kernels
        launcher.plan_for.cache_clear()
    return missing


_worker_trees: dict[Path, Tree] = {}


def compile_kernel(folder: Path, module: str, name: str, specialization: str) -> None:
    """In a worker process: put one kernel in Triton's cache on disk."""
    if folder not in _worker_trees:
        _worker_trees[folder] = Tree(folder)
    kernel = getattr(_worker_trees[folder].modules[module], name)
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn
    with suppress(OutOfResources):  # Loading it builds its launcher too, with the C compiler
        kernel.preload(specialization)[1, 1, 1]


def compile_ahead(trees: Sequence[Tree], cases: Sequence[Callable[[], Step]]) -> None:
    """On every core. Left to itself, Triton would compile some thousand kernels on one."""
    missing = set().union(*(missing_kernels(tree, cases) for tree in trees))
    say(f"compiling {len(missing)} kernels")
    for job in [compilers().submit(compile_kernel, *kernel) for kernel in missing]:
        job.result()


@cache
def compilers() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), 16), multiprocessing.get_context("spawn"))


def prepare(trees: Sequence[Tree], *stages: Sequence[Callable[[], Step]], config_ms: int) -> None:
    """Tune anew, on the cases of one stage after the other. Triton's 100 ms for each config would take minutes."""
    for tuner in (tuner for tree in trees for tuner in tree.tuners):
        tuner.cache.clear()
        tuner.do_bench = partial(triton.testing.do_bench, warmup=config_ms / 5, rep=config_ms)
    for cases in stages:
        compile_ahead(trees, cases)
        say("autotuning")
        for case in cases:
            step = case()
            for tree in trees:
                milliseconds(step, tree, 1)
    gc.collect()
    gc.freeze()  # A full collection of what compiling left behind would take longer than a sample.


def graphed(step: Step, tree: Tree) -> Step:
    os.environ[FAST_SCAN] = str(int(tree.fast_scan))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(tree)
    return lambda _: graph.replay()


def milliseconds(step: Step, tree: Tree, calls: int) -> float:
    """Wall-clock time, so that the host's work counts where it holds the GPU up."""
    os.environ[FAST_SCAN] = str(int(tree.fast_scan))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step(tree)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / calls


def peak_bytes(step: Step, tree: Tree) -> int:
    """The most that a step holds at once, its inputs aside."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    milliseconds(step, tree, 1)
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


def interleaved(timers: Mapping[str, Callable[[], float]], seconds: float = CASE_SECONDS) -> dict[str, list[float]]:
    """Rounds of one sample from each timer, in every order in turn."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    end = time.perf_counter() + seconds
    while min(map(len, samples.values())) < MIN_ROUNDS or time.perf_counter() < end:
        for order in permutations(timers):
            for name in order:
                samples[name].append(timers[name]())
    return samples


def measure(name: str, step: Step, copies: dict[str, Tree]) -> dict[str, object]:
    peaks = {f"{label}_bytes": peak_bytes(step, tree) for label, tree in copies.items()}
    steps = {label: graphed(step, tree) if name in GRAPHED_CASES else step for label, tree in copies.items()}
    calls = max(1, round(SAMPLE_MS / milliseconds(steps["stock"], copies["stock"], 5)))
    timers = {label: partial(milliseconds, steps[label], tree, calls) for label, tree in copies.items()}
    samples = interleaved(timers, 0 if name in GRAPHED_CASES else CASE_SECONDS)
    say(f"{name}: " + ", ".join(f"{label} {statistics.median(times):.3f} ms" for label, times in samples.items()))
    return {"name": name, **{f"{label}_ms": times for label, times in samples.items()}, **peaks}


def measure_mamba2(copies: dict[str, Tree], only_fast: bool = False) -> list[object]:
    cases, stock = CASES | GRAPHED_CASES, {"stock": copies["stock"]}
    usual, timed = ([name for name in CASES if name in FAST_CASES], stock) if only_fast else (list(CASES), copies)
    of_rank = [name for name in usual if ULTRA_RANK.name in name]
    groups = [(timed, TUNING, [name for name in usual if name not in of_rank]), (timed, RANK_TUNING, of_rank)]
    if fast := copies["patched"].with_fast_scan():
        compile_ahead([fast], [cases[name] for name in FAST_CASES])
        groups.append((stock, [], list(GRAPHED_CASES)))
    measured: dict[str, object] = {}
    for timed, tuning, names in groups:
        # The graphed cases are tuned on themselves, and their kernels are several times shorter.
        prepare(list(timed.values()), tuning, [cases[name] for name in names], config_ms=25 if tuning else 5)
        for name in names:
            measured[name] = measure(
                name, cases[name](), timed | {"fast": fast} if fast and name in FAST_CASES else timed
            )
    return [measured[name] for name in cases if name in measured]


def measure_mamba1(copies: dict[str, Tree]) -> list[object]:
    """The Triton kernels beside stock's extension. Neither is autotuned."""
    fast = copies["patched"].with_fast_scan()
    if not (has_extension() and fast and "mamba_ssm.ops.triton.selective_scan" in fast.modules):
        say("Mamba-1 is left out: it needs the patched tree's Triton scan, and selective_scan_cuda as its peer")
        return []
    copies = {"stock": copies["stock"], "fast": fast}
    measured: list[object] = []
    for name, case in bench_mamba1.CASES.items():
        step = case()
        for tree in copies.values():
            milliseconds(step, tree, 1)
        measured.append(measure(name, step, copies))
    return measured


LAYERS: dict[str, Callable[[dict[str, Tree]], list[object]]] = {"mamba2": measure_mamba2, "mamba1": measure_mamba1}
PARTS = LAYERS | {"mamba2-fast": partial(measure_mamba2, only_fast=True)}  # That one leaves out two of the copies


def run(trees: Sequence[Tree], layers: Iterable[str] = LAYERS) -> dict[str, object]:
    torch.manual_seed(0)
    # Handing each backward pass to another thread adds a wait that varies, and would hide the host code's own time.
    torch.autograd.set_multithreading_enabled(False)
    copies = dict(zip(["stock", "stock_again", "patched"], trees, strict=True))
    return {
        "format": 1,
        "environment": f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}",
        "cases": [case for layer in layers for case in PARTS[layer](copies)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stock", type=Path, help="a folder that holds stock's mamba_ssm/")
    parser.add_argument("patched", type=Path, help="a folder that holds the patched mamba_ssm/")
    parser.add_argument("--layer", action="append", choices=PARTS, help="time only this layer")
    args = parser.parse_args()
    # Each copy is to be tuned here and now, not from what an earlier process left on disk.
    os.environ.update({FAST_SCAN: "0", "TRITON_CACHE_AUTOTUNING": "0"})
    folders = [args.stock, args.stock, args.patched]
    for folder in folders:
        if not (folder / "mamba_ssm").is_dir():
            parser.error(f"{folder} holds no mamba_ssm/")
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 20 << 30:
        say(f"this benchmark needs a CUDA GPU with 20 GiB free, and torch {torch.__version__} finds none")
        sys.exit(2)
    with redirect_stdout(sys.stderr):  # TRITON_PRINT_AUTOTUNING prints there
        result = run([Tree(folder) for folder in folders], args.layer or LAYERS)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
