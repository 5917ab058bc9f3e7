"""Carries a state through the summaries of a row's blocks, for states_at_edges of ops/state_summaries.py."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 256


@triton.jit(do_not_specialize=["ranks", "each", "lines", "width", "decays", "from_the_end"])
def _block_edges_kernel(summaries_ptr, edges_ptr, ranks, each, lines, width, decays, from_the_end, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    line, column, inside = places // width, places % width, places // width < lines
    decay_column = width + column % decays
    state = tl.zeros((BLOCK,), tl.float32)
    for step in range(ranks * each):
        block = tl.where(from_the_end != 0, ranks * each - 1 - step, step)
        slot = tl.where(block < ranks, block * each, (2 * ranks - 1 - block) * each + 1).to(tl.int64)
        tl.store(edges_ptr + (slot * lines + line) * width + column, state, mask=inside)
        summary_ptrs = summaries_ptr + (slot * lines + line) * (width + decays)
        decay = tl.load(summary_ptrs + decay_column, mask=inside)
        state = tl.where(decay == 0, 0.0, decay * state) + tl.load(summary_ptrs + column, mask=inside)


def block_edges(summaries: Tensor, width: int, from_the_end: bool) -> Tensor:
    ranks, each, lines, both = summaries.shape
    edges = summaries.new_empty(ranks, each, lines, width)
    with torch.cuda.device(summaries.device.index):
        _block_edges_kernel[(triton.cdiv(lines * width, BLOCK),)](
            summaries.contiguous(), edges, ranks, each, lines, width, both - width, int(from_the_end), BLOCK
        )
    return edges
