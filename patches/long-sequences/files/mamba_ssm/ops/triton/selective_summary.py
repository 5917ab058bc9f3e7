"""The two sums of ops/state_summaries.py for Mamba-1, where each channel has a decay for each element of its state."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from mamba_ssm.ops.triton.softplus import softplus

SETTING = {"BLOCK_D": 2, "BLOCK_N": 16, "BLOCK_T": 64, "num_warps": 1}
FORGOTTEN = tl.constexpr(-50.0)  # log2 of a decay past which tokens are left out. float32 rounds at -24.


@triton.jit
def _steps(delta_ptrs, bias, counts_ptr, tokens, seqlen, stride_delta_seqlen, in_dim):
    counts = tl.load(counts_ptr + tokens, mask=(tokens >= 0) & (tokens < seqlen), other=0) != 0
    mask = in_dim[:, None] & counts[None, :]
    delta = tl.load(delta_ptrs[:, None] + tokens[None, :] * stride_delta_seqlen, mask=mask, other=0.0)
    delta = delta.to(tl.float32) + bias[:, None]
    return tl.where(mask, tl.where(delta <= 20.0, softplus(delta), delta), 0.0), counts


@triton.jit
def _selective_summary_kernel(
    x_ptr, delta_ptr, bias_ptr, A_ptr, B_ptr, z_ptr, counts_ptr, added_ptr, decay_ptr,
    dim, dstate, seqlen,
    stride_x_batch, stride_x_dim, stride_x_seqlen,
    stride_delta_batch, stride_delta_dim, stride_delta_seqlen,
    stride_B_batch, stride_B_dstate, stride_B_seqlen,
    stride_z_batch, stride_z_dim, stride_z_seqlen,
    OF_GRADIENT: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """A program walks away from the stretch's edge, for a few channels of one row, until all have forgotten."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(dim, BLOCK_D)
    row = program // blocks
    d = (program % blocks) * BLOCK_D + tl.arange(0, BLOCK_D)
    n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_dim, in_state = d < dim, n < dstate
    in_both = in_dim[:, None] & in_state[None, :]
    A = tl.load(A_ptr + d[:, None] * dstate + n[None, :], mask=in_both, other=0.0) * 1.4426950408889634  # log2(e)
    bias = tl.load(bias_ptr + d, mask=in_dim, other=0.0)
    x_ptrs = x_ptr + row * stride_x_batch + d * stride_x_dim
    z_ptrs = z_ptr + row * stride_z_batch + d * stride_z_dim
    delta_ptrs = delta_ptr + row * stride_delta_batch + d * stride_delta_dim
    B_ptrs = B_ptr + row * stride_B_batch + n * stride_B_dstate
    counts_ptr += row * seqlen

    terms = tl.zeros((BLOCK_D, BLOCK_N, BLOCK_T), tl.float32)
    walked = tl.zeros((BLOCK_D,), tl.float32)
    slowest = tl.max(tl.where(in_state[None, :], A, -float("inf")), axis=1)
    tiles = tl.cdiv(seqlen, BLOCK_T)
    tile = 0
    while (tile < tiles) & (tl.max(tl.where(in_dim, walked * slowest, -float("inf"))) > FORGOTTEN):
        tokens = (tile if OF_GRADIENT else tiles - 1 - tile) * BLOCK_T + tl.arange(0, BLOCK_T).to(tl.int64)
        steps, counts = _steps(delta_ptrs, bias, counts_ptr, tokens, seqlen, stride_delta_seqlen, in_dim)
        mask = in_dim[:, None] & counts[None, :]
        x = tl.load(x_ptrs[:, None] + tokens[None, :] * stride_x_seqlen, mask=mask, other=0.0).to(tl.float32)
        if OF_GRADIENT:
            z = tl.load(z_ptrs[:, None] + tokens[None, :] * stride_z_seqlen, mask=mask, other=0.0).to(tl.float32)
            x *= z * tl.sigmoid(z)
        else:  # A token's own step scales it, and the later ones decay it
            x *= steps
            steps, _ = _steps(delta_ptrs, bias, counts_ptr, tokens + 1, seqlen, stride_delta_seqlen, in_dim)
        distance = walked[:, None] + tl.cumsum(steps, axis=1, reverse=not OF_GRADIENT)
        walked += tl.sum(steps, axis=1)
        B_mask = in_state[:, None] & counts[None, :]
        B = tl.load(B_ptrs[:, None] + tokens[None, :] * stride_B_seqlen, mask=B_mask, other=0.0).to(tl.float32)
        terms += tl.exp2(distance[:, None, :] * A[:, :, None]) * x[:, None, :] * B[None, :, :]
        tile += 1

    if not OF_GRADIENT:
        first, _ = _steps(delta_ptrs, bias, counts_ptr, tl.arange(0, 1), seqlen, stride_delta_seqlen, in_dim)
        walked += tl.sum(first, axis=1)
    places = (row * dim + d[:, None]) * dstate + n[None, :]
    tl.store(added_ptr + places, tl.sum(terms, axis=2), mask=in_both)
    tl.store(decay_ptr + places, tl.exp2(walked[:, None] * A), mask=in_both)


def selective_summary(
    x: Tensor, delta: Tensor, bias: Tensor | None, A: Tensor, B: Tensor, z: Tensor | None, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum over the tokens that count and their decay, each (batch, dim, dstate).

    With the gate z it is the gradient's sum: x is then the output's gradient, and B is C.
    """
    (batch, dim, seqlen), dstate = x.shape, A.shape[1]
    added, decay = A.new_empty(batch, dim, dstate), A.new_empty(batch, dim, dstate)
    bias, gate = A.new_zeros(dim) if bias is None else bias.contiguous(), x if z is None else z
    grid = batch * triton.cdiv(dim, SETTING["BLOCK_D"]), triton.cdiv(dstate, SETTING["BLOCK_N"])
    with torch.cuda.device(x.device.index):
        _selective_summary_kernel[grid](
            *(x, delta, bias, A.contiguous(), B, gate, counts.contiguous().view(torch.int8), added, decay),
            *(dim, dstate, seqlen, *x.stride(), *delta.stride(), *B.stride(), *gate.stride()),
            OF_GRADIENT=z is not None,
            **SETTING,
        )
    return added, decay
