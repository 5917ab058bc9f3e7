from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from causal_conv1d.triton_kernels.arguments import INTEGERS, check, check_convolution, contiguous
from causal_conv1d.triton_kernels.blocks import load_bias, load_weight, locate, silu

BLOCK_C = 128


@triton.jit(do_not_specialize=["seqlen", "state_len"])
def _causal_conv1d_update_kernel(
    x_ptr,
    state_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    cache_seqlens_ptr,
    state_indices_ptr,
    dim,
    seqlen,
    state_len,
    stride_x_batch,
    stride_x_dim,
    stride_x_seqlen,
    stride_state_batch,
    stride_state_dim,
    stride_state_seqlen,
    stride_out_batch,
    stride_out_dim,
    stride_out_seqlen,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_S: tl.constexpr,
):
    row, _, c = locate(dim, 1, BLOCK_C)
    in_dim = c < dim
    state_row = row
    if state_indices_ptr is not None:
        state_row = tl.load(state_indices_ptr + row).to(tl.int64)
    live = in_dim & (state_row >= 0)  # A negative index marks padding
    x_ptrs = x_ptr + row * stride_x_batch + c * stride_x_dim
    state_ptrs = state_ptr + state_row * stride_state_batch + c * stride_state_dim
    out_ptrs = out_ptr + row * stride_out_batch + c * stride_out_dim
    # The state's newest token is in the slot before `head`.
    head = state_len
    if cache_seqlens_ptr is not None:
        head = tl.load(cache_seqlens_ptr + row).to(tl.int64) % state_len + state_len

    bias = load_bias(bias_ptr, c, in_dim)
    for token in range(seqlen):
        t = tl.cast(token, tl.int64)
        out = bias
        for lag in tl.static_range(WIDTH - 1, -1, -1):
            x = tl.load(x_ptrs + (t - lag) * stride_x_seqlen, mask=live & (t >= lag), other=0.0).to(tl.float32)
            if lag > 0:
                slot = head + t - lag
                if cache_seqlens_ptr is not None:
                    slot %= state_len
                x += tl.load(state_ptrs + slot * stride_state_seqlen, mask=live & (t < lag), other=0.0).to(tl.float32)
            out += load_weight(weight_ptr, c, in_dim, lag, WIDTH) * x
        if SILU:
            out = silu(out)
        tl.store(out_ptrs + t * stride_out_seqlen, tl.where(live, out, 0.0), mask=in_dim)

    # The barriers keep one thread from overwriting a slot that another has yet to read.
    x_ptrs, state_ptrs, live = x_ptrs[:, None], state_ptrs[:, None], live[:, None]
    if cache_seqlens_ptr is not None:
        tl.debug_barrier()
        for first_token in range(tl.maximum(seqlen - state_len, 0), seqlen, BLOCK_S):
            tokens = tl.cast(first_token, tl.int64) + tl.arange(0, BLOCK_S)[None, :]
            new = tl.load(x_ptrs + tokens * stride_x_seqlen, mask=live & (tokens < seqlen))
            tl.store(state_ptrs + (head + tokens) % state_len * stride_state_seqlen, new, mask=live & (tokens < seqlen))
    else:
        for first_slot in range(0, state_len, BLOCK_S):
            slots = tl.cast(first_slot, tl.int64) + tl.arange(0, BLOCK_S)[None, :]
            tokens = slots + seqlen - state_len
            old = tl.load(state_ptrs + (slots + seqlen) * stride_state_seqlen, mask=live & (tokens < 0))
            new = tl.load(x_ptrs + tokens * stride_x_seqlen, mask=live & (tokens >= 0) & (tokens < seqlen))
            shifted = tl.where(tokens < 0, old, new.to(old.dtype))
            tl.debug_barrier()
            tl.store(state_ptrs + slots * stride_state_seqlen, shifted, mask=live & (slots < state_len))


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> None:
    batch, dim, seqlen, width = check_convolution(x, weight, bias)
    state_len = conv_state.shape[-1]
    check("conv_state", conv_state, (batch if conv_state_indices is None else len(conv_state), dim, state_len), x)
    check("out", out, x.shape, x)
    check("cache_seqlens", cache_seqlens, (batch,), x, INTEGERS)
    check("conv_state_indices", conv_state_indices, (batch,), x, INTEGERS)
    if state_len < width - 1:
        raise RuntimeError(f"causal_conv1d: conv_state must hold at least {width - 1} tokens, not {state_len}")
    if x.numel() > 0:
        with torch.cuda.device_of(x):
            _causal_conv1d_update_kernel[(batch * triton.cdiv(dim, BLOCK_C),)](
                x,
                conv_state,
                weight.contiguous(),
                contiguous(bias),
                out,
                contiguous(cache_seqlens),
                contiguous(conv_state_indices),
                dim,
                seqlen,
                state_len,
                *x.stride(),
                *conv_state.stride(),
                *out.stride(),
                WIDTH=width,
                SILU=silu_activation,
                BLOCK_C=BLOCK_C,
                BLOCK_S=4,
            )
