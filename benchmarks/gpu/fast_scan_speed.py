"""What `patchstack bench` does not time of the fast kernels: python fast_scan_speed.py PATCHED PART...

first-call   a process's first forward and backward, with an empty cache and with a full one
layer        a layer's training step beside the time that the GPU works in it
bytes        the gated norm's backward pass and a decoding step beside the time that their bytes take
vllm, fla    the forward pass beside that peer's; each needs its package
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from harness import environment
from torch import Tensor

HOOKS = Path(__file__).resolve().parents[2] / "patches/hooks"
sys.path.insert(0, str(HOOKS))
import bench  # noqa: E402
from bench import DSTATE, HEADDIM, Model, Step, Tree, random  # noqa: E402

CHUNK = 128
PEER_SHAPES = [(bench.ULTRA, 1, 16384), (bench.LARGE, 8, 2048), (bench.SMALL, 8, 2048)]
FIRST_CALL = """
import sys, pathlib, bench
tree = bench.Tree(pathlib.Path(sys.argv[1]))
tree.fast_scan = True
one = bench.random(1)
for step in bench.with_backward(lambda _: one + one, [one], one), bench.scan(bench.LARGE, 8, 2048, True):
    print(bench.milliseconds(step, tree, 1) / 1000)
"""


def vllm_forward(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Callable[[], Tensor]:
    """vLLM takes a batch as one packed row, with tables of where its sequences and chunks lie."""
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen

    batch, seqlen, chunk = *x.shape[:2], CHUNK
    chunk_edges = torch.arange(0, batch * seqlen + 1, chunk, device="cuda", dtype=torch.int32)
    sequence_edges = chunk_edges[:: seqlen // chunk].contiguous()
    tables = (sequence_edges, chunk_edges, sequence_edges[1:] // chunk - 1, chunk_edges[:-1] // seqlen)
    out = x.new_empty(x.shape)
    x, dt, b, c, packed_out = (t.flatten(0, 1) for t in (x, dt, b, c, out))

    def forward() -> Tensor:
        mamba_chunk_scan_combined_varlen(x, dt, a, b, c, chunk, *tables, packed_out, dt_softplus=True)
        return out

    return forward


def fla_forward(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Callable[[], Tensor]:
    """The same recurrence as gated linear attention. Its inputs are prepared outside the timing, which favours it."""
    from fla.ops.simple_gla import chunk_simple_gla

    step = torch.nn.functional.softplus(dt.float())
    key, query = (t.repeat_interleave(x.shape[2] // t.shape[2], dim=2) for t in (b, c))
    value, gate = (x * step[..., None]).to(x.dtype), step * a
    return lambda: chunk_simple_gla(query, key, value, g=gate, scale=1.0)[0]


def beside_peer(name: str, peer: Callable[..., Callable[[], Tensor]], fast: Tree) -> None:
    """Each peer tunes itself at the first shape that it sees, so the longest comes first."""
    for model, batch, seqlen in PEER_SHAPES:
        x, (b, c) = random(batch, seqlen, model.heads, HEADDIM), random(2, batch, seqlen, model.groups, DSTATE)
        inputs = (x, random(batch, seqlen, model.heads) - 4, -torch.linspace(1, 16, model.heads, device="cuda"), b, c)
        ours, theirs = partial(fast.scan.mamba_chunk_scan_combined, *inputs, CHUNK, dt_softplus=True), peer(*inputs)
        if (ours() - theirs()).norm() > 0.02 * ours().norm():
            sys.exit(f"{name}, {model.name}: the results differ")
        times = medians(fast, ours=ours, theirs=theirs)
        print(f"forward, {model.name}, {batch} x {seqlen:,}: {times[0]:.3f} ms, {name} {times[1]:.3f} ms", flush=True)


def medians(fast: Tree, calls: int = 3, **steps: Callable[[], object]) -> list[float]:
    """Milliseconds, with the steps taking turns."""
    timers = {
        name: partial(bench.milliseconds, lambda _, step=step: step(), fast, calls) for name, step in steps.items()
    }
    return [statistics.median(times) for times in bench.interleaved(timers, 0).values()]


def layer(fast: Tree) -> None:
    """Autograd hands a GPU's backward pass to another thread, so each pass starts on a core that has slept."""
    with mock.patch.dict(sys.modules, fast.modules):
        mamba2 = importlib.import_module("mamba_ssm.modules.mamba2").Mamba2
    u, dout = random(8, 2048, 768).requires_grad_(), random(8, 2048, 768)
    for count in 1, 24:
        layers = torch.nn.Sequential(*[mamba2(768, device="cuda", dtype=torch.bfloat16) for _ in range(count)])
        step = partial(bench.with_backward(lambda _, layers=layers: layers(u), [u, *layers.parameters()], dout), fast)
        step()
        calls = 24 // count
        (wall,) = medians(fast, calls, step=step)
        with torch.autograd.set_multithreading_enabled(False):
            (in_one_thread,) = medians(fast, calls, step=step)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            bench.milliseconds(lambda _, step=step: step(), fast, calls)
        working = sum(kernel.device_time_total for kernel in profile.key_averages()) / calls / 1000
        times = f"the GPU works {working:.2f} ms of {wall:.2f}, or of {in_one_thread:.2f} in one thread"
        print(f"{count} of the 130M model's layers, 8 x 2,048: {times}", flush=True)


def norm_backward(model: Model, rows: int) -> tuple[Step, Step]:
    """As the fused layer calls it: three tensors are read and three written. And three copies of that size."""
    width = model.widths[0]
    x, dy, y, spare = random(4, rows, width)
    z, dz = random(2, rows, sum(model.widths))[..., :width]
    inputs = (dy, x, random(width), None, 1e-5, None, random(model.groups * rows).float(), z, width // model.groups)
    options = {"norm_before_gate": False, "is_rms_norm": True, "recompute_output": True, "dz": dz, "out": y}
    return (
        lambda tree: tree.gated._layer_norm_bwd(*inputs, **options),
        lambda _: (y.copy_(x), spare.copy_(dy), y.copy_(x)),
    )


def decoding(batch: int) -> tuple[Step, Step]:
    """Through as many layers as keep their bf16 states out of the GPU's cache. And one pass over each state."""
    steps = [bench.decoding(bench.ULTRA, batch, torch.bfloat16) for _ in range(256 // batch)]
    states = random(len(steps), batch, bench.ULTRA.heads, HEADDIM, DSTATE)
    return lambda tree: [step(tree) for step in steps], lambda _: [state.neg_() for state in states]


def beside_bytes(fast: Tree) -> None:
    cases = {
        "norm backward, 130M, 16,384 rows": partial(norm_backward, bench.SMALL, 16384),
        "norm backward, 2.7B, 16,384 rows": partial(norm_backward, bench.LARGE, 16384),
        "norm backward, Ultra, 32,768 rows": partial(norm_backward, bench.ULTRA, 32768),
        "decoding, Ultra, batch 16": partial(decoding, 16),
        "decoding, Ultra, batch 128": partial(decoding, 128),
    }
    for name, case in cases.items():
        step, floor = case()
        step(fast)
        graphs = {"step": partial(bench.graphed(step, fast), fast), "floor": partial(bench.graphed(floor, fast), fast)}
        times = medians(fast, 5, **graphs)
        print(f"{name}: {times[0]:.3f} ms, {times[0] / times[1]:.2f} x its bytes", flush=True)


def first_calls(fast: Tree) -> None:
    """torch imports much of itself at its first backward pass of any kind, so each process first times a sum's."""
    command = [sys.executable, "-c", FIRST_CALL, str(fast.folder.resolve())]
    with tempfile.TemporaryDirectory() as cache:
        for process in "first", "later":
            printed = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, cwd=HOOKS)
            torch_alone, scan = map(float, printed.split())
            print(f"first call, {process} process: {scan:.2f} s, after {torch_alone:.1f} s for torch alone", flush=True)


PARTS: dict[str, Callable[[Tree], None]] = {
    "first-call": first_calls,
    "layer": layer,
    "bytes": beside_bytes,
    "vllm": partial(beside_peer, "vLLM", vllm_forward),
    "fla": partial(beside_peer, "flash-linear-attention", fla_forward),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patched", type=Path, help="what `patchstack apply` makes")
    parser.add_argument("parts", nargs="+", choices=PARTS, metavar="PART")
    args = parser.parse_args()
    fast = Tree(args.patched).with_fast_scan()
    if fast is None:
        parser.error(f"{args.patched} lacks the series fast-scan")
    os.environ[bench.FAST_SCAN] = "1"
    warnings.filterwarnings("error", "MAMBA_FAST_SCAN|With Triton")  # Else the stock path would be timed
    print(environment())
    for part in args.parts:
        PARTS[part](fast)


if __name__ == "__main__":
    main()
