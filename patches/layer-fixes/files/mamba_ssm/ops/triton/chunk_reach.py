"""The Mamba-2 kernels find a chunk with 64-bit offsets, and its elements with 32-bit ones."""

from __future__ import annotations

from torch import Tensor


def _fits(t: Tensor, chunk_size: int) -> bool:
    shape, stride = t.shape, t.stride()
    return shape[1] < 2**31 and min(shape[1], chunk_size) * stride[1] + shape[-1] * stride[-1] < 2**31


def with_near_chunks(chunk_size: int, *tensors: Tensor | None) -> list[Tensor | None]:
    """The tensors, but a copy of each in which one chunk spans 2**31 elements. A chunk lies along axes 1 and -1."""
    results = []
    for t in tensors:
        if t is not None and not _fits(t, chunk_size):
            t = t.contiguous()
            if t.shape[1] > 1 and not _fits(t, chunk_size):
                raise ValueError(
                    f"The scan takes fewer than 2**31 tokens a row and 2**31 elements a chunk, but got the shape "
                    f"{tuple(t.shape)} with chunks of {chunk_size}. Pass the sequence in pieces, or lower chunk_size."
                )
        results.append(t)
    return results
