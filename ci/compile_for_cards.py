"""Compile the patched tree's own kernels for cards that are not here, with the Triton that is on the path.

The real host code runs on CPU tensors, with a driver that only notes the launches. So nothing is computed, and each
kernel's check passes unseen. A case fails if it falls back, if its check would try other kernels than the call runs,
or if the remembered launches of a second call differ from the first's.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from patchstack.engine.replay import replaying
from patchstack.stack import store


class Card(NamedTuple):
    shared_memory: int  # The most that one program can have
    multiprocessors: int


CARDS = {80: Card(166912, 108), 86: Card(101376, 82), 90: Card(232448, 132), 100: Card(232448, 148)}


class Noted(NamedTuple):
    kernel: str
    hash: str
    grid: tuple[int, ...]
    arguments: int
    in_check: bool


@contextlib.contextmanager
def pretending(architecture: int) -> Iterator[list[Noted]]:
    """Gives the list to which each launch is added."""
    card, launches = CARDS[architecture], []

    def launcher(source: Any, metadata: Any) -> Callable[..., None]:
        def note(*arguments: Any) -> None:
            in_check = threading.current_thread() is not threading.main_thread()
            launches.append(Noted(metadata.name, metadata.hash, arguments[:3], len(arguments), in_check))

        return note

    utils = SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": card.shared_memory},
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda _: None,
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_benchmarker=lambda: None,
        launcher_cls=launcher,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    properties = SimpleNamespace(
        name=f"no real sm_{architecture}", major=architecture // 10, multi_processor_count=card.multiprocessors
    )
    for name in [name for name in sys.modules if name.startswith("mamba_ssm.")]:  # They remember the last card
        if not name.endswith("custom_ops"):
            del sys.modules[name]
    with (
        mock.patch.multiple(torch.cuda, device=contextlib.nullcontext, get_device_properties=lambda _: properties),
        mock.patch.multiple(
            "mamba_ssm.ops.triton.self_check",
            _close=lambda *_: True,
            _load=lambda key: None,
            _save=lambda key, verdict: verdict,
        ),
    ):
        yield launches


def leaf(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def scan(dtype: torch.dtype, dstate: int = 128, everything: bool = False) -> None:
    """Long enough to be cut into segments, with so few heads."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    seqlen = 8192 - everything
    x, b, a = leaf(1, seqlen, 8, 64, dtype=dtype), leaf(1, seqlen, 1, dstate, dtype=dtype), leaf(8, dtype=torch.float32)
    call = partial(mamba_chunk_scan_combined, x, leaf(1, seqlen, 8, dtype=dtype), a, b, b, 256, D=a, dt_bias=a)
    if everything:
        edges = torch.tensor([0, 100, seqlen], dtype=torch.int32)
        call = partial(call, z=x, initial_states=leaf(1, 8, 64, dstate), cu_seqlens=edges)
        call(dt_softplus=True, return_varlen_states=True)
    call(dt_softplus=True).backward(x.detach())


def layer(packed: bool = False) -> None:
    """The convolution and the gated norm, around the kernels of the case "scan"."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_split_conv1d_scan_combined

    a, conv_dim = leaf(8, dtype=torch.float32), 8 * 64 + 2 * 128
    inputs = leaf(1, 8192, 8 * 64 + conv_dim + 8), leaf(conv_dim, 4), leaf(conv_dim), a, a, a
    options = {"rmsnorm_weight": leaf(8 * 64), "headdim": 64, "norm_before_gate": False}
    seq_idx = torch.zeros(1, 8192, dtype=torch.int32) if packed else None
    out = mamba_split_conv1d_scan_combined(*inputs, 256, seq_idx=seq_idx, **options)
    out.backward(out.detach())


def mamba1(dtype: torch.dtype, everything: bool = False) -> None:
    """Cut into segments too."""
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    seqlen = 8192 - everything
    u, b, d = leaf(1, 64, seqlen, dtype=dtype), leaf(1, 16, seqlen, dtype=dtype), leaf(64, dtype=torch.float32)
    options = {"seq_idx": torch.zeros(1, seqlen, dtype=torch.int32), "initial_states": leaf(1, 64, 16)}
    with mock.patch("mamba_ssm.ops.triton.selective_scan.serves", return_value=True):  # It leaves the CPU to PyTorch
        out = selective_scan_fn(u, u, leaf(64, 16), b, b, d, u, d, True, **options if everything else {})
        out.backward(u.detach())


CASES: dict[str, Callable[[], None]] = {
    "scan": partial(scan, torch.bfloat16),
    "layer": layer,
    "layer-packed": partial(layer, packed=True),
    "scan-options": partial(scan, torch.bfloat16, everything=True),
    "scan-fp16": partial(scan, torch.float16),
    "scan-fp32": partial(scan, torch.float32, everything=True),
    "scan-state-256": partial(scan, torch.bfloat16, 256),
    "mamba1": partial(mamba1, torch.bfloat16),
    "mamba1-options": partial(mamba1, torch.float32, everything=True),
}


def faults(architecture: int, case: Callable[[], None]) -> list[str]:
    with pretending(architecture) as launches, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        case()
        first, checked = [n for n in launches if not n.in_check], {n.hash for n in launches if n.in_check}
        launches.clear()
        with mock.patch.object(triton.JITFunction, "run", side_effect=LookupError), contextlib.suppress(LookupError):
            case()
    found = [str(warning.message) for warning in said if "fast scan" in str(warning.message)]
    found += [f"{launch.kernel} runs unchecked" for launch in first if launch.hash not in checked]
    return found + ["the second call's launches differ"] * (launches != first)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", type=int, action="append", choices=CARDS, help="default: all")
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--tree", type=Path, help="a patched checkout; default: the bundled stack, on its base")
    args = parser.parse_args()
    os.environ.update(MAMBA_FAST_SCAN="1", TRITON_INTERPRET="0")
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        if args.tree is None:
            stack = store.load(Path(__file__).resolve().parents[1] / store.FOLDER)
            with replaying(stack) as replay:
                replay.objects.extract(replay.apply(stack.manifest.base_pin).tree, Path(folder))
        sys.modules["mamba_ssm"] = ModuleType("mamba_ssm")  # Without its __init__.py, which imports the models
        sys.modules["mamba_ssm"].__path__ = [str(Path(args.tree or folder, "mamba_ssm"))]
        for architecture in args.card or CARDS:
            for name in args.case or CASES:
                found = faults(architecture, CASES[name])
                failed |= bool(found)
                print(f"Triton {triton.__version__}, sm_{architecture}, {name}: {'; '.join(found) or 'ok'}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
