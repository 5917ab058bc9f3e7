from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from causal_conv1d.triton_kernels.arguments import (
    INTEGERS,
    alignment,
    can_walk,
    check,
    check_convolution,
    contiguous,
    strides,
    tile,
)
from causal_conv1d.triton_kernels.blocks import (
    convolve,
    load_bias,
    load_inputs,
    load_seq_idx,
    load_tokens,
    load_weight,
    locate,
    multiple,
    pointers,
    row_bounds,
    silu,
    state_pointers,
)

WALK = {"BLOCK_C": 256, "STEPS": 8, "STAGES": 3, "num_warps": 1}
CHUNK_LEN = 32
VARYING = ["seqlen", "nchunks", "chunk_len", "stride_x_batch", "stride_out_batch"]


@triton.jit(do_not_specialize=VARYING)
def _causal_conv1d_fwd_walk_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    seq_idx_ptr,
    init_ptr,
    out_ptr,
    dim,
    seqlen,
    nchunks,
    chunk_len,
    stride_x_batch,
    stride_x_dim,
    stride_x_seqlen,
    stride_init_batch,
    stride_init_dim,
    stride_init_seqlen,
    stride_out_batch,
    stride_out_dim,
    stride_out_seqlen,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
):
    row, chunk, c = locate(dim, nchunks, BLOCK_C)
    in_dim = c < multiple(dim, ALIGN)
    start = chunk * chunk_len
    first, end = row_bounds(start, seqlen, 1)
    x_ptrs = pointers(x_ptr, row, c, start, stride_x_batch, stride_x_dim, stride_x_seqlen, ALIGN, 1)
    out_ptrs = pointers(out_ptr, row, c, start, stride_out_batch, stride_out_dim, stride_out_seqlen, ALIGN, 1)
    if init_ptr is not None:
        init_ptr = state_pointers(
            init_ptr, row, c, start, stride_init_batch, stride_init_dim, stride_init_seqlen, WIDTH
        )
    if seq_idx_ptr is not None:
        seq_idx_ptr += row * seqlen + start
    stride_x, stride_init = multiple(stride_x_seqlen, ALIGN), multiple(stride_init_seqlen, 1)
    stride_out = multiple(stride_out_seqlen, ALIGN)

    bias = load_bias(bias_ptr, c, in_dim)
    w0, w1 = load_weight(weight_ptr, c, in_dim, 0, WIDTH), load_weight(weight_ptr, c, in_dim, 1, WIDTH)
    w2, w3 = load_weight(weight_ptr, c, in_dim, 2, WIDTH), load_weight(weight_ptr, c, in_dim, 3, WIDTH)
    x1 = load_inputs(x_ptrs, stride_x, init_ptr, stride_init, -1, first, end, in_dim, WIDTH)
    x2 = load_inputs(x_ptrs, stride_x, init_ptr, stride_init, -2, first, end, in_dim, WIDTH)
    x3 = load_inputs(x_ptrs, stride_x, init_ptr, stride_init, -3, first, end, in_dim, WIDTH)
    seq1 = load_seq_idx(seq_idx_ptr, -1, first, end)
    seq2 = load_seq_idx(seq_idx_ptr, -2, first, end)
    seq3 = load_seq_idx(seq_idx_ptr, -3, first, end)

    length = tl.minimum(chunk_len, end)
    for t0 in tl.range(0, length, STEPS, num_stages=STAGES):
        for step in tl.static_range(STEPS):
            t = t0 + step
            x0 = load_tokens(x_ptrs, stride_x, t, first, end, in_dim)
            seq0 = load_seq_idx(seq_idx_ptr, t, first, end)
            out = tl.where((seq3 == seq0) & (WIDTH > 3), bias + w3 * x3, bias)
            out = tl.where((seq2 == seq0) & (WIDTH > 2), out + w2 * x2, out)
            out = tl.where((seq1 == seq0) & (WIDTH > 1), out + w1 * x1, out)
            out += w0 * x0
            if SILU:
                out = silu(out)
            tl.store(out_ptrs + t * stride_out, tl.where(seq0 >= 0, out, 0.0), mask=(t < length) & in_dim)
            x1, x2, x3 = x0, x1, x2
            seq1, seq2, seq3 = seq0, seq1, seq2


@triton.jit(do_not_specialize=VARYING)
def _causal_conv1d_fwd_tile_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    seq_idx_ptr,
    init_ptr,
    out_ptr,
    dim,
    seqlen,
    nchunks,
    chunk_len,
    stride_x_batch,
    stride_x_dim,
    stride_x_seqlen,
    stride_init_batch,
    stride_init_dim,
    stride_init_seqlen,
    stride_out_batch,
    stride_out_dim,
    stride_out_seqlen,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    ALIGN: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    row, chunk, c = locate(dim, nchunks, BLOCK_C)
    c, t = c[None, :], tl.arange(0, BLOCK_T)[:, None]
    in_dim = c < multiple(dim, ALIGN)
    start = chunk * chunk_len
    first, end = row_bounds(start, seqlen, GROUP)
    x_ptrs = pointers(x_ptr, row, c, start, stride_x_batch, stride_x_dim, stride_x_seqlen, ALIGN, GROUP)
    out_ptrs = pointers(out_ptr, row, c, start, stride_out_batch, stride_out_dim, stride_out_seqlen, ALIGN, GROUP)
    if init_ptr is not None:
        init_ptr = state_pointers(
            init_ptr, row, c, start, stride_init_batch, stride_init_dim, stride_init_seqlen, WIDTH
        )
    if seq_idx_ptr is not None:
        seq_idx_ptr += row * seqlen + start

    out = convolve(
        x_ptrs,
        multiple(stride_x_seqlen, ALIGN),
        init_ptr,
        multiple(stride_init_seqlen, 1),
        seq_idx_ptr,
        weight_ptr,
        bias_ptr,
        t,
        first,
        end,
        c,
        in_dim,
        0,
        WIDTH,
        GROUP,
    )
    if SILU:
        out = silu(out)
    out = tl.where(load_seq_idx(seq_idx_ptr, t, first, end) >= 0, out, 0.0)
    tl.store(out_ptrs + t * multiple(stride_out_seqlen, ALIGN), out, mask=(t < end) & in_dim)


def causal_conv1d_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    out: Tensor,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> None:
    batch, dim, seqlen, width = check_convolution(x, weight, bias)
    check("seq_idx", seq_idx, (batch, seqlen), x, INTEGERS)
    check("initial_states", initial_states, (batch, dim, width - 1), x)
    check("out", out, x.shape, x)
    check("final_states_out", final_states_out, (batch, dim, width - 1), x)

    if can_walk(x, width):
        kernel, block, chunk_len = _causal_conv1d_fwd_walk_kernel, WALK, CHUNK_LEN
    else:
        kernel, block = _causal_conv1d_fwd_tile_kernel, tile(x, out)
        chunk_len = block["BLOCK_T"]
    nchunks = triton.cdiv(seqlen, chunk_len)
    if x.numel() > 0:
        with torch.cuda.device_of(x):
            kernel[(batch * nchunks * triton.cdiv(dim, block["BLOCK_C"]),)](
                x,
                weight.contiguous(),
                contiguous(bias),
                contiguous(seq_idx),
                initial_states,
                out,
                dim,
                seqlen,
                nchunks,
                chunk_len,
                *x.stride(),
                *strides(initial_states),
                *out.stride(),
                WIDTH=width,
                SILU=silu_activation,
                ALIGN=alignment(x, out),
                **block,
            )
    # After the kernel, because the caller may pass one tensor as both the initial and the final states.
    if final_states_out is not None:
        if seqlen < width - 1:
            before = torch.zeros_like(final_states_out) if initial_states is None else initial_states
            x = torch.cat([before, x], dim=2)
        final_states_out.copy_(x[:, :, x.shape[2] - (width - 1) :])
