"""Runs kernels as they run in a job that overlaps its work: beside another stream's matrix products."""

import contextlib
from unittest import mock

import torch
import triton
import triton.language as tl


@triton.jit
def _multiply(zeros_ptr, count):
    # The operands must take over 48 KiB. Only then does Triton ask for a multiprocessor's largest shared memory,
    # which leaves room for the kernel under test.
    rows, inner, columns = tl.arange(0, 64)[:, None], tl.arange(0, 128), tl.arange(0, 256)[None, :]
    a, b = tl.load(zeros_ptr + rows * 128 + inner[None, :]), tl.load(zeros_ptr + inner[:, None] * 256 + columns)
    acc = tl.zeros((64, 256), dtype=tl.float32)
    for _ in range(count):
        acc += tl.dot(a, b)
    tl.store(zeros_ptr + rows * 256 + columns, acc)


@contextlib.contextmanager
def busy_tensor_cores():
    """Within this, a Triton kernel with a product starts while each multiprocessor has a few milliseconds of others."""
    run, stream = triton.runtime.JITFunction.run, torch.cuda.Stream()
    zeros = torch.zeros(128 * 256, dtype=torch.float16, device="cuda")
    programs = torch.cuda.get_device_properties(zeros.device).multi_processor_count

    def run_beside_products(kernel, *args, warmup, **options):
        if "dot" in kernel.src and not warmup:
            run(kernel, *args, warmup=True, **options)._init_handles()  # Compiling and loading would outlast them
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                run(_multiply, zeros, 5000, grid=(programs,), warmup=False)
            torch.cuda._sleep(200_000)  # Cycles, for those to start first
        return run(kernel, *args, warmup=warmup, **options)

    with mock.patch.object(triton.runtime.JITFunction, "run", run_beside_products):
        yield
    torch.cuda.synchronize()
