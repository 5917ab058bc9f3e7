"""The two sums of ops/state_summaries.py for Mamba-1, where each channel has a decay for each element of its state."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from mamba_ssm.ops.triton.softplus import softplus

SETTING = {"BLOCK_T": 512, "num_warps": 1}
FORGOTTEN = tl.constexpr(-50.0)  # log2 of a decay past which tokens are left out. float32 rounds at -24.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load(ptr, tokens, stride_seqlen, mask):
    return tl.load(ptr + tokens * stride_seqlen, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _steps(delta_ptr, bias, counts_ptr, tokens, seqlen, stride_delta_seqlen):
    counts = tl.load(counts_ptr + tokens, mask=tokens < seqlen, other=0) != 0
    delta = _load(delta_ptr, tokens, stride_delta_seqlen, tokens < seqlen) + bias
    return tl.where(counts, tl.where(delta <= 20.0, softplus(delta), delta), 0.0), counts


@triton.jit
def _selective_summary_kernel(
    x_ptr, delta_ptr, bias_ptr, A_ptr, B_ptr, z_ptr, counts_ptr, added_ptr, decay_ptr,
    dim, dstate, seqlen,
    stride_x_batch, stride_x_dim, stride_x_seqlen,
    stride_delta_batch, stride_delta_dim, stride_delta_seqlen,
    stride_z_batch, stride_z_dim, stride_z_seqlen,
    OF_GRADIENT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """A program walks away from the stretch's edge, for one channel of one row, until its state has forgotten.

    The later elements of a state usually forget first, so it works only up to the last one that still remembers.
    """
    program, elements = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)
    row, d, in_state = program // dim, program % dim, elements < dstate
    A = tl.load(A_ptr + d * dstate + elements, mask=in_state, other=0.0) * LOG2_E
    bias = tl.load(bias_ptr + d)
    x_ptr += row * stride_x_batch + d * stride_x_dim
    z_ptr += row * stride_z_batch + d * stride_z_dim
    delta_ptr += row * stride_delta_batch + d * stride_delta_dim
    counts_ptr += row * seqlen

    added, walked = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((), tl.float32)
    tiles = tl.cdiv(seqlen, BLOCK_T)
    tile, remembering = tl.zeros((), tl.int32), dstate + tl.zeros((), tl.int32)
    while (tile < tiles) & (remembering > 0):
        tokens = (tile if OF_GRADIENT else tiles - 1 - tile).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
        steps, counts = _steps(delta_ptr, bias, counts_ptr, tokens, seqlen, stride_delta_seqlen)
        x = _load(x_ptr, tokens, stride_x_seqlen, tokens < seqlen)
        if OF_GRADIENT:
            z = _load(z_ptr, tokens, stride_z_seqlen, tokens < seqlen)
            x *= z * tl.sigmoid(z)
        else:  # A token's own step scales it, and the later ones decay it
            x *= steps
            steps, _ = _steps(delta_ptr, bias, counts_ptr, tokens + 1, seqlen, stride_delta_seqlen)
        x = tl.where(counts, x, 0.0)
        distance = walked + tl.cumsum(steps, axis=0, reverse=not OF_GRADIENT)
        for n in range(remembering):
            rate = tl.load(A_ptr + d * dstate + n) * LOG2_E
            B = _load(B_ptr + (row * dstate + n) * seqlen, tokens, 1, tokens < seqlen)
            added += tl.where(elements == n, tl.sum(tl.exp2(distance * rate) * x * B), 0.0)
        walked += tl.sum(steps)
        remembering = tl.max(tl.where((walked * A > FORGOTTEN) & in_state, elements + 1, 0))
        tile += 1

    if not OF_GRADIENT:
        first, _ = _steps(delta_ptr, bias, counts_ptr, tl.zeros((), tl.int64), seqlen, stride_delta_seqlen)
        walked += first
    tl.store(added_ptr + program * dstate + elements, added, mask=in_state)
    tl.store(decay_ptr + program * dstate + elements, tl.exp2(walked * A), mask=in_state)


def selective_summary(
    x: Tensor, delta: Tensor, bias: Tensor | None, A: Tensor, B: Tensor, z: Tensor | None, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum over the tokens that count and their decay, each (batch, dim, dstate).

    With the gate z it is the gradient's sum: x is then the output's gradient, and B is C.
    """
    (batch, dim, seqlen), dstate = x.shape, A.shape[1]
    added, decay = A.new_empty(batch, dim, dstate), A.new_empty(batch, dim, dstate)
    bias, gate = A.new_zeros(dim) if bias is None else bias.contiguous(), x if z is None else z
    B = torch.where(counts[:, None], B, 0).contiguous()
    with torch.cuda.device(x.device.index):
        _selective_summary_kernel[(batch * dim,)](
            *(x, delta, bias, A.contiguous(), B, gate, counts.contiguous().view(torch.int8), added, decay),
            *(dim, dstate, seqlen, *x.stride(), *delta.stride(), *gate.stride()),
            OF_GRADIENT=z is not None,
            BLOCK_N=triton.next_power_of_2(dstate),
            **SETTING,
        )
    return added, decay
