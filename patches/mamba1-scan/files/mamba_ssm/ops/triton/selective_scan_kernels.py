"""The kernels of Mamba-1's scan. selective_scan.py launches them.

For one channel, with t the token and n the number of a state:

    step[t]  = softplus(delta[t] + delta_bias)
    fed[t]   = step[t] u[t]
    a[t, n]  = exp(step[t] A[n])
    h[t, n]  = a[t, n] h[t - 1, n] + fed[t] B[t, n]         without the first term where t starts a document
    y[t]     = sum_n C[t, n] h[t, n] + D u[t]
    out[t]   = y[t] silu(z[t])

Backward:

    dy[t]    = dout[t] silu(z[t])
    dh[t, n] = a[t + 1, n] dh[t + 1, n] + dy[t] C[t, n]
    w[t, n]  = dh[t, n] a[t, n] h[t - 1, n]                 the gradient of log a
    dfed[t]  = sum_n dh[t, n] B[t, n]
    dstep[t] = sum_n w[t, n] A[n] + dfed[t] u[t]            du[t] = dfed[t] step[t] + dy[t] D
    dA[n]    = sum_t w[t, n] step[t]
    dB[t, n] = sum_channels dh[t, n] fed[t]                 dC[t, n] = sum_channels h[t, n] dy[t]

A program walks one segment of a row for BLOCK channels, a chunk at a time, and within a chunk takes the states one
after the other. So the sums over n stay in registers, and the code is the same for every state size.

    chunk    LANES runs of RUN tokens. A thread holds one run of one channel. It finds what its run does to a state,
             learns from its neighbours which state enters the run, and then goes through the run.
    tile     (threads, RUN): a number for each channel and token of a chunk
    columns  a tile as a tuple of RUN tensors (threads,), each of which is one register
    states   (..., batch, dstate, dim) floats. Between chunks they wait in memory, which in practice is the cache.
             The thread that stores one is the thread that loads it again.

A varying B or C is (batch, groups, dstate, padded): contiguous, and padded to whole chunks. A constant one is
(dim, dstate), as A is. `marks` is (batch, padded), with 1 where a document starts and 2 for padding, whose step is 0.
At a start the state is dropped, not multiplied by zero, so a NaN stays in its document.

Tokens are contiguous, and all offsets are 64-bit. With ALIGNED, the length and the other strides are multiples of 8.
No other number is compiled in, so a new shape compiles nothing.
"""

# Triton builds tuples by adding to them
# mypy: disable-error-code="assignment, misc"

import triton.language as tl

from mamba_ssm.ops.triton.launcher import jit_for_all_sizes
from mamba_ssm.ops.triton.selective_scan_recurrence import (
    decays_of,
    gated,
    sigmoid,
    state_gradients,
    states_of,
    steps_of,
    store_log_decays,
    sum_channels,
    sum_tokens,
    unless_padding,
    unless_start,
)
from mamba_ssm.ops.triton.selective_scan_tiles import (
    CHUNK,
    LANES,
    LOG2_E,
    ROWS,
    RUN,
    add_products,
    fetch_row,
    first_row,
    load,
    load_marks,
    locate,
    place,
    repeated,
    store,
    to_columns,
    to_tile,
    unpack_row,
)

PARAMETERS = "A_ptr", "D_ptr", "delta_bias_ptr"  # Sharding leaves them at any address


@jit_for_all_sizes(*PARAMETERS)
def forward_kernel(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, D_ptr, z_ptr, delta_bias_ptr, marks_ptr, out_ptr,
    states_ptr,  # nchunks + 1 states: those that enter the chunks, and the last. Each segment's first is given.
    log_decays_ptr,  # Given instead of out_ptr, to find only what each segment adds to the next one's first state
    stride_u_batch, stride_u_dim, stride_delta_batch, stride_delta_dim, stride_z_batch, stride_z_dim,
    stride_out_batch, stride_out_dim,
    batch, dim, seqlen, dstate, span, b_groups, c_groups, segment_chunks,
    SOFTPLUS: tl.constexpr, CONSTANT_B: tl.constexpr, CONSTANT_C: tl.constexpr, ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    PACKED: tl.constexpr = marks_ptr is not None
    SUMMARY: tl.constexpr = log_decays_ptr is not None
    row, segment, _block, _nblocks, first_channel, channel, valid = place(batch, dim, span, BLOCK)
    dim, nchunks = dim.to(tl.int64), tl.cdiv(seqlen.to(tl.int64), CHUNK)
    padded, size, own = nchunks * CHUNK, batch * dim * dstate, row * dstate * dim + channel
    begin, end = segment * segment_chunks, tl.minimum((segment + 1) * segment_chunks, nchunks)
    keeper = valid & (tl.arange(0, BLOCK * LANES) % LANES == 0)
    all_steps, all_starts = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.int32)

    for chunk in range(begin, end):
        where = locate(row, channel, valid, chunk, seqlen, ALIGNED)
        starts, padding = load_marks(marks_ptr, where, padded)
        x = load(u_ptr, stride_u_batch, stride_u_dim, where, ALIGNED)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where, ALIGNED)
        steps, _slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        step, fed, run_step = to_columns(steps), to_columns(unless_padding(steps * x, padding)), tl.sum(steps, 1)
        all_steps, all_starts = all_steps + run_step, all_starts | starts
        if D_ptr is None:
            y = repeated(tl.zeros(channel.shape, tl.float32))
        else:
            y = to_columns(x * tl.load(D_ptr + channel).to(tl.float32)[:, None])

        if SUMMARY:
            source, target, reads, writes = end, end, keeper & (chunk > begin), keeper
        else:
            source, target, reads, writes = chunk, chunk + 1, keeper, keeper & ((chunk + 1 < end) | (end == nchunks))
        A_at, source_at, target_at = (
            A_ptr + channel * dstate,
            states_ptr + source * size + own,
            states_ptr + target * size + own,
        )
        B_at, B_stride = first_row(B_ptr, b_groups, first_channel, where, dim, dstate, padded, CONSTANT_B)
        C_at, C_stride = first_row(C_ptr, c_groups, first_channel, where, dim, dstate, padded, CONSTANT_C)
        next_A, next_first = tl.load(A_at), tl.load(source_at, reads, other=0.0)
        if AHEAD:
            next_B, next_C = fetch_row(B_at, CONSTANT_B), fetch_row(C_at, CONSTANT_C)
        for n in range(dstate):  # Each turn starts the next one's loads
            A, first, more = next_A, next_first, n + 1 < dstate
            if AHEAD:
                B, C = unpack_row(next_B), unpack_row(next_C)
                B_at, C_at = B_at + tl.where(more, B_stride, 0), C_at + tl.where(more, C_stride, 0)
                next_B, next_C = fetch_row(B_at, CONSTANT_B), fetch_row(C_at, CONSTANT_C)
            else:
                B, C = unpack_row(fetch_row(B_at, CONSTANT_B)), unpack_row(fetch_row(C_at, CONSTANT_C))
                B_at, C_at = B_at + B_stride, C_at + C_stride
            A_at, source_at = A_at + 1, source_at + dim
            next_A, next_first = tl.load(A_at, more), tl.load(source_at, reads & more, other=0.0)

            h, leaving = states_of(first, decays_of(A, step), tl.exp2(A * LOG2_E * run_step), fed, B, starts, PACKED)
            y = add_products(y, h[1:], C)
            tl.store(target_at, leaving, writes)
            target_at += dim

        if not SUMMARY:
            out = gated(to_tile(y), z_ptr, stride_z_batch, stride_z_dim, where, ALIGNED)
            store(out_ptr, stride_out_batch, stride_out_dim, where, out, ALIGNED)

    if SUMMARY:
        at = log_decays_ptr + segment * size + own
        store_log_decays(at, A_ptr + channel * dstate, all_steps, all_starts, dim, dstate, keeper)


@jit_for_all_sizes(*PARAMETERS)
def backward_kernel(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, D_ptr, z_ptr, delta_bias_ptr, marks_ptr, states_ptr, dout_ptr,
    carry_ptr,  # For each segment, from the last: the gradient of the state that leaves it, then of the one that enters
    du_ptr, ddelta_ptr, dz_ptr, out_ptr,
    # These are added to. Each segment and row has its own part of the first, and of a constant dB or dC.
    sums_ptr,  # (parts, dstate + 2, dim): dA, dD and the gradient of delta_bias
    dB_ptr, dC_ptr,  # (batch, slots, dstate, padded), with a slot for each group or for each block of channels
    stride_u_batch, stride_u_dim, stride_delta_batch, stride_delta_dim, stride_z_batch, stride_z_dim,
    stride_dout_batch, stride_dout_dim, stride_du_batch, stride_du_dim, stride_ddelta_batch, stride_ddelta_dim,
    stride_dz_batch, stride_dz_dim, stride_out_batch, stride_out_dim,
    batch, dim, seqlen, dstate, span, b_groups, c_groups, b_slots, c_slots, segment_chunks,
    SOFTPLUS: tl.constexpr, CONSTANT_B: tl.constexpr, CONSTANT_C: tl.constexpr, ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    PACKED: tl.constexpr = marks_ptr is not None
    row, segment, block, nblocks, first_channel, channel, valid = place(batch, dim, span, BLOCK)
    dim, nchunks = dim.to(tl.int64), tl.cdiv(seqlen.to(tl.int64), CHUNK)
    padded, part, end = nchunks * CHUNK, segment * batch + row, nchunks - segment * segment_chunks
    own, sums_ptr = part * dstate * dim, sums_ptr + part * (dstate + 2) * dim
    keeper = valid & (tl.arange(0, BLOCK * LANES) % LANES == LANES - 1)

    for back in range(tl.minimum(end, segment_chunks)):
        chunk = end - 1 - back
        where = locate(row, channel, valid, chunk, seqlen, ALIGNED)
        starts, padding = load_marks(marks_ptr, where, padded)
        x = load(u_ptr, stride_u_batch, stride_u_dim, where, ALIGNED)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where, ALIGNED)
        dout = load(dout_ptr, stride_dout_batch, stride_dout_dim, where, ALIGNED)
        steps, _slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        step, fed, run_step = to_columns(steps), to_columns(unless_padding(steps * x, padding)), tl.sum(steps, 1)
        dy = to_columns(gated(dout, z_ptr, stride_z_batch, stride_z_dim, where, ALIGNED))
        y = repeated(tl.zeros(channel.shape, tl.float32))
        dfed, dstep = y, y

        B_at, B_stride = first_row(B_ptr, b_groups, first_channel, where, dim, dstate, padded, CONSTANT_B)
        C_at, C_stride = first_row(C_ptr, c_groups, first_channel, where, dim, dstate, padded, CONSTANT_C)
        entering, A_at, at = states_ptr + (chunk * batch + row) * dstate * dim, A_ptr + channel * dstate, channel
        next_A, next_first = tl.load(A_at), tl.load(entering + at, valid, other=0.0)
        next_last = tl.load(carry_ptr + own + at, keeper, other=0.0)
        if AHEAD:
            next_B, next_C = fetch_row(B_at, CONSTANT_B), fetch_row(C_at, CONSTANT_C)
        for first_n in range(0, dstate, ROWS):
            rows, dB_dC = first_n + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, 2 * CHUNK), tl.float32)
            for n in range(first_n, tl.minimum(first_n + ROWS, dstate)):  # Each turn starts the next one's loads
                A, first, last, more = next_A, next_first, next_last, n + 1 < dstate
                if AHEAD:
                    B, C = unpack_row(next_B), unpack_row(next_C)
                    B_at, C_at = B_at + tl.where(more, B_stride, 0), C_at + tl.where(more, C_stride, 0)
                    next_B, next_C = fetch_row(B_at, CONSTANT_B), fetch_row(C_at, CONSTANT_C)
                else:
                    B, C = unpack_row(fetch_row(B_at, CONSTANT_B)), unpack_row(fetch_row(C_at, CONSTANT_C))
                    B_at, C_at = B_at + B_stride, C_at + C_stride
                next_A, next_first = tl.load(A_at + n + 1, more), tl.load(entering + at + dim, valid & more, other=0.0)
                next_last = tl.load(carry_ptr + own + at + dim, keeper & more, other=0.0)

                a, run_decay = decays_of(A, step), tl.exp2(A * LOG2_E * run_step)
                h, _leaving = states_of(first, a, run_decay, fed, B, starts, PACKED)
                later, earlier = state_gradients(last, a, run_decay, dy, C, starts, PACKED)
                tl.store(carry_ptr + own + at, earlier, keeper)
                dh, w = (), ()
                for t in tl.static_range(RUN - 1, -1, -1):
                    dh = (dy[t] * C[t] + later,) + dh  # noqa: RUF005  Triton cannot unpack
                    later = unless_start(starts, t, dh[0] * a[t], 0.0, PACKED)
                    w = (unless_start(starts, t, later * h[t], 0.0, PACKED),) + w  # noqa: RUF005
                y, dfed, dstep = (
                    add_products(y, h[1:], C),
                    add_products(dfed, dh, B),
                    add_products(dstep, w, repeated(A)),
                )
                sum_tokens(sums_ptr + at, keeper, to_tile(w) * to_tile(step))
                dB_terms, dC_terms = to_tile(dh) * to_tile(fed), to_tile(h[1:]) * to_tile(dy)
                if CONSTANT_B:
                    sum_tokens(dB_ptr + own + at, keeper, dB_terms)
                if CONSTANT_C:
                    sum_tokens(dC_ptr + own + at, keeper, dC_terms)
                if not (CONSTANT_B and CONSTANT_C):
                    dB_dC = tl.where(rows == n, sum_channels(dB_terms, dC_terms, PRECISION), dB_dC)
                at += dim

            column = tl.arange(0, 2 * CHUNK)[None, :]  # Each run of dB is followed by that of dC
            of_B, token = column // RUN % 2 == 0, chunk * CHUNK + column // (2 * RUN) * RUN + column % RUN
            dB_at = dB_ptr + (row * b_slots + block // tl.cdiv(nblocks, b_slots)) * dstate * padded
            dC_at = dC_ptr + (row * c_slots + block // tl.cdiv(nblocks, c_slots)) * dstate * padded
            wanted = (rows < dstate) & tl.where(of_B, not CONSTANT_B, not CONSTANT_C)
            tl.atomic_add(tl.where(of_B, dB_at, dC_at) + rows * padded + token, dB_dC, wanted, sem="relaxed")

        # The inputs are loaded again, since the loop has no registers to spare for them
        x = load(u_ptr, stride_u_batch, stride_u_dim, where, ALIGNED)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where, ALIGNED)
        if z_ptr is not None:
            gate = load(z_ptr, stride_z_batch, stride_z_dim, where, ALIGNED)
            dout = load(dout_ptr, stride_dout_batch, stride_dout_dim, where, ALIGNED)
        du, out = to_tile(dfed) * to_tile(step), to_tile(y)
        if D_ptr is not None:
            skip = tl.load(D_ptr + channel).to(tl.float32)[:, None]
            du, out = du + skip * to_tile(dy), out + skip * x
            sum_tokens(sums_ptr + dstate * dim + channel, keeper, to_tile(dy) * x)
        store(du_ptr, stride_du_batch, stride_du_dim, where, du, ALIGNED)
        _steps_again, slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        ddelta = (to_tile(dstep) + to_tile(dfed) * x) * slopes
        store(ddelta_ptr, stride_ddelta_batch, stride_ddelta_dim, where, ddelta, ALIGNED)
        if delta_bias_ptr is not None:
            sum_tokens(sums_ptr + (dstate + 1) * dim + channel, keeper, ddelta)
        if z_ptr is not None:
            opened = sigmoid(gate)
            store(
                dz_ptr, stride_dz_batch, stride_dz_dim, where, dout * out * opened * (1 + gate * (1 - opened)), ALIGNED
            )
            out *= gate * opened
        if out_ptr is not None:
            store(out_ptr, stride_out_batch, stride_out_dim, where, out, ALIGNED)


@jit_for_all_sizes(*PARAMETERS)
def backward_summary_kernel(
    delta_ptr, A_ptr, C_ptr, z_ptr, delta_bias_ptr, marks_ptr, dout_ptr,
    carry_ptr,  # Zeros but for the first. Each segment puts in what its own outputs give to the segment before it.
    log_decays_ptr,
    stride_delta_batch, stride_delta_dim, stride_z_batch, stride_z_dim, stride_dout_batch, stride_dout_dim,
    batch, dim, seqlen, dstate, span, c_groups, segment_chunks,
    SOFTPLUS: tl.constexpr, CONSTANT_C: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    PACKED: tl.constexpr = marks_ptr is not None
    row, segment, _block, _nblocks, first_channel, channel, valid = place(batch, dim, span, BLOCK)
    dim, nchunks = dim.to(tl.int64), tl.cdiv(seqlen.to(tl.int64), CHUNK)
    padded, size, own = nchunks * CHUNK, batch * dim * dstate, row * dstate * dim + channel
    keeper = valid & (tl.arange(0, BLOCK * LANES) % LANES == LANES - 1)
    all_steps, all_starts = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.int32)

    for back in range(segment_chunks):
        where = locate(row, channel, valid, nchunks - segment * segment_chunks - 1 - back, seqlen, ALIGNED)
        starts, padding = load_marks(marks_ptr, where, padded)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where, ALIGNED)
        dout = load(dout_ptr, stride_dout_batch, stride_dout_dim, where, ALIGNED)
        steps, _slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        step, run_step = to_columns(steps), tl.sum(steps, 1)
        dy = to_columns(gated(dout, z_ptr, stride_z_batch, stride_z_dim, where, ALIGNED))
        all_steps, all_starts = all_steps + run_step, all_starts | starts

        C_at, C_stride = first_row(C_ptr, c_groups, first_channel, where, dim, dstate, padded, CONSTANT_C)
        A_at, carry_at = A_ptr + channel * dstate, carry_ptr + (segment + 1) * size + own
        next_A = tl.load(A_at)
        for n in range(dstate):
            A, C, last = next_A, unpack_row(fetch_row(C_at, CONSTANT_C)), tl.load(carry_at, keeper, other=0.0)
            next_A, run_decay = tl.load(A_at + n + 1, n + 1 < dstate), tl.exp2(A * LOG2_E * run_step)
            _later, earlier = state_gradients(last, decays_of(A, step), run_decay, dy, C, starts, PACKED)
            tl.store(carry_at, earlier, keeper)
            C_at, carry_at = C_at + C_stride, carry_at + dim

    at = log_decays_ptr + segment * size + own
    store_log_decays(at, A_ptr + channel * dstate, all_steps, all_starts, dim, dstate, keeper)


@jit_for_all_sizes(*PARAMETERS)
def across_segments_kernel(states_ptr, log_decays_ptr, size, apart, nsegments, BLOCK: tl.constexpr):
    """Segments' first states lie so many states `apart`. Add to each what is left of the one before."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    size, inside = size.to(tl.int64), at < size
    state = tl.load(states_ptr + at, inside)
    for segment in range(nsegments - 1):
        first = states_ptr + (segment + 1) * size * apart + at
        added, log_decay = tl.load(first, inside), tl.load(log_decays_ptr + segment * size + at, inside)
        state = tl.where(log_decay == float("-inf"), added, state * tl.exp2(log_decay) + added)
        tl.store(first, state, inside)
