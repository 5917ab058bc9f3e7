"""number_documents() of utils/packing.py as one launch, for one_plan.py. PyTorch takes a dozen."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mamba_ssm.ops.triton.launcher import Buffer, Plan, jit_for_all_sizes
from mamba_ssm.ops.triton.self_check import checked
from mamba_ssm.utils.packing import number_documents


@triton.jit
def _later_unless_padding(earlier, later):
    return tl.where(later >= 0, later, earlier)


@jit_for_all_sizes("seq_idx_ptr")
def number_kernel(seq_idx_ptr, numbers_ptr, seqlen, BLOCK: tl.constexpr):
    """One row. `before` is the seq_idx of the last earlier token that is not padding, or negative if there is none."""
    row, within = tl.program_id(0).to(tl.int64) * seqlen, tl.arange(0, BLOCK)
    count, last = 0, tl.full((), -1, tl.int64)
    for start in range(0, seqlen, BLOCK):
        tokens = start + within
        own = tl.load(seq_idx_ptr + row + tokens, mask=tokens < seqlen, other=-1)
        before = tl.load(seq_idx_ptr + row + tokens - 1, mask=(tokens > 0) & (tokens < seqlen), other=-1)
        before = _later_unless_padding(last, tl.associative_scan(before, 0, _later_unless_padding).to(tl.int64))
        numbers = count + tl.cumsum(((own >= 0) & (before >= 0) & (own != before)).to(tl.int32), 0)
        tl.store(numbers_ptr + row + tokens, tl.where(own >= 0, numbers, ~numbers), mask=tokens < seqlen)
        count, last = tl.max(numbers), tl.sum(tl.where(within == BLOCK - 1, before, 0))


def _block(seqlen: int) -> int:
    return 32 if seqlen <= 128 else 2048


def _example(seq_idx: Buffer, **_: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Short runs of few numbers, so that they often come again, also across padding and from block to block."""
    seqlen = 3 * _block(seq_idx.shape[1]) + 5
    runs = torch.randint(-1, 3, (2, 12), generator=torch.Generator().manual_seed(0), dtype=seq_idx.dtype)
    small = runs[:, torch.arange(seqlen) * 12 // seqlen].contiguous()
    numbers = number_documents(small)
    assert numbers is not None
    return {"seq_idx": small, "numbers": torch.zeros_like(numbers)}, {"numbers": numbers}


@checked(_example)
def number(plan: Plan, seq_idx: Buffer, numbers: Buffer) -> None:
    """Both are contiguous."""
    batch, seqlen = seq_idx.shape
    plan.launch(
        number_kernel, grid=(batch,), seq_idx_ptr=seq_idx, numbers_ptr=numbers, seqlen=seqlen, BLOCK=_block(seqlen)
    )
