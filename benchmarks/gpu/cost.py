"""What `patchstack bench` leaves out: the time of each kernel, of the scan in fp16, of decoding and of Mamba-3.

    python benchmarks/gpu/cost.py STOCK PATCHED [--match REGEX]

GPU time from the profiler, in microseconds a call, with the same config in each checkout and their runs interleaved.
The row `wall` is the wall-clock time, which holds the host's share too.
"""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mamba3
import torch
from harness import Work, environment, in_parallel, load, matching, on_gpu
from shapes import ULTRA, scan_inputs, scan_results
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], object]
ROUNDS, CALLS, WALL_SECONDS = 15, 3, 4


def scan(dtype: torch.dtype, mamba: SimpleNamespace, device: str) -> Step:
    inputs = scan_inputs(ULTRA, 2, 8192, device, dtype)
    dout = inputs.pop("z").contiguous()
    return partial(scan_results, mamba, ULTRA, inputs, dout)


def decode(mamba: SimpleNamespace, device: str) -> Step:
    """As Mamba2.step calls it, for a batch of 64."""
    inputs = scan_inputs(ULTRA, 64, 1, device, torch.bfloat16)
    t = {name: tensor[:, 0] if tensor.dim() > 1 else tensor for name, tensor in inputs.items()}
    state = torch.randn(64, ULTRA.nheads, ULTRA.headdim, ULTRA.dstate, device=device)
    dt, d, dt_bias = (t[name][..., None].expand(*t[name].shape, ULTRA.headdim) for name in ("dt", "D", "dt_bias"))
    a = t["A"][:, None, None].expand(state.shape[1:])
    step = mamba.selective_state_update.selective_state_update
    return partial(step, state, t["x"], dt, a, t["B"], t["C"], d, dt_bias=dt_bias, dt_softplus=True)


CASES: dict[str, Work[Step]] = {
    "scan bf16, Ultra 2x8192, forward and backward": partial(scan, torch.bfloat16),
    "scan fp16, Ultra 2x8192, forward and backward": partial(scan, torch.float16),
    "decoding step, Ultra, batch 64": decode,
    **mamba3.CASES,
}


def call(work: Work[Step], mamba: SimpleNamespace, device: str) -> None:
    work(mamba, device)()


def wall_times(steps: list[Step]) -> list[float]:
    """One call a sample, in rounds of every order, so that the host's drift falls on all checkouts alike."""
    samples: list[list[float]] = [[] for _ in steps]
    orders, end = itertools.cycle(itertools.permutations(range(len(steps)))), time.perf_counter() + WALL_SECONDS
    while time.perf_counter() < end:
        for number in next(orders):
            start = time.perf_counter()
            steps[number]()
            torch.cuda.synchronize()
            samples[number].append((time.perf_counter() - start) * 1e6)
    return [statistics.median(each) for each in samples]


def show(row: str, times: list[float]) -> None:
    print(f"{row:48}", *(f"{each:10.1f} {each / times[0]:6.3f}x" for each in times), flush=True)


def kernel_times(step: Step) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(CALLS):
            step()
        torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    for event in recorded.key_averages():
        times[event.key if event.key.isidentifier() else "torch"] += event.device_time_total / CALLS
    return {**times, "total": sum(times.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trees", nargs="+", type=Path)
    args, cases = matching(parser, CASES)
    trees = args.trees
    print(environment())
    in_parallel(on_gpu, [(partial(call, work), tree) for work in cases.values() for tree in trees])  # To compile
    loaded = [load(tree) for tree in trees]
    for name, work in cases.items():
        steps = [work(mamba, "cuda") for mamba in loaded]
        rounds = [[kernel_times(step) for step in steps] for _ in range(1 + ROUNDS)][1:]
        print(f"\n{name:48}", *(f"{tree.name:>18}" for tree in trees))
        for kernel in sorted(rounds[0][0]):
            times = [statistics.median(run.get(kernel, 0) for run in runs) for runs in zip(*rounds, strict=True)]
            if times[0]:
                show(kernel, times)
        show("wall", wall_times(steps))


if __name__ == "__main__":
    main()
