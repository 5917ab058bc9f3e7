"""An offset wraps because of a large stride, so tiny tensors with huge strides show it on any machine."""

import contextlib
import mmap
from types import SimpleNamespace

import pytest
import torch

from helpers.equality import assert_equal


def untouched(numel, dtype):
    """Zeros that cost nothing until they are written."""
    memory = mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


def spread(t, strides):
    """Copy t, giving the axis whose size is a key of `strides` that stride.

    The copy starts 2**32 elements in, so a wrapped offset finds zeros.
    """
    if t.dim() < 2:  # Some kernels take no stride for a vector
        return t.clone()
    layout, step = [], 1
    for size in reversed(t.shape):
        layout.insert(0, strides.get(size, step))
        step *= 1 if size in strides else size
    span = 2**32 + 1 + sum((size - 1) * stride for size, stride in zip(t.shape, layout))
    return untouched(span, t.dtype).as_strided(t.shape, layout, 2**32).copy_(t)


@contextlib.contextmanager
def new_buffers_through(place):
    """Within this, torch.empty, torch.zeros and their _like forms give place(zeros)."""

    def placing(zeros):
        return lambda *args, **kwargs: place(zeros(*args, **kwargs))

    with pytest.MonkeyPatch.context() as patch:
        for name, zeros in ("", torch.zeros), ("_like", torch.zeros_like):
            patch.setattr(torch, "empty" + name, placing(zeros))
            patch.setattr(torch, "zeros" + name, placing(zeros))
        yield patch


def assert_same_when_spread(run, inputs, strides):
    """Spread the inputs, and every buffer that the host code allocates. No bit of the results may change."""
    results = []
    for layout in {}, strides:
        with new_buffers_through(lambda t, layout=layout: spread(t, layout)):
            torch.manual_seed(0)
            results.append(run(SimpleNamespace(**{name: spread(t, layout) for name, t in inputs.items()})))
    assert_equal(results[1], results[0])
