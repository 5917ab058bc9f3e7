"""The fast scan beside its peers, in a whole layer, and at its first call: python fast_scan_speed.py STOCK PATCHED

It needs vLLM, fla-core and causal-conv1d. `patchstack bench` times the scan itself beside stock.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import environment
from torch import Tensor

HOOKS = Path(__file__).resolve().parents[2] / "patches/hooks"
sys.path.insert(0, str(HOOKS))
import bench  # noqa: E402
from bench import DSTATE, HEADDIM, Model, Step, Tree, random  # noqa: E402

FIRST_CALL = """
import sys, pathlib, bench
tree = bench.Tree(pathlib.Path(sys.argv[1]))
tree.fast_scan = sys.argv[2] == "fast"
one = bench.random(1)
for step in bench.with_backward(lambda _: one + one, [one], one), bench.scan(bench.LARGE, 8, 2048, True):
    print(bench.milliseconds(step, tree, 1) / 1000)
"""


def vllm_forward(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, chunk: int) -> Callable[[], Tensor]:
    """vLLM takes a batch as one packed row, with tables of where its sequences and chunks lie."""
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen

    batch, seqlen = x.shape[:2]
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


def forwards(model: Model, batch: int, seqlen: int, stock: Tree, fast: Tree) -> dict[str, tuple[Step, Tree]]:
    x = random(batch, seqlen, model.heads, HEADDIM)
    b, c = random(2, batch, seqlen, model.groups, DSTATE)
    inputs = (x, random(batch, seqlen, model.heads) - 4, -torch.linspace(1, 16, model.heads, device="cuda"), b, c)
    vllm, fla = vllm_forward(*inputs, model.chunk), fla_forward(*inputs)
    d, dt_bias = torch.zeros(2, model.heads, device="cuda")  # Work that the peers are spared

    def mamba(tree: Tree) -> Any:
        return tree.scan.mamba_chunk_scan_combined(*inputs, model.chunk, D=d, dt_bias=dt_bias, dt_softplus=True)

    return {
        "stock": (mamba, stock),
        "fast": (mamba, fast),
        "vLLM": (lambda _: vllm(), stock),
        "flash-linear-attention": (lambda _: fla(), stock),
    }


def compare(label: str, steps: dict[str, tuple[Step, Tree]]) -> None:
    """Print each step's time as a multiple of the first's, once all are seen to compute the same."""
    results = []
    for step, tree in steps.values():
        os.environ[bench.FAST_SCAN] = str(int(tree.fast_scan))
        results.append(torch.as_tensor(step(tree)).flatten()[-(2**20) :].float())
    if not all((result - results[0]).norm() < 0.02 * results[0].norm() for result in results):
        sys.exit(f"{label}: the results differ")
    timers = {name: partial(bench.milliseconds, step, tree, 1) for name, (step, tree) in steps.items()}
    (first, first_ms), *others = ((name, statistics.median(ms)) for name, ms in bench.interleaved(timers).items())
    print(f"{label}: {first} {first_ms:.2f} ms", *(f"{name} {ms / first_ms:.2f}" for name, ms in others), sep=", ")


def layer_step(model: Model, d_model: int, batch: int, seqlen: int) -> Step:
    """Mamba2's forward and backward: the projection, then the fused call with its norm and output projection."""
    inner, conv, heads = model.widths
    u, dout = random(2, batch, seqlen, d_model)
    weights = [random(sum(model.widths), d_model) / d_model**0.5, random(conv, 4) / 2, random(conv)]
    weights += [random(heads) - 4, -torch.linspace(1, 16, heads, device="cuda"), random(heads)]
    weights += [random(inner), random(d_model, inner) / inner**0.5]
    in_proj, *scan_weights, norm, out_proj = weights
    options = {"headdim": HEADDIM, "ngroups": model.groups, "norm_before_gate": False}

    def forward(tree: Tree) -> Any:
        return tree.scan.mamba_split_conv1d_scan_combined(
            u @ in_proj.T, *scan_weights, model.chunk, rmsnorm_weight=norm, outproj_weight=out_proj, **options
        )

    gradients: Any = bench.with_backward(forward, [u, *weights], dout)
    return lambda tree: gradients(tree)[0]


def beside_peers(stock: Tree, fast: Tree) -> None:
    for model, batch, seqlen in reversed(bench.SHAPES):  # The peers tune themselves at the first shape that they see
        compare(f"forward, {model.name}, {batch} x {seqlen:,}", forwards(model, batch, seqlen, stock, fast))


def in_a_layer(stock: Tree, fast: Tree) -> None:
    for model, d_model, batch, seqlen in [(bench.LARGE, 2560, 8, 2048), (bench.ULTRA, 8192, 1, 32768)]:
        step = layer_step(model, d_model, batch, seqlen)
        compare(f"layer, {model.name}, {batch} x {seqlen:,}", {"stock": (step, stock), "fast": (step, fast)})


def first_calls(patched: Path, path: str, cache: str) -> None:
    """A process's first forward and backward with that folder as Triton's cache, and then the next process's.

    torch imports much of itself at its first backward pass of any kind, so each process first times that of a sum.
    """
    env = {**os.environ, "TRITON_CACHE_DIR": cache}
    env.pop("TRITON_CACHE_AUTOTUNING", None)
    command = [sys.executable, "-c", FIRST_CALL, str(patched.resolve()), path]
    for process in "first", "later":
        torch_alone, scan = map(float, subprocess.check_output(command, env=env, cwd=HOOKS).split())
        print(f"first call, {path} path, {process} process: {scan:.1f} s, after {torch_alone:.1f} s for torch alone")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stock", type=Path)
    parser.add_argument("patched", type=Path)
    args = parser.parse_args()
    print(environment())
    for path in "fast", "stock":
        with tempfile.TemporaryDirectory() as empty:
            first_calls(args.patched, path, empty)
    stock, fast = Tree(args.stock), Tree(args.patched).with_fast_scan()
    if fast is None:
        parser.error(f"{args.patched} lacks the series fast-scan")
    torch.autograd.set_multithreading_enabled(False)
    bench.prepare([stock], bench.TUNING, bench.CASES)
    beside_peers(stock, fast)
    in_a_layer(stock, fast)


if __name__ == "__main__":
    main()
