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
    states   (..., batch, dstate, dim) floats. Between chunks they wait in memory. A channel's threads load LANES
             of them at a time, one each, well before their turns. The thread that stores one loads it again.
    touched  the sum of numbers that are loaded only to bring their neighbours into the cache. A store that never
             happens keeps the compiler from dropping those loads.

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
    add_channels,
    decays_of,
    gated,
    of_lane,
    sigmoid,
    state_gradients,
    states_of,
    steps_of,
    store_log_decays,
    sum_lanes,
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
    touch_rows,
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
    BLOCK: tl.constexpr,
):  # fmt: skip
    PACKED: tl.constexpr = marks_ptr is not None
    SUMMARY: tl.constexpr = log_decays_ptr is not None
    row, segment, _block, _nblocks, first_channel, channel, valid = place(batch, dim, span, BLOCK)
    dim, nchunks = dim.to(tl.int64), tl.cdiv(seqlen.to(tl.int64), CHUNK)
    padded, size, own = nchunks * CHUNK, batch * dim * dstate, row * dstate * dim + channel
    begin, end = segment * segment_chunks, tl.minimum((segment + 1) * segment_chunks, nchunks)
    lane, touched = tl.arange(0, BLOCK * LANES) % LANES, tl.zeros(channel.shape, tl.float32)
    all_steps, all_starts = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.int32)

    for chunk in range(begin, end):
        where = locate(row, channel, valid, chunk, seqlen, ALIGNED)
        if SUMMARY:
            source, target, reads, writes = end, end, valid & (chunk > begin), valid
        else:
            source, target, reads, writes = chunk, chunk + 1, valid, valid & ((chunk + 1 < end) | (end == nchunks))
        A_at, source_at = A_ptr + channel * dstate, states_ptr + source * size + own
        B_at, B_stride = first_row(B_ptr, b_groups, first_channel, where, dim, dstate, padded, CONSTANT_B)
        C_at, C_stride = first_row(C_ptr, c_groups, first_channel, where, dim, dstate, padded, CONSTANT_C)
        next_As = tl.load(A_at + lane, lane < dstate)
        next_states = tl.load(source_at + lane * dim, reads & (lane < dstate), other=0.0)
        of_B = touch_rows(B_at, B_stride, 0, dstate, CONSTANT_B)
        of_C = touch_rows(C_at, C_stride, 0, dstate, CONSTANT_C)
        starts, padding = load_marks(marks_ptr, where, padded)
        x = load(u_ptr, stride_u_batch, stride_u_dim, where)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where)
        steps, _slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        step, fed, run_step = to_columns(steps), to_columns(unless_padding(steps * x, padding)), tl.sum(steps, 1)
        all_steps, all_starts = all_steps + run_step, all_starts | starts
        if D_ptr is None:
            y = repeated(tl.zeros(channel.shape, tl.float32))
        else:
            y = to_columns(x * tl.load(D_ptr + channel).to(tl.float32)[:, None])

        touched += of_B + of_C
        for first_n in range(0, dstate, LANES):
            As, states, n, left = next_As, next_states, first_n + lane, dstate - first_n
            next_As = tl.load(A_at + n + LANES, n + LANES < dstate)
            next_states = tl.load(source_at + (n + LANES) * dim, reads & (n + LANES < dstate), other=0.0)
            of_B = touch_rows(B_at, B_stride, LANES, left, CONSTANT_B)
            of_C = touch_rows(C_at, C_stride, LANES, left, CONSTANT_C)
            for turn in range(tl.minimum(left, LANES)):
                A, first = of_lane(As, turn), of_lane(states, turn)
                B, C = unpack_row(fetch_row(B_at, CONSTANT_B)), unpack_row(fetch_row(C_at, CONSTANT_C))
                B_at, C_at = B_at + B_stride, C_at + C_stride
                a, run_decay = decays_of(A, step), tl.exp2(A * LOG2_E * run_step)
                h, leaving = states_of(first, a, run_decay, fed, B, starts, PACKED)
                y, states = add_products(y, h[1:], C), tl.where(lane == turn, leaving, states)
            tl.store(states_ptr + target * size + own + n * dim, states, writes & (n < dstate))
            touched += of_B + of_C

        if not SUMMARY:
            out = gated(to_tile(y), z_ptr, stride_z_batch, stride_z_dim, where)
            store(out_ptr, stride_out_batch, stride_out_dim, where, out, ALIGNED)

    tl.store(states_ptr + own, touched, batch < 0)
    if SUMMARY:
        at = log_decays_ptr + segment * size + own
        store_log_decays(at, A_ptr + channel * dstate, all_steps, all_starts, dim, dstate, valid & (lane == 0))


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
    PRECISE: tl.constexpr, TENSOR_CORES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    PACKED: tl.constexpr = marks_ptr is not None
    row, segment, block, nblocks, first_channel, channel, valid = place(batch, dim, span, BLOCK)
    dim, nchunks = dim.to(tl.int64), tl.cdiv(seqlen.to(tl.int64), CHUNK)
    padded, part, end = nchunks * CHUNK, segment * batch + row, nchunks - segment * segment_chunks
    own, sums_ptr = part * dstate * dim, sums_ptr + part * (dstate + 2) * dim
    lane, touched = tl.arange(0, BLOCK * LANES) % LANES, tl.zeros(channel.shape, tl.float32)
    keeper, A_at, carry_at = valid & (lane == 0), A_ptr + channel * dstate, carry_ptr + own + channel

    for back in range(tl.minimum(end, segment_chunks)):
        chunk = end - 1 - back
        where = locate(row, channel, valid, chunk, seqlen, ALIGNED)
        B_at, B_stride = first_row(B_ptr, b_groups, first_channel, where, dim, dstate, padded, CONSTANT_B)
        C_at, C_stride = first_row(C_ptr, c_groups, first_channel, where, dim, dstate, padded, CONSTANT_C)
        next_As = tl.load(A_at + lane, lane < dstate)
        entering_at = states_ptr + (chunk * batch + row) * dstate * dim + channel
        next_states = tl.load(entering_at + lane * dim, valid & (lane < dstate), other=0.0)
        next_carries = tl.load(carry_at + lane * dim, valid & (lane < dstate), other=0.0)
        of_B = touch_rows(B_at, B_stride, 0, dstate, CONSTANT_B)
        of_C = touch_rows(C_at, C_stride, 0, dstate, CONSTANT_C)
        starts, padding = load_marks(marks_ptr, where, padded)
        x = load(u_ptr, stride_u_batch, stride_u_dim, where)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where)
        dout = load(dout_ptr, stride_dout_batch, stride_dout_dim, where)
        steps, _slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        step, fed, run_step = to_columns(steps), to_columns(unless_padding(steps * x, padding)), tl.sum(steps, 1)
        dy = to_columns(gated(dout, z_ptr, stride_z_batch, stride_z_dim, where))
        y = repeated(tl.zeros(channel.shape, tl.float32))
        dfed, dstep = y, y

        touched += of_B + of_C
        for top in range(0, dstate, ROWS):
            rows, dB_dC = top + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, 2 * CHUNK), tl.float32)
            for first_n in range(top, tl.minimum(top + ROWS, dstate), LANES):
                As, states, carries, n, left = next_As, next_states, next_carries, first_n + lane, dstate - first_n
                next_As = tl.load(A_at + n + LANES, n + LANES < dstate)
                next_states = tl.load(entering_at + (n + LANES) * dim, valid & (n + LANES < dstate), other=0.0)
                next_carries = tl.load(carry_at + (n + LANES) * dim, valid & (n + LANES < dstate), other=0.0)
                of_B = touch_rows(B_at, B_stride, LANES, left, CONSTANT_B)
                of_C = touch_rows(C_at, C_stride, LANES, left, CONSTANT_C)
                for turn in range(tl.minimum(left, LANES)):
                    A, first, last = of_lane(As, turn), of_lane(states, turn), of_lane(carries, turn)
                    B, C = unpack_row(fetch_row(B_at, CONSTANT_B)), unpack_row(fetch_row(C_at, CONSTANT_C))
                    B_at, C_at = B_at + B_stride, C_at + C_stride

                    a, run_decay = decays_of(A, step), tl.exp2(A * LOG2_E * run_step)
                    h, _leaving = states_of(first, a, run_decay, fed, B, starts, PACKED)
                    later, earlier = state_gradients(last, a, run_decay, dy, C, starts, PACKED)
                    dh, w = (), ()
                    for t in tl.static_range(RUN - 1, -1, -1):
                        dh = (dy[t] * C[t] + later,) + dh  # noqa: RUF005  Triton cannot unpack
                        later = unless_start(starts, t, dh[0] * a[t], 0.0, PACKED)
                        w = (unless_start(starts, t, later * h[t], 0.0, PACKED),) + w  # noqa: RUF005
                    y, dfed = add_products(y, h[1:], C), add_products(dfed, dh, B)
                    dstep, dA = add_products(dstep, w, repeated(A)), sum_lanes(tl.sum(to_tile(w) * to_tile(step), 1))
                    # This state's dA takes the place of its entering value, which is no longer needed
                    carries, states = tl.where(lane == turn, earlier, carries), tl.where(lane == turn, dA, states)
                    dB_terms, dC_terms = to_tile(dh) * to_tile(fed), to_tile(h[1:]) * to_tile(dy)
                    if CONSTANT_B:
                        sum_tokens(dB_ptr + own + (first_n + turn) * dim + channel, keeper, dB_terms)
                    if CONSTANT_C:
                        sum_tokens(dC_ptr + own + (first_n + turn) * dim + channel, keeper, dC_terms)
                    if not (CONSTANT_B and CONSTANT_C):
                        dB_dC = add_channels(dB_dC, first_n - top + turn, dB_terms, dC_terms, PRECISE, TENSOR_CORES)
                tl.store(carry_at + n * dim, carries, valid & (n < dstate))
                tl.atomic_add(sums_ptr + n * dim + channel, states, valid & (n < dstate), sem="relaxed")
                touched += of_B + of_C

            column = tl.arange(0, 2 * CHUNK)[None, :]  # Each run of dB is followed by that of dC
            is_B, token = column // RUN % 2 == 0, chunk * CHUNK + column // (2 * RUN) * RUN + column % RUN
            dB_at = dB_ptr + (row * b_slots + block // tl.cdiv(nblocks, b_slots)) * dstate * padded
            dC_at = dC_ptr + (row * c_slots + block // tl.cdiv(nblocks, c_slots)) * dstate * padded
            wanted = (rows < dstate) & tl.where(is_B, not CONSTANT_B, not CONSTANT_C)
            tl.atomic_add(tl.where(is_B, dB_at, dC_at) + rows * padded + token, dB_dC, wanted, sem="relaxed")

        # The inputs are loaded again, since the loop has no registers to spare for them
        x = load(u_ptr, stride_u_batch, stride_u_dim, where)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where)
        if z_ptr is not None:
            gate = load(z_ptr, stride_z_batch, stride_z_dim, where)
            dout = load(dout_ptr, stride_dout_batch, stride_dout_dim, where)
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
    tl.store(carry_at, touched, batch < 0)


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
    lane, touched = tl.arange(0, BLOCK * LANES) % LANES, tl.zeros(channel.shape, tl.float32)
    A_at, carry_at = A_ptr + channel * dstate, carry_ptr + (segment + 1) * size + own
    all_steps, all_starts = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.int32)

    for back in range(segment_chunks):
        where = locate(row, channel, valid, nchunks - segment * segment_chunks - 1 - back, seqlen, ALIGNED)
        C_at, C_stride = first_row(C_ptr, c_groups, first_channel, where, dim, dstate, padded, CONSTANT_C)
        next_As = tl.load(A_at + lane, lane < dstate)
        next_carries = tl.load(carry_at + lane * dim, valid & (lane < dstate), other=0.0)
        of_C = touch_rows(C_at, C_stride, 0, dstate, CONSTANT_C)
        starts, padding = load_marks(marks_ptr, where, padded)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where)
        dout = load(dout_ptr, stride_dout_batch, stride_dout_dim, where)
        steps, _slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        step, run_step = to_columns(steps), tl.sum(steps, 1)
        dy = to_columns(gated(dout, z_ptr, stride_z_batch, stride_z_dim, where))
        all_steps, all_starts = all_steps + run_step, all_starts | starts

        touched += of_C
        for first_n in range(0, dstate, LANES):
            As, carries, n, left = next_As, next_carries, first_n + lane, dstate - first_n
            next_As = tl.load(A_at + n + LANES, n + LANES < dstate)
            next_carries = tl.load(carry_at + (n + LANES) * dim, valid & (n + LANES < dstate), other=0.0)
            of_C = touch_rows(C_at, C_stride, LANES, left, CONSTANT_C)
            for turn in range(tl.minimum(left, LANES)):
                A, last, C = of_lane(As, turn), of_lane(carries, turn), unpack_row(fetch_row(C_at, CONSTANT_C))
                a, run_decay = decays_of(A, step), tl.exp2(A * LOG2_E * run_step)
                _later, earlier = state_gradients(last, a, run_decay, dy, C, starts, PACKED)
                C_at, carries = C_at + C_stride, tl.where(lane == turn, earlier, carries)
            tl.store(carry_at + n * dim, carries, valid & (n < dstate))
            touched += of_C

    tl.store(carry_at, touched, batch < 0)
    at = log_decays_ptr + segment * size + own
    store_log_decays(at, A_at, all_steps, all_starts, dim, dstate, valid & (lane == 0))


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
