"""Errors for the MIMO calls that would otherwise touch memory that is not theirs."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from mamba_ssm.utils.packing import may_read

# After release 2.3.2, the heads' gradients are summed by a kernel with 32-bit offsets
SUMS_HEADS_IN_32_BITS = Path(__file__).with_name("grouped_head_reduction.py").exists()


def check_cu_seqlens(cu_seqlens: Tensor | None, seqlen: int, return_state: bool) -> None:
    if cu_seqlens is None or not may_read(cu_seqlens):
        return
    edges = cu_seqlens.tolist()
    first, last = edges[0], edges[-1]
    if (first, last) != (0, seqlen):
        raise ValueError(
            f"cu_seqlens marks the tokens from {first} to {last} of {seqlen}, and the MIMO kernels would leave the "
            "others' outputs and gradients unwritten. Mark the padding as a sequence too."
        )
    if return_state and len(set(edges)) < len(edges):
        raise ValueError("cu_seqlens has an empty sequence, which would get its neighbour's state. Leave it out.")


def check_gradient_size(Q: Tensor, _K: Tensor, V: Tensor) -> None:
    batch, seqlen, rank, _, state = Q.shape
    per_token = rank * V.shape[2] * state
    if SUMS_HEADS_IN_32_BITS and batch * seqlen * per_token > 2**31:
        raise NotImplementedError(
            f"At these widths the MIMO backward pass is right for {2**31 // per_token:,} tokens, and this batch has "
            f"{batch * seqlen:,}. Make it smaller, or install release 2.3.2, which sums these gradients in PyTorch."
        )
