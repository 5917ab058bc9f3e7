"""`grad` is the gradient of an output before its activation. Each program writes its share of dweight
and dbias to its own place in `sums` (batch * nchunks, width + 1, dim), and PyTorch adds the shares up.
"""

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
    is_channel_last,
    strides,
    tile,
)
from causal_conv1d.triton_kernels.blocks import (
    convolve,
    load_bias,
    load_inputs,
    load_lagged,
    load_seq_idx,
    load_shifted,
    load_tokens,
    load_weight,
    locate,
    multiple,
    pointers,
    row_bounds,
    silu_slope,
    state_pointers,
)

WALK = {"BLOCK_C": 128, "STEPS": 4, "STAGES": 5, "num_warps": 1}
VARYING = ["seqlen", "nchunks", "chunk_len", "stride_x_batch", "stride_dout_batch", "stride_dx_batch"]


@triton.jit(do_not_specialize=VARYING)
def _causal_conv1d_bwd_walk_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    dout_ptr,
    seq_idx_ptr,
    init_ptr,
    dx_ptr,
    dinit_ptr,
    sums_ptr,
    dim,
    seqlen,
    nchunks,
    chunk_len,
    stride_x_batch,
    stride_x_dim,
    stride_x_seqlen,
    stride_dout_batch,
    stride_dout_dim,
    stride_dout_seqlen,
    stride_init_batch,
    stride_init_dim,
    stride_init_seqlen,
    stride_dx_batch,
    stride_dx_dim,
    stride_dx_seqlen,
    stride_dinit_batch,
    stride_dinit_dim,
    stride_dinit_seqlen,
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
    dout_ptrs = pointers(dout_ptr, row, c, start, stride_dout_batch, stride_dout_dim, stride_dout_seqlen, ALIGN, 1)
    dx_ptrs = pointers(dx_ptr, row, c, start, stride_dx_batch, stride_dx_dim, stride_dx_seqlen, ALIGN, 1)
    if init_ptr is not None:
        init_ptr = state_pointers(
            init_ptr, row, c, start, stride_init_batch, stride_init_dim, stride_init_seqlen, WIDTH
        )
    if dinit_ptr is not None:
        dinit_ptr = state_pointers(
            dinit_ptr, row, c, start, stride_dinit_batch, stride_dinit_dim, stride_dinit_seqlen, WIDTH
        )
    if seq_idx_ptr is not None:
        seq_idx_ptr += row * seqlen + start
    stride_x, stride_init = multiple(stride_x_seqlen, ALIGN), multiple(stride_init_seqlen, 1)
    stride_dout, stride_dx = multiple(stride_dout_seqlen, ALIGN), multiple(stride_dx_seqlen, ALIGN)

    bias = load_bias(bias_ptr, c, in_dim)
    w0, w1 = load_weight(weight_ptr, c, in_dim, 0, WIDTH), load_weight(weight_ptr, c, in_dim, 1, WIDTH)
    w2, w3 = load_weight(weight_ptr, c, in_dim, 2, WIDTH), load_weight(weight_ptr, c, in_dim, 3, WIDTH)
    x1 = load_inputs(x_ptrs, stride_x, init_ptr, stride_init, -1, first, end, in_dim, WIDTH)
    x2 = load_inputs(x_ptrs, stride_x, init_ptr, stride_init, -2, first, end, in_dim, WIDTH)
    x3 = load_inputs(x_ptrs, stride_x, init_ptr, stride_init, -3, first, end, in_dim, WIDTH)
    seq1 = load_seq_idx(seq_idx_ptr, -1, first, end)
    seq2 = load_seq_idx(seq_idx_ptr, -2, first, end)
    seq3 = load_seq_idx(seq_idx_ptr, -3, first, end)
    zeros = tl.zeros([BLOCK_C], tl.float32)
    dx1, dx2, dx3 = zeros, zeros, zeros
    dw0, dw1, dw2, dw3, dbias = zeros, zeros, zeros, zeros, zeros

    # An input's gradient is complete three tokens later, so the walk runs that far into the next chunk.
    length = tl.minimum(chunk_len, end)
    for t0 in tl.range(0, length + 3, STEPS, num_stages=STAGES):
        for step in tl.static_range(STEPS):
            t = t0 + step
            x0 = load_tokens(x_ptrs, stride_x, t, first, end, in_dim)
            grad = load_tokens(dout_ptrs, stride_dout, t, first, end, in_dim)
            seq0 = load_seq_idx(seq_idx_ptr, t, first, end)
            sees1, sees2, sees3 = (
                (seq1 == seq0) & (WIDTH > 1),
                (seq2 == seq0) & (WIDTH > 2),
                (seq3 == seq0) & (WIDTH > 3),
            )
            seen1, seen2, seen3 = tl.where(sees1, x1, 0.0), tl.where(sees2, x2, 0.0), tl.where(sees3, x3, 0.0)
            if SILU:
                grad *= silu_slope(bias + w3 * seen3 + w2 * seen2 + w1 * seen1 + w0 * x0)
            grad = tl.where(seq0 >= 0, grad, 0.0)

            own = tl.where(t < length, grad, 0.0)
            dw0, dw1, dw2, dw3 = dw0 + own * x0, dw1 + own * seen1, dw2 + own * seen2, dw3 + own * seen3
            dbias += own

            dx1 = tl.where(sees1, dx1 + w1 * grad, dx1)
            dx2 = tl.where(sees2, dx2 + w2 * grad, dx2)
            dx3 = tl.where(sees3, dx3 + w3 * grad, dx3)
            tl.store(dx_ptrs + (t - 3) * stride_dx, dx3, mask=(t >= 3) & (t - 3 < length) & in_dim)
            if dinit_ptr is not None:
                is_state = (t - 3 < first) & (t - 3 >= first - (WIDTH - 1))
                tl.store(dinit_ptr + (t - 3) * multiple(stride_dinit_seqlen, 1), dx3, mask=is_state & in_dim)

            x1, x2, x3 = x0, x1, x2
            seq1, seq2, seq3 = seq0, seq1, seq2
            dx1, dx2, dx3 = w0 * grad, dx1, dx2

    stride_sums = multiple(dim, ALIGN)
    sums_ptrs = sums_ptr + ((row * nchunks + chunk) * (WIDTH + 1) + WIDTH) * stride_sums + c
    tl.store(sums_ptrs, dbias, mask=in_dim)
    tl.store(sums_ptrs - stride_sums, dw0, mask=in_dim)
    tl.store(sums_ptrs - 2 * stride_sums, dw1, mask=in_dim & (WIDTH > 1))
    tl.store(sums_ptrs - 3 * stride_sums, dw2, mask=in_dim & (WIDTH > 2))
    tl.store(sums_ptrs - 4 * stride_sums, dw3, mask=in_dim & (WIDTH > 3))


@triton.jit(do_not_specialize=VARYING)
def _causal_conv1d_bwd_tile_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    dout_ptr,
    seq_idx_ptr,
    init_ptr,
    dx_ptr,
    dinit_ptr,
    sums_ptr,
    dim,
    seqlen,
    nchunks,
    chunk_len,
    stride_x_batch,
    stride_x_dim,
    stride_x_seqlen,
    stride_dout_batch,
    stride_dout_dim,
    stride_dout_seqlen,
    stride_init_batch,
    stride_init_dim,
    stride_init_seqlen,
    stride_dx_batch,
    stride_dx_dim,
    stride_dx_seqlen,
    stride_dinit_batch,
    stride_dinit_dim,
    stride_dinit_seqlen,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    ALIGN: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_W: tl.constexpr,
):
    row, chunk, c = locate(dim, nchunks, BLOCK_C)
    c, t = c[None, :], tl.arange(0, BLOCK_T)[:, None]
    in_dim = c < multiple(dim, ALIGN)
    start = chunk * chunk_len
    if dinit_ptr is not None:
        start -= WIDTH - 1  # The chunks cover the initial states too
        dinit_ptr = state_pointers(
            dinit_ptr, row, c, start, stride_dinit_batch, stride_dinit_dim, stride_dinit_seqlen, WIDTH
        )
    first, end = row_bounds(start, seqlen, GROUP)
    x_ptrs = pointers(x_ptr, row, c, start, stride_x_batch, stride_x_dim, stride_x_seqlen, ALIGN, GROUP)
    dout_ptrs = pointers(dout_ptr, row, c, start, stride_dout_batch, stride_dout_dim, stride_dout_seqlen, ALIGN, GROUP)
    dx_ptrs = pointers(dx_ptr, row, c, start, stride_dx_batch, stride_dx_dim, stride_dx_seqlen, ALIGN, GROUP)
    if init_ptr is not None:
        init_ptr = state_pointers(
            init_ptr, row, c, start, stride_init_batch, stride_init_dim, stride_init_seqlen, WIDTH
        )
    if seq_idx_ptr is not None:
        seq_idx_ptr += row * seqlen + start
    stride_x, stride_init = multiple(stride_x_seqlen, ALIGN), multiple(stride_init_seqlen, 1)

    dx = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for lag in tl.static_range(WIDTH):
        grad = load_shifted(dout_ptrs, multiple(stride_dout_seqlen, ALIGN), t, first, end, in_dim, lag, GROUP)
        if SILU:
            grad *= silu_slope(
                convolve(
                    x_ptrs,
                    stride_x,
                    init_ptr,
                    stride_init,
                    seq_idx_ptr,
                    weight_ptr,
                    bias_ptr,
                    t,
                    first,
                    end,
                    c,
                    in_dim,
                    lag,
                    WIDTH,
                    GROUP,
                )
            )
        seq_idx = load_seq_idx(seq_idx_ptr, t + lag, first, end)
        grad = tl.where((seq_idx >= 0) & (seq_idx == load_seq_idx(seq_idx_ptr, t, first, end)), grad, 0.0)
        dx += load_weight(weight_ptr, c, in_dim, lag, WIDTH) * grad
        if lag == 0:
            own = grad
    # One store for all the sums, because after a store the compiler would load x again.
    taps = tl.arange(0, BLOCK_W)[:, None]
    sums = tl.where(taps == WIDTH, tl.sum(own, 0)[None, :], 0.0)
    for lag in tl.static_range(WIDTH):
        x = load_lagged(
            x_ptrs, stride_x, init_ptr, stride_init, seq_idx_ptr, t, first, end, in_dim, 0, lag, WIDTH, GROUP
        )
        sums = tl.where(taps == WIDTH - 1 - lag, tl.sum(own * x, 0)[None, :], sums)
    tl.store(sums_ptr + ((row * nchunks + chunk) * (WIDTH + 1) + taps) * dim + c, sums, mask=(taps <= WIDTH) & in_dim)
    tl.store(dx_ptrs + t * multiple(stride_dx_seqlen, ALIGN), dx, mask=(t >= first) & (t < end) & in_dim)
    if dinit_ptr is not None:
        tl.store(dinit_ptr + t * multiple(stride_dinit_seqlen, 1), dx, mask=(t < first) & in_dim)


def _walk_len(x: Tensor) -> int:
    """Long chunks repeat less work at their ends, but a small tensor needs short ones to fill the GPU."""
    return min(max(triton.next_power_of_2(x.numel() // 2**20), 32), 256)


def causal_conv1d_bwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor | None,
    dinitial_states: Tensor | None,
    silu_activation: bool,
) -> None:
    """Writes dx and dinitial_states, and adds to dweight and dbias."""
    batch, dim, seqlen, width = check_convolution(x, weight, bias)
    check("dout", dout, x.shape, x)
    check("dx", dx, x.shape, x)
    check("seq_idx", seq_idx, (batch, seqlen), x, INTEGERS)
    check("initial_states", initial_states, (batch, dim, width - 1), x)
    check("dinitial_states", dinitial_states, (batch, dim, width - 1), x)
    check("dfinal_states", dfinal_states, (batch, dim, width - 1), x)
    if is_channel_last(dout) != is_channel_last(x):
        dout = torch.empty_like(x).copy_(dout)

    if can_walk(x, width):
        kernel, block, chunk_len = _causal_conv1d_bwd_walk_kernel, WALK, _walk_len(x)
        nchunks = triton.cdiv(seqlen, chunk_len)
    else:
        kernel, block = _causal_conv1d_bwd_tile_kernel, tile(x, dout, dx)
        block["BLOCK_W"] = triton.next_power_of_2(width + 1)
        if dinitial_states is not None:
            block["GROUP"] = 1  # The chunks then start between groups
        chunk_len = block["BLOCK_T"]
        nchunks = triton.cdiv(seqlen + (0 if dinitial_states is None else width - 1), chunk_len)
    if x.numel() > 0:
        sums = x.new_empty(batch * nchunks, width + 1, dim, dtype=torch.float32)
        with torch.cuda.device_of(x):
            kernel[(batch * nchunks * triton.cdiv(dim, block["BLOCK_C"]),)](
                x,
                weight.contiguous(),
                contiguous(bias),
                dout,
                contiguous(seq_idx),
                initial_states,
                dx,
                dinitial_states,
                sums,
                dim,
                seqlen,
                nchunks,
                chunk_len,
                *x.stride(),
                *dout.stride(),
                *strides(initial_states),
                *dx.stride(),
                *strides(dinitial_states),
                WIDTH=width,
                SILU=silu_activation,
                ALIGN=alignment(x, dout, dx),
                **block,
            )
        sums = sums.sum(0)
        dweight += sums[:width].T
        if dbias is not None:
            dbias += sums[width]
    elif dinitial_states is not None:
        dinitial_states.zero_()

    # The final states are copies of the last inputs, which in a very short row include initial states.
    if dfinal_states is not None:
        from_x = min(seqlen, width - 1)
        dx[:, :, seqlen - from_x :].add_(dfinal_states[:, :, width - 1 - from_x :])
        if dinitial_states is not None and from_x < width - 1:
            dinitial_states[:, :, from_x:].add_(dfinal_states[:, :, : width - 1 - from_x])
