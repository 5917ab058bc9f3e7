"""Runs the examples on both sides of each edge, and prints what happened as JSON. Needs TRITON_INTERPRET=1."""

import json
import math
import mmap

import cdist_backward
import torch
import triton.language as tl
import two_pass_attention as attention
from triton.runtime import interpreter

MAP_NORESERVE = 0x4000
builder = interpreter.interpreter_builder


def empty(shape, dtype=torch.float32, device=None):
    """Untouched pages cost nothing. There is room before the tensor for a wrapped offset to land in."""
    margin = 2**31 + 2**20
    pages = mmap.mmap(-1, (margin + math.prod(shape)) * dtype.itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype)[margin:].view(shape)


def stray_stores(run):
    """Run only two late programs of each grid, and count the lanes that store outside every tensor."""
    tensors, addresses = [], []
    store = builder.create_masked_store

    def tracked(*args, **kwargs):
        tensors.append(empty(*args, **kwargs))
        return tensors[-1]

    def traced(pointers, value, mask, *rest):
        addresses.extend(pointers.data[mask.data].tolist())
        store(pointers, value, mask, *rest)

    builder.create_masked_store = traced
    call = interpreter.GridExecutor.__call__

    def late_programs(executor, *args, **kwargs):
        grid, executor.grid = (*executor.grid, 1, 1)[:3], (2,)
        chosen = [tuple(size * 3 // 4 for size in grid), tuple(size - 1 for size in grid)]
        builder.set_grid_dim = lambda *_: setattr(builder, "grid_dim", grid)
        builder.set_grid_idx = lambda number, *_: setattr(builder, "grid_idx", chosen[number])
        call(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = late_programs
    run(tracked)
    interpreter.GridExecutor.__call__ = call
    del builder.create_masked_store, builder.set_grid_dim, builder.set_grid_idx
    return sum(not any(0 <= address - t.data_ptr() < t.nbytes for t in tensors) for address in addresses)


def even_attention(value):
    """128 keys of equal weight and equal value, so that the true result is that value."""
    q, k = torch.zeros(1, 16, dtype=torch.float16), torch.zeros(128, 16, dtype=torch.float16)
    v = torch.full_like(k, value)
    return {
        "two_pass": attention.two_pass_attention(q, k, v, 1)[0].max().item(),
        "repaired": attention.two_pass_attention(q, k, v, 1, repaired=True)[0].max().item(),
        "one_pass": attention.one_pass_attention(q, k, v).max().item(),
    }


def partials(queries, repaired):
    q, k = empty((64 * queries, 128), torch.float16), torch.zeros(32, 128, dtype=torch.float16)
    return stray_stores(lambda tracked: attention.two_pass_attention(q, k, k, 32, repaired, tracked))


def cdist(batch, rows, columns, index_type):
    x, grad = empty((batch, rows, columns)), empty((batch, rows, rows))
    return stray_stores(lambda tracked: cdist_backward.backward_parts(grad, x, x, index_type, tracked))


def cdist_error():
    x1, x2 = torch.randn(2, 2, 5, 3, generator=torch.Generator().manual_seed(0)).unbind()
    grad = torch.arange(50.0).view(2, 5, 5)
    expected = torch.autograd.grad(torch.cdist(x1.requires_grad_(), x2, p=1), x1, grad)[0]
    return (cdist_backward.backward_parts(grad, x1.detach(), x2, tl.int32).sum(1) - expected).abs().max().item()


CDIST = [(2, 8191, 32), (2, 8192, 32), (31, 8192, 1), (32, 8192, 1)]
print(
    json.dumps(
        {
            "narrowing": [even_attention(511), even_attention(512)],
            "partials": [partials(8192, False), partials(8193, False), partials(8193, True)],
            "cdist": [cdist(*shape, tl.int32) for shape in CDIST],
            "cdist_repaired": [cdist(*shape, tl.int64) for shape in CDIST],
            "cdist_error": cdist_error(),
        }
    )
)
