"""Mamba-1's cases for bench.py. Stock needs its CUDA extension for them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Step = Callable[[Any], object]


def scan(batch: int, dim: int, seqlen: int, dstate: int = 16, dtype: torch.dtype = torch.bfloat16) -> Step:
    """Forward and backward, as Mamba calls it: with a gate, and with the channels as the outermost axis in memory."""
    u, delta, z, dout = (torch.randn(dim, batch, seqlen, device="cuda", dtype=dtype).transpose(0, 1) for _ in range(4))
    B, C = (torch.randn(batch, dstate, seqlen, device="cuda", dtype=dtype) for _ in range(2))
    A = -torch.arange(1.0, dstate + 1, device="cuda").repeat(dim, 1)
    D, delta_bias = (torch.randn(dim, device="cuda") + shift for shift in (0, -4))
    inputs = [tensor.requires_grad_() for tensor in (u, delta, A, B, C, D, z, delta_bias)]
    return lambda tree: torch.autograd.grad(tree.mamba1.selective_scan_fn(*inputs, delta_softplus=True), inputs, dout)


CASES: dict[str, Callable[[], Step]] = {
    f"Mamba-1 scan fwd+bwd, {name}": case
    for name, case in {
        "8 x 5,120 x 2,048": partial(scan, 8, 5120, 2048),
        "1 x 8,192 x 32,768": partial(scan, 1, 8192, 32768),
        "128 x 768 x 192": partial(scan, 128, 768, 192),
        "1 x 512 x 262,144": partial(scan, 1, 512, 262144),
        "8 x 1,536 x 2,048": partial(scan, 8, 1536, 2048),
        "128 x 768 x 197": partial(scan, 128, 768, 197),
        "4 x 4,096 x 4,096, fp16": partial(scan, 4, 4096, 4096, dtype=torch.float16),
        "4 x 4,096 x 4,096, fp32": partial(scan, 4, 4096, 4096, dtype=torch.float32),
    }.items()
}
