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
    states   (..., batch, dstate, dim) floats. Between chunks they wait in memory. One lane stores what another is to
             load, so each chunk has a barrier.
    table    (batch, spans, nchunks, dstate, 2, CHUNK) floats: B and C, in the order in which the threads load them.
             A span is a stretch of channels that share a group of B and one of C.
    touched  the sum of numbers that are loaded only to bring their neighbours into the cache. A store that never
             happens keeps the compiler from dropping those loads.

B_ptr and C_ptr are given only for a constant B or C, which is (dim, dstate), as A is. `marks` is (batch, padded), with
1 where a document starts and 2 for padding, whose step is 0. At a start the state is dropped, not multiplied by zero,
so a NaN stays in its document.

Tokens are contiguous, and all offsets are 64-bit. With ALIGNED, the length and the other strides are multiples of 8.
No other number is compiled in.
"""

# Triton builds tuples by adding to them
# mypy: disable-error-code="assignment, misc"

import triton.language as tl

from mamba_ssm.ops.triton.launcher import jit_for_all_sizes
from mamba_ssm.ops.triton.selective_scan_recurrence import (
    across_runs,
    decays_of,
    gated,
    sigmoid,
    steps_of,
    store_log_decays,
    sum_channels,
    sum_lanes,
    sum_tokens,
    survey,
    through,
    unless_padding,
    unless_start,
    walk,
    walk_back,
)
from mamba_ssm.ops.triton.selective_scan_tiles import (
    CHUNK,
    LANES,
    LOG2_E,
    PIECE,
    RUN,
    add_products,
    load,
    load_marks,
    load_row,
    locate,
    place,
    products,
    repeated,
    store,
    to_columns,
    to_tile,
    token_of,
    touch,
)

PARAMETERS = "A_ptr", "B_ptr", "C_ptr", "D_ptr", "delta_bias_ptr"  # Sharding leaves them at any address
SUMS = "sums_ptr", "dB_ptr", "dC_ptr"  # They follow the carry in one allocation
TABLE_STATES = tl.constexpr(8)


@jit_for_all_sizes(*PARAMETERS)
def table_kernel(
    B_ptr, C_ptr,  # Here they are given only if they vary
    marks_ptr, table_ptr,
    stride_B_batch, stride_B_group, stride_B_state, stride_B_token,
    stride_C_batch, stride_C_group, stride_C_state, stride_C_token,
    seqlen, dstate, spans, b_groups, c_groups,
):  # fmt: skip
    """A program copies TABLE_STATES states of one chunk."""
    program, nchunks, tops = tl.program_id(0), tl.cdiv(seqlen.to(tl.int64), CHUNK), tl.cdiv(dstate, TABLE_STATES)
    n = (program % tops * TABLE_STATES + tl.arange(0, TABLE_STATES)[:, None]).to(tl.int64)
    chunks = (program // tops).to(tl.int64)
    row, span, column = chunks // nchunks // spans, chunks // nchunks % spans, tl.arange(0, CHUNK)[None, :]
    token = chunks % nchunks * CHUNK + token_of(column)
    at, wanted = table_ptr + (chunks * dstate + n) * 2 * CHUNK + column, (n < dstate) & (token < seqlen)
    if C_ptr is not None:
        C_ptr += row * stride_C_batch + span // (spans // c_groups) * stride_C_group
        tl.store(at + CHUNK, tl.load(C_ptr + n * stride_C_state + token * stride_C_token, wanted, 0.0), n < dstate)
    if B_ptr is not None:
        if marks_ptr is not None:  # A step of 0 would not keep a NaN out of the state
            wanted &= tl.load(marks_ptr + row * nchunks * CHUNK + token) < 2
        B_ptr += row * stride_B_batch + span // (spans // b_groups) * stride_B_group
        tl.store(at, tl.load(B_ptr + n * stride_B_state + token * stride_B_token, wanted, 0.0), n < dstate)


@jit_for_all_sizes(*PARAMETERS)
def forward_kernel(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, table_ptr, D_ptr, z_ptr, delta_bias_ptr, marks_ptr, out_ptr,
    states_ptr,  # nchunks + 1 states: those that enter the chunks, and the last. Each segment's first is given.
    log_decays_ptr,  # Given instead of out_ptr, to find only what each segment adds to the next one's first state
    stride_u_batch, stride_u_dim, stride_delta_batch, stride_delta_dim, stride_z_batch, stride_z_dim,
    stride_out_batch, stride_out_dim,
    batch, dim, seqlen, dstate, span, segment_chunks,
    from_zero,  # Whether the first state is still to be filled in. The host would take longer over that.
    SOFTPLUS: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    PACKED: tl.constexpr = marks_ptr is not None
    SUMMARY: tl.constexpr = log_decays_ptr is not None
    row, segment, _block, table_row, channel, valid, lane = place(batch, dim, span, BLOCK)
    nchunks, size = tl.cdiv(seqlen.to(tl.int64), CHUNK), batch.to(tl.int64) * dim * dstate
    own = row * dstate * dim + channel
    begin, end = segment * segment_chunks, tl.minimum((segment + 1) * segment_chunks, nchunks)
    touched = tl.zeros(channel.shape, tl.float32)
    all_steps, all_starts = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.int32)
    for n in range(tl.where(segment == 0, from_zero * dstate, 0)):
        tl.store(states_ptr + own + n * dim.to(tl.int64), 0.0, valid & (lane == 0))

    for chunk in range(begin, end):
        where = locate(row, channel, valid, lane, chunk, seqlen, ALIGNED)
        source, target = (end, end) if SUMMARY else (chunk, chunk + 1)
        writes = valid & (lane == LANES - 1) & (SUMMARY | (chunk + 1 < end) | (end == nchunks))
        read_at, write_at = states_ptr + source * size + own, states_ptr + target * size + own
        table_at, parameter = table_ptr + (table_row * nchunks + chunk) * dstate * 2 * CHUNK, channel * dstate
        starts, padding = load_marks(marks_ptr, where, nchunks * CHUNK)
        x = load(u_ptr, stride_u_batch, stride_u_dim, where)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where)
        gate = None if z_ptr is None or SUMMARY else load(z_ptr, stride_z_batch, stride_z_dim, where)
        tl.debug_barrier()
        touched = touch(touched, table_at, (read_at,), dim, dstate)
        next_A, table_at = tl.load(A_ptr + parameter), table_at + lane * PIECE
        steps, _slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        step, fed = to_columns(steps), to_columns(unless_padding(steps * x, padding))
        runs = survey(tl.sum(steps, 1), starts, lane)
        all_steps, all_starts = all_steps + runs[1], all_starts | starts
        if D_ptr is None:
            y = repeated(tl.zeros(channel.shape, tl.float32))
        else:
            y = to_columns(x * tl.load(D_ptr + channel).to(tl.float32)[:, None])

        for n in range(dstate):
            rate, state = next_A * LOG2_E, tl.load(read_at)
            if SUMMARY:
                state = tl.where(chunk > begin, state, 0.0)
            B, C = load_row(table_at, B_ptr, parameter), load_row(table_at + CHUNK, C_ptr, parameter)
            parameter += tl.minimum(dstate - 1 - n, 1)  # A is loaded a turn ahead. A mask would stall the loop.
            next_A = tl.load(A_ptr + parameter)
            a, inputs = decays_of(rate, step), products(fed, B)
            added = walk(None, a, inputs, starts, PACKED)[RUN]
            entering, _dh = across_runs(runs, rate, state, added, None, PACKED)
            h = walk(entering, a, inputs, starts, PACKED)
            y = add_products(y, h[1:], C)
            tl.store(write_at, through(rate, runs[1], starts, entering, added, PACKED) if SUMMARY else h[RUN], writes)
            table_at, read_at, write_at = table_at + 2 * CHUNK, read_at + dim, write_at + dim

        if not SUMMARY:
            store(out_ptr, stride_out_batch, stride_out_dim, where, gated(to_tile(y), gate), ALIGNED)

    tl.store(states_ptr + own, touched, batch < 0)
    if SUMMARY:
        at = log_decays_ptr + segment * size + own
        store_log_decays(at, A_ptr + channel * dstate, all_steps, all_starts, dim, dstate, valid & (lane == 0))


@jit_for_all_sizes(*PARAMETERS, *SUMS)
def backward_kernel(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, table_ptr, D_ptr, z_ptr, delta_bias_ptr, marks_ptr, states_ptr, dout_ptr,
    carry_ptr,  # For each segment, from the last: the gradient of the state that leaves it, then of the one that enters
    du_ptr, ddelta_ptr, dz_ptr, out_ptr,
    # These are added to. Each segment and row has its own part of the first, and of a constant dB or dC.
    sums_ptr,  # (parts, dstate + 2, dim): dA, dD and the gradient of delta_bias
    dB_ptr, dC_ptr,  # (batch, slots, dstate, padded), with a slot for each group or for each block of channels
    stride_u_batch, stride_u_dim, stride_delta_batch, stride_delta_dim, stride_z_batch, stride_z_dim,
    stride_dout_batch, stride_dout_dim, stride_du_batch, stride_du_dim, stride_ddelta_batch, stride_ddelta_dim,
    stride_dz_batch, stride_dz_dim, stride_out_batch, stride_out_dim,
    batch, dim, seqlen, dstate, span, nblocks, b_slots, c_slots, segment_chunks,
    SOFTPLUS: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    PACKED: tl.constexpr = marks_ptr is not None
    row, segment, block, table_row, channel, valid, lane = place(batch, dim, span, BLOCK)
    nchunks, part = tl.cdiv(seqlen.to(tl.int64), CHUNK), segment * batch + row
    padded, end, keeper = nchunks * CHUNK, nchunks - segment * segment_chunks, valid & (lane == 0)
    own, sums_at = part * dstate * dim + channel, sums_ptr + part * (dstate + 2) * dim + channel
    dB_at = dB_ptr + (row * b_slots + block // tl.cdiv(nblocks, b_slots)) * dstate * padded
    dC_at = dC_ptr + (row * c_slots + block // tl.cdiv(nblocks, c_slots)) * dstate * padded
    is_C, token = tl.arange(0, 2 * CHUNK) >= CHUNK, token_of(tl.arange(0, 2 * CHUNK))
    first_dB_dC, varies = tl.where(is_C, dC_at, dB_at) + token, tl.where(is_C, C_ptr is None, B_ptr is None)
    touched = tl.zeros(channel.shape, tl.float32)
    dD, ddelta_bias = touched, touched

    for back in range(tl.minimum(end, segment_chunks).to(tl.int32)):
        chunk = end - 1 - back
        where = locate(row, channel, valid, lane, chunk, seqlen, ALIGNED)
        # One load and one store serve three lanes. The first reads the entering state and writes the carry, which the
        # last reads. The second adds to dA.
        write_at = tl.where(lane == 1, sums_at, carry_ptr + own)
        entering_at = states_ptr + (chunk * batch + row) * dstate * dim + channel
        read_at = tl.where(lane == 0, entering_at, write_at)
        table_at, parameter = table_ptr + (table_row * nchunks + chunk) * dstate * 2 * CHUNK, channel * dstate
        starts, padding = load_marks(marks_ptr, where, padded)
        x = load(u_ptr, stride_u_batch, stride_u_dim, where)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where)
        dout = load(dout_ptr, stride_dout_batch, stride_dout_dim, where)
        gate = None if z_ptr is None else load(z_ptr, stride_z_batch, stride_z_dim, where)
        tl.debug_barrier()
        touched = touch(touched, table_at, (entering_at, carry_ptr + own, sums_at), dim, dstate)
        next_A, table_at = tl.load(A_ptr + parameter), table_at + lane * PIECE
        dy = to_columns(gated(dout, gate))
        steps, _slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        step, fed = to_columns(steps), to_columns(unless_padding(steps * x, padding))
        runs = survey(tl.sum(steps, 1), starts, lane)
        y = repeated(tl.zeros(channel.shape, tl.float32))
        dfed, dstep, dB_dC_at = y, y, first_dB_dC + chunk * CHUNK

        for n in range(dstate):
            A, edge = next_A, tl.where(valid, tl.load(read_at), 0.0)
            B, C = load_row(table_at, B_ptr, parameter), load_row(table_at + CHUNK, C_ptr, parameter)
            parameter += tl.minimum(dstate - 1 - n, 1)
            next_A = tl.load(A_ptr + parameter)

            a, inputs = decays_of(A * LOG2_E, step), products(fed, B)
            added = walk(None, a, inputs, starts, PACKED)[RUN]
            added_back = walk_back(None, a, dy, C, starts, PACKED)[1][0]
            entering, later = across_runs(runs, A * LOG2_E, edge, added, added_back, PACKED)
            h = walk(entering, a, inputs, starts, PACKED)
            dh, earlier = walk_back(later, a, dy, C, starts, PACKED)
            w = ()
            for t in tl.static_range(RUN):
                w += (unless_start(starts, t, earlier[t] * h[t], 0.0, PACKED),)
            y, dfed = add_products(y, h[1:], C), add_products(dfed, dh, B)
            dstep = add_products(dstep, w, repeated(A))

            dB_terms, dC_terms = to_tile(dh) * to_tile(fed), to_tile(h[1:]) * to_tile(dy)
            dB_dC = sum_channels(dB_terms, dC_terms)
            dA = sum_lanes(tl.sum(to_tile(w) * to_tile(step), 1))  # Here it fills the wait for shared memory
            tl.store(write_at, tl.where(lane == 0, earlier[0], edge + dA), valid & (lane < 2))
            if B_ptr is not None:
                sum_tokens(dB_ptr + own + n * dim.to(tl.int64), keeper, dB_terms)
            if C_ptr is not None:
                sum_tokens(dC_ptr + own + n * dim.to(tl.int64), keeper, dC_terms)
            if B_ptr is None or C_ptr is None:
                tl.atomic_add(dB_dC_at, dB_dC, varies, sem="relaxed")
            read_at, write_at = read_at + dim, write_at + dim
            table_at, dB_dC_at = table_at + 2 * CHUNK, dB_dC_at + padded

        # The inputs are loaded again, since the loop has no registers to spare for them
        x = load(u_ptr, stride_u_batch, stride_u_dim, where)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where)
        if z_ptr is not None:
            gate = load(z_ptr, stride_z_batch, stride_z_dim, where)
            dout = load(dout_ptr, stride_dout_batch, stride_dout_dim, where)
        du, out = to_tile(dfed) * to_tile(step), to_tile(y)
        if D_ptr is not None:
            skip = tl.load(D_ptr + channel).to(tl.float32)[:, None]
            du, out, dD = du + skip * to_tile(dy), out + skip * x, dD + tl.sum(to_tile(dy) * x, 1)
        _steps_again, slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        ddelta = (to_tile(dstep) + to_tile(dfed) * x) * slopes
        ddelta_bias += tl.sum(ddelta, 1)
        store(du_ptr, stride_du_batch, stride_du_dim, where, du, ALIGNED)
        store(ddelta_ptr, stride_ddelta_batch, stride_ddelta_dim, where, ddelta, ALIGNED)
        if z_ptr is not None:
            opened = sigmoid(gate)
            dz = dout * out * opened * (1 + gate * (1 - opened))
            store(dz_ptr, stride_dz_batch, stride_dz_dim, where, dz, ALIGNED)
            out *= gate * opened
        if out_ptr is not None:
            store(out_ptr, stride_out_batch, stride_out_dim, where, out, ALIGNED)

    if D_ptr is not None:
        tl.store(sums_at + dstate * dim.to(tl.int64), sum_lanes(dD), keeper)
    if delta_bias_ptr is not None:
        tl.store(sums_at + (dstate + 1) * dim.to(tl.int64), sum_lanes(ddelta_bias), keeper)
    tl.store(sums_at, touched, batch < 0)


@jit_for_all_sizes(*PARAMETERS)
def backward_summary_kernel(
    delta_ptr, A_ptr, C_ptr, table_ptr, z_ptr, delta_bias_ptr, marks_ptr, dout_ptr,
    carry_ptr,  # Zeros but for the first. Each segment puts in what its own outputs give to the segment before it.
    log_decays_ptr,
    stride_delta_batch, stride_delta_dim, stride_z_batch, stride_z_dim, stride_dout_batch, stride_dout_dim,
    batch, dim, seqlen, dstate, span, segment_chunks,
    SOFTPLUS: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    PACKED: tl.constexpr = marks_ptr is not None
    row, segment, _block, table_row, channel, valid, lane = place(batch, dim, span, BLOCK)
    nchunks, size = tl.cdiv(seqlen.to(tl.int64), CHUNK), batch.to(tl.int64) * dim * dstate
    own = row * dstate * dim + channel
    touched = tl.zeros(channel.shape, tl.float32)
    all_steps, all_starts = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.int32)

    for back in range(segment_chunks):
        chunk, carry_at = nchunks - segment * segment_chunks - 1 - back, carry_ptr + (segment + 1) * size + own
        where = locate(row, channel, valid, lane, chunk, seqlen, ALIGNED)
        table_at, parameter = table_ptr + (table_row * nchunks + chunk) * dstate * 2 * CHUNK, channel * dstate
        starts, padding = load_marks(marks_ptr, where, nchunks * CHUNK)
        delta = load(delta_ptr, stride_delta_batch, stride_delta_dim, where)
        dout = load(dout_ptr, stride_dout_batch, stride_dout_dim, where)
        gate = None if z_ptr is None else load(z_ptr, stride_z_batch, stride_z_dim, where)
        tl.debug_barrier()
        touched = touch(touched, table_at, (carry_at,), dim, dstate)
        next_A, table_at = tl.load(A_ptr + parameter), table_at + lane * PIECE
        dy = to_columns(gated(dout, gate))
        steps, _slopes = steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS)
        step, runs = to_columns(steps), survey(tl.sum(steps, 1), starts, lane)
        all_steps, all_starts = all_steps + runs[1], all_starts | starts

        for n in range(dstate):
            rate, carry, C = next_A * LOG2_E, tl.load(carry_at), load_row(table_at + CHUNK, C_ptr, parameter)
            parameter += tl.minimum(dstate - 1 - n, 1)
            next_A = tl.load(A_ptr + parameter)
            added = walk_back(None, decays_of(rate, step), dy, C, starts, PACKED)[1][0]
            _h, later = across_runs(runs, rate, carry, None, added, PACKED)
            tl.store(carry_at, through(rate, runs[1], starts, later, added, PACKED), valid & (lane == 0))
            table_at, carry_at = table_at + 2 * CHUNK, carry_at + dim

    tl.store(carry_ptr + own, touched, batch < 0)
    at = log_decays_ptr + segment * size + own
    store_log_decays(at, A_ptr + channel * dstate, all_steps, all_starts, dim, dstate, valid & (lane == 0))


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
