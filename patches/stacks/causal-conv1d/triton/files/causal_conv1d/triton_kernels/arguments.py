"""Checking and describing the tensors of a launch."""

from __future__ import annotations

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)


def check(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], x: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> None:
    """A kernel trusts the shapes that it is given. RuntimeError is what the extension raises."""
    if tensor is None:
        return
    if tensor.shape != shape:
        raise RuntimeError(f"causal_conv1d: {name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise RuntimeError(f"causal_conv1d: {name} must have one of the types {dtypes}, not {tensor.dtype}")
    if tensor.device != x.device:
        raise RuntimeError(f"causal_conv1d: {name} is on {tensor.device}, but x is on {x.device}")


def check_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[int, int, int, int]:
    """Returns batch, dim, seqlen and width."""
    if x.dim() != 3 or weight.dim() != 2 or weight.shape[1] == 0:
        raise RuntimeError(
            "causal_conv1d: x must be (batch, dim, seqlen) and weight (dim, width), "
            f"not {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    (batch, dim, seqlen), width = x.shape, weight.shape[1]
    check("x", x, x.shape, x)
    check("weight", weight, (dim, width), x)
    check("bias", bias, (dim,), x)
    return batch, dim, seqlen, width


def strides(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if tensor is None else tensor.stride()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def is_channel_last(x: Tensor) -> bool:
    return x.stride(1) == 1


def alignment(*tensors: Tensor) -> int:
    """8 if these tensors can be moved 8 channels at a time, else 1.

    Triton notices multiples of 16 by itself, but a projection's width is often a multiple of 8 alone.
    """
    aligned = all(is_channel_last(t) and t.shape[1] % 8 == t.stride(0) % 8 == t.stride(2) % 8 == 0 for t in tensors)
    return 8 if aligned else 1


def can_walk(x: Tensor, width: int) -> bool:
    return is_channel_last(x) and width <= 4


def tile(x: Tensor, *like_x: Tensor) -> dict[str, int]:
    """The block of x that one program takes. It is longest along the axis that is dense in memory."""
    if is_channel_last(x):
        return {"GROUP": 1, "BLOCK_T": 32, "BLOCK_C": 128, "num_warps": 4}
    grouped = all(t.stride(2) == 1 and t.shape[2] % 4 == t.stride(0) % 4 == t.stride(1) % 4 == 0 for t in (x, *like_x))
    if grouped and x.shape[2] > 256:
        return {"GROUP": 4, "BLOCK_T": 1024, "BLOCK_C": 1, "num_warps": 2}
    return {"GROUP": 1, "BLOCK_T": 256, "BLOCK_C": 1, "num_warps": 1}
