"""The Triton convolution of the patched causal-conv1d, beside a device copy and its peers.

    PYTHONPATH=CHECKOUT python benchmarks/gpu/conv1d.py [--match REGEX]

CHECKOUT comes from `patchstack --stack causal-conv1d apply`. The peers are timed where they are installed: the
compiled extension causal_conv1d_cuda, and flash-linear-attention's Triton convolution (the package fla-core).

The copy moves as many bytes as the convolution must: x and the output forward; x, dout and dx backward.
Times are microseconds a call, as the median of interleaved rounds. The calls are queued while the GPU is kept busy, so
the columns hold the GPU's time, small kernels and gaps included. The last one is the host's time to queue our call.
The exit code is 1 if a channel-last case takes more than 1.5 times its copy.
"""

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from harness import environment, matching

from causal_conv1d import cpp_functions

Step = Callable[[], object]
ROUNDS, CALLS, BUSY_CYCLES, TARGET = 5, 5, 5_000_000, 1.5
EXTENSION = cpp_functions.causal_conv1d_cuda


class Case(NamedTuple):
    """The convolution takes `dim` channels from `offset` on, out of a projection of `projected` channels."""

    batch: int
    seqlen: int
    dim: int
    offset: int
    projected: int
    packed: bool = False
    channel_last: bool = True


ULTRA, MAMBA2_2_7B = (18432, 16384, 35072), (5376, 5120, 10576)
CASES = {
    "Ultra, 1 x 32,768": Case(1, 32768, *ULTRA),
    "Ultra, 1 x 32,768, packed": Case(1, 32768, *ULTRA, packed=True),
    "2.7B, 8 x 2,048": Case(8, 2048, *MAMBA2_2_7B),
    "2.7B, 1 x 65,536": Case(1, 65536, *MAMBA2_2_7B),
    "Mamba-1 2.8B, 8 x 2,048, channel-first": Case(8, 2048, 5120, 0, 10240, channel_last=False),
    "Ultra, 1 x 131,072": Case(1, 131072, *ULTRA),
}


def with_extension(extension: object, function: Callable[..., object], *args: Any) -> None:
    cpp_functions.causal_conv1d_cuda = extension
    function(*args)


def steps(case: Case) -> dict[str, dict[str, Step]]:
    """For each direction, what to time. All in bf16, with a width of 4, a bias and SiLU."""
    randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    if case.channel_last:
        projection = randn(case.batch, case.seqlen, case.projected).transpose(1, 2)
    else:
        projection = randn(case.batch, case.projected, case.seqlen)
    x = projection[:, case.offset : case.offset + case.dim]
    weight, bias, dout = randn(case.dim, 4), randn(case.dim), torch.randn_like(x)
    starts = torch.tensor([*range(0, case.seqlen, 1000), case.seqlen], device="cuda") if case.packed else None
    seq_idx = torch.arange(case.seqlen, device="cuda", dtype=torch.int32)[None] // 1000 if case.packed else None

    def copy(tensors: int) -> Step:
        return randn(x.numel() * tensors // 2).clone

    forward = (cpp_functions.causal_conv1d_fwd_function, x, weight, bias, seq_idx, None, None, True)
    backward = (cpp_functions.causal_conv1d_bwd_function, x, weight, bias, dout, seq_idx, None, None, None, False, True)
    found = {
        "forward": {"copy": copy(2), "ours": partial(with_extension, None, *forward)},
        "backward": {"copy": copy(3), "ours": partial(with_extension, None, *backward)},
    }
    if EXTENSION and projection.numel() < 2**32:
        found["forward"]["extension"] = partial(with_extension, EXTENSION, *forward)
        found["backward"]["extension"] = partial(with_extension, EXTENSION, *backward)
    if importlib.util.find_spec("fla") and case.channel_last:
        fla = importlib.import_module("fla.modules.causal_conv1d")
        common = {"weight": weight, "bias": bias, "residual": None, "activation": "silu", "cu_seqlens": starts}
        found["forward"]["fla"] = partial(fla.causal_conv1d_fwd, x.mT, **common)
        found["backward"]["fla"] = partial(fla.causal_conv1d_bwd, x.mT, dout.mT, None, **common)
    return found


def microseconds(step: Step) -> tuple[float, float]:
    """On the GPU, and on the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    step()
    torch.cuda._sleep(BUSY_CYCLES)
    start.record()
    before = time.perf_counter()
    for _ in range(CALLS):
        step()
    host = time.perf_counter() - before
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / CALLS, host * 1e6 / CALLS


def medians(named: dict[str, Step]) -> dict[str, float]:
    rounds = [{name: microseconds(step) for name, step in named.items()} for _ in range(ROUNDS)]
    found = {name: statistics.median(each[name][0] for each in rounds) for name in named}
    return found | {"host": statistics.median(each["ours"][1] for each in rounds)}


def main() -> int:
    _, cases = matching(argparse.ArgumentParser(description=__doc__), CASES)
    columns, missed = ("ours", "extension", "fla"), False
    print(f"{environment()}\n\n| case | direction | copy | {' | '.join(columns)} | host |\n|{' --- |' * 7}")
    for name, case in cases.items():
        for direction, times in {key: medians(named) for key, named in steps(case).items()}.items():
            cells = [f"{times[c]:,.0f} ({times[c] / times['copy']:.2f} x)" if c in times else "" for c in columns]
            row = [name, direction, f"{times['copy']:,.0f}", *cells, f"{times['host']:,.0f}"]
            print("|", " | ".join(row), "|", flush=True)
            missed |= case.channel_last and times["ours"] > TARGET * times["copy"]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
