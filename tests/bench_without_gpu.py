"""Run patches/hooks/bench.py on a pretended GPU, whose compiler and launches do nothing. Its timings mean nothing."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from support import ROOT

from patchstack.audit.host.gpu import pretended


class IdleKernel:
    """Not a CompiledKernel, or the fast scan would find it wrong in its check."""

    function = packed_metadata = None

    def __init__(self, source, **_):
        self.arguments = len(source.fn.arg_names)

    def __getitem__(self, grid):
        return self.run

    def launch_metadata(self, grid, stream, *args):
        assert len(args) == self.arguments

    def run(self, *args):
        pass


def idle_forward(u, delta, A, *_):
    return [torch.empty_like(u), A.new_empty(*u.shape[:2], 1, 2 * A.shape[1]), torch.empty_like(u)]


def idle_backward(u, delta, A, B, C, D, z, delta_bias, *_):
    return [torch.empty_like(tensor) for tensor in (u, delta, A, B, C, D, delta_bias, z)]


@contextmanager
def idle_gpu():
    """Yields the module bench."""
    sys.path.insert(0, str(ROOT / "patches/hooks"))
    sys.modules["selective_scan_cuda"] = SimpleNamespace(fwd=idle_forward, bwd=idle_backward)
    counter = count()
    with (
        patch.object(triton.compiler, "compile", IdleKernel),
        patch.object(triton.testing, "do_bench", lambda call, quantiles, **_: [call() and 1.0] * len(quantiles)),
        patch.object(
            torch.cuda,
            "memory_stats",
            lambda: {f"requested_bytes.all.{kind}": next(counter) for kind in ("current", "peak")},
        ),
        pretended(),
    ):
        import bench

        bench.CASE_SECONDS, bench.MIN_ROUNDS = 0, 1
        bench.interleaved = lambda timers, *_: {name: [timer()] for name, timer in timers.items()}
        bench.graphed = lambda step, tree: step
        bench.ProcessPoolExecutor = lambda *_: ThreadPoolExecutor(1)
        yield bench


if __name__ == "__main__":
    with idle_gpu() as bench:
        bench.main()
