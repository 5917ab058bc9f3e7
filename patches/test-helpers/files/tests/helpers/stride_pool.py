"""For kernels that choose their index type and grid at each launch."""

import contextlib

import pytest
import torch
import triton.language as tl
from triton.runtime import KernelInterface

from helpers import INTERPRET
from helpers.autotuning import autotuners
from helpers.devices import stand_in_for_gpu
from helpers.gpu_memory import reserve
from helpers.huge_strides import new_buffers_through, untouched
from helpers.importing import load

POOL_BYTES = 11 << 30


@pytest.fixture(params=["interpreter", "gpu"])
def pool(request, monkeypatch):
    """Memory for tensors with huge strides, for the kernels in the test module's `ops`. Few pages are touched."""
    torch.manual_seed(0)
    for kernel in autotuners():
        monkeypatch.setattr(kernel, "configs", kernel.configs[:1])
    if request.param == "gpu":
        reserve(12)
        return torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda")
    if not INTERPRET:
        pytest.skip("needs TRITON_INTERPRET=1")
    stand_in_for_gpu(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    for name in "cos", "sin", "tanh", "sech2":  # The interpreter cannot run PTX, and any function will do
        monkeypatch.setattr(request.module.ops, name + "_approx", lambda x: tl.cos(x), raising=False)
    return untouched(2 * POOL_BYTES, torch.uint8)[POOL_BYTES:]


def assert_same_in_pool(pool, run, inputs, axis, size, stride):
    """Give `stride` to each input and buffer that has `size` on `axis`. No bit of the results may change."""
    results = []
    for step in 2**22, stride:
        starts = iter(range(0, 2**22, 2**16))

        def place(t, step=step, starts=starts):
            if t.dim() < 2 or t.shape[axis : axis + 1] != (size,):
                return t.to(pool.device, copy=True)
            strides = list(t.select(axis, 0).clone(memory_format=torch.contiguous_format).stride())
            strides.insert(axis, step)
            return pool[next(starts) :].view(t.dtype).as_strided(t.shape, strides).copy_(t)

        with new_buffers_through(place) as patch:
            patch.setattr(torch.Tensor, "is_contiguous", lambda *_, **__: True)
            outputs = run(**{name: place(t) for name, t in inputs.items()})
        results.append([t.clone() for t in outputs if t is not None])
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)


def assert_same_past_grid_limit(pool, run, inputs):
    """Make 2 the limit of the grid's later axes. Every launch must keep to it, and no bit of the results may change."""
    inputs = {name: t.to(pool.device) for name, t in inputs.items()}
    grids, launch = [], KernelInterface.__getitem__
    with new_buffers_through(lambda t: t) as patch:
        expected = run(**inputs)
        with contextlib.suppress(ImportError):  # Without it the launches below show the fault
            patch.setattr(load("ops.triton.indexing"), "GRID_LIMIT", 2)
        patch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: grids.append(grid) or launch(kernel, grid))
        torch.testing.assert_close(run(**inputs), expected, rtol=0, atol=0)
    assert max(max((grid({"CHUNK_SIZE": 32}) if callable(grid) else grid)[1:]) for grid in grids) <= 2


def assert_long_batch_ends_right(run, inputs):
    """At a batch of 65537, which CUDA allows on the grid's first axis only."""
    inputs = {name: t.cuda() for name, t in inputs.items()}
    last = {name: t[-2:] if len(t) == 65537 else t for name, t in inputs.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", torch.zeros)
        pairs = [(a[-2:], b) for a, b in zip(run(**inputs), run(**last)) if a is not None and len(a) == 65537]
    assert pairs
    torch.testing.assert_close(*zip(*pairs), rtol=0, atol=0)
