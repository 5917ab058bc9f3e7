"""A Triton model of the index arithmetic in PyTorch's CUDA backward of cdist, which wrapped in two ways.

For inputs of (batch, rows, columns), each pair of rows writes its part of the gradient to a buffer of
(batch, rows, rows, columns). The size of one batch entry in that buffer can pass 32 bits, and so can the number of a
pair. PyTorch was wrong at (2, 8192, 32) and (32, 8192, 1), and right at (2, 8191, 32) and (31, 8192, 1).

    patchstack audit examples/cdist_backward.py:stock --set batch=2 --set columns=32 --find rows=1:20000
    patchstack audit examples/cdist_backward.py:stock --set rows=8192 --set columns=1 --find batch=1:100
"""

import torch
import triton
import triton.language as tl

PAIRS = tl.constexpr(16)  # For each program.


@triton.jit
def backward_kernel(Buffer, Grad, X1, X2, rows, columns, count, COLUMNS: tl.constexpr, INDEX: tl.constexpr):
    """For the Manhattan distance. INDEX is the type that the original gave its `int`s."""
    program = tl.program_id(1).to(INDEX) * tl.num_programs(2) + tl.program_id(2)
    pair = program * PAIRS + tl.arange(0, PAIRS)[:, None]  # The grid is rounded up, so this runs past `count`.
    column = tl.arange(0, COLUMNS)[None, :]
    live = (pair < count) & (column < columns)
    rows = tl.cast(rows, tl.int64)
    entry, i, j = pair // (rows * rows), pair // rows % rows, pair % rows
    entry_size = (rows * rows * columns).to(INDEX)
    a = tl.load(X1 + (entry * rows + i) * columns + column, mask=live)
    b = tl.load(X2 + (entry * rows + j) * columns + column, mask=live)
    grad = tl.load(Grad + pair, mask=pair < count)
    part = tl.where(a > b, grad, tl.where(a < b, -grad, 0.0))
    tl.store(Buffer + entry.to(INDEX) * entry_size + (j * rows + i) * columns + column, part, mask=live)


def backward_parts(grad, x1, x2, index_type, empty=torch.empty):
    """The buffer, whose sum over axis 1 is the gradient of x1."""
    batch, rows, columns = x1.shape
    buffer = empty((batch, rows, rows, columns), dtype=x1.dtype, device=x1.device)
    programs = triton.cdiv(grad.numel(), PAIRS.value)
    outer = triton.cdiv(programs, 65535)
    grid = 1, outer, triton.cdiv(programs, outer)
    backward_kernel[grid](
        buffer, grad, x1, x2, rows, columns, grad.numel(), triton.next_power_of_2(columns), index_type
    )
    return buffer


def stock(batch, rows, columns, index_type=tl.int32):
    x = torch.empty(batch, rows, columns, device="meta")
    backward_parts(torch.empty(batch, rows, rows, device="meta"), x, x, index_type)


def repaired(batch, rows, columns):
    stock(batch, rows, columns, tl.int64)
