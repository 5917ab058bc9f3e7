"""The kernels of the fast scan. ssd_fast.py has the equations, and ssd_fast_plans.py launches them.

Names used throughout:
    chunk   CHUNK tokens in a row. A `slab` numbers the chunks of all batch rows.
    unit    BLOCK_P channels of one head. The channels of a head do not mix, so a wide head is several units.
    steps   (slab, head, 4, CHUNK) floats, which _steps_kernel writes:
            STEP        dt, after bias, softplus and limits
            LOG_DECAY   the running sum of dt * A within the chunk, in powers of two
            FROM_START  how much of the state at the chunk's start reaches this token
            TO_END      how much of this token's input reaches the state at the chunk's end, dt included
    states  (slab, unit, BLOCK_P, BLOCK_N), in the backward pass only. For 16-bit inputs they are fp16, each divided
            by a scale of its own. dA is a long sum with much cancellation, and would feel bf16's coarser rounding.
    sums    (slab, unit, 6, CHUNK) floats, a token's shares of the gradients of dt, A and D.

Offsets to a tile are 64-bit. Those within one are 32-bit, and ssd_fast.py sees to it that they fit.
"""

import triton
import triton.language as tl

from mamba_ssm.ops.triton.softplus import softplus

STEP, LOG_DECAY, FROM_START, TO_END, NUM_STEPS = (tl.constexpr(i) for i in range(5))
# A token as the later and as the earlier one of a pair within half a chunk; as either, of a pair across the halves;
# paired with itself; reading the state at the chunk's start; writing the state at its end.
LATER, EARLIER, ACROSS, ITSELF, READS, WRITES, NUM_SUMS = (tl.constexpr(i) for i in range(7))


@triton.jit
def _tile(ptr, stride, nrows, ncols, ROWS: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """The pointers and the mask of a tile whose columns are contiguous."""
    if TRANSPOSED:
        rows, cols = tl.arange(0, ROWS)[None, :], tl.arange(0, COLS)[:, None]
    else:
        rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    return ptr + (rows * stride + cols), (rows < nrows) & (cols < ncols)


@triton.jit
def _load(ptr, stride, nrows, ncols, ROWS: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    ptrs, mask = _tile(ptr, stride, nrows, ncols, ROWS, COLS, TRANSPOSED)
    return tl.load(ptrs, mask=mask, other=0.0)


@triton.jit
def _store(ptr, stride, nrows, ncols, value, TRANSPOSED: tl.constexpr = False):
    if TRANSPOSED:
        ptrs, mask = _tile(ptr, stride, nrows, ncols, value.shape[1], value.shape[0], True)
    else:
        ptrs, mask = _tile(ptr, stride, nrows, ncols, value.shape[0], value.shape[1])
    tl.store(ptrs, value, mask=mask)


@triton.jit
def _load_steps(ptr, SIZE: tl.constexpr, CHUNK: tl.constexpr):
    """All four of the steps of SIZE tokens, as one tile.

    Triton would leave each vector's fetch to a few threads of one warp, in many small pieces that the others wait for.
    """
    slots = tl.arange(0, 2)[:, None] * 2 + tl.arange(0, 2)[None, :]
    even, odd = tl.split(tl.load(ptr + tl.arange(0, SIZE)[:, None, None] + slots[None, :, :] * CHUNK))
    step, from_start = tl.split(even)
    log_decay, to_end = tl.split(odd)
    return step, log_decay, from_start, to_end


@triton.jit
def _documents(seq_idx_ptr, start, seqlen, SIZE: tl.constexpr):
    """The documents of SIZE tokens. The last one goes on past the sequence's end."""
    return tl.load(seq_idx_ptr + tl.minimum(start + tl.arange(0, SIZE), seqlen - 1))


@triton.jit
def _fp16_scale(peak):
    """The power of two to divide by so that `peak` lies high in fp16's range, and its inverse."""
    scale = (tl.maximum(peak, 1e-30) * 2.0**-14).to(tl.int32, bitcast=True) & 0x7F800000
    return scale.to(tl.float32, bitcast=True), (0x7F000000 - scale).to(tl.float32, bitcast=True)


@triton.jit
def _to_fp16(a):
    """`a` in fp16, each row divided by a scale of its own; and those scales."""
    a = a.to(tl.float32)
    scale, inverse = _fp16_scale(tl.max(tl.abs(a), 1))
    return (a * inverse[:, None]).to(tl.float16), scale


@triton.jit
def _dot_fp32(a, b, acc, REFINE: tl.constexpr = False):
    """acc + a @ b, for `a` in fp32. With REFINE, what `a` loses by rounding to b's type is multiplied too."""
    if b.dtype == tl.float16:
        rounded, scale = _to_fp16(a)
        product = tl.dot(rounded, b)
        if REFINE:
            product = tl.dot((a * (1.0 / scale)[:, None] - rounded).to(b.dtype), b, product)
        acc += product * scale[:, None]
    elif REFINE and b.dtype == tl.bfloat16:
        high = (a.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        acc = tl.dot((a - high).to(b.dtype), b, tl.dot(high.to(b.dtype), b, acc))
    else:
        acc = tl.dot(a.to(b.dtype), b, acc)
    return acc


@triton.jit
def _through_segments(state, segment_states_ptr, segment_decays_ptr, first, count, nunits):
    """The state after `count` more segments, of which _states_kernel has left a summary from index `first` on."""
    for segment in range(count):
        index = first + tl.cast(segment, tl.int64) * nunits
        added = _load(
            segment_states_ptr + index * state.numel,
            state.shape[1],
            state.shape[0],
            state.shape[1],
            state.shape[0],
            state.shape[1],
        )
        state = state * tl.load(segment_decays_ptr + index) + added
    return state


@triton.jit
def _decay(later, earlier, last):
    """The decay from one token to another, given their log decays and that of a token no earlier than both.

    The cap keeps it finite for pairs in the wrong order, which get multiplied by 0. It is 1 unless A is positive.
    """
    return tl.exp2(tl.minimum(later - earlier, tl.maximum(last, 0.0)))


@triton.jit
def _steps(
    dt_ptr,
    A_ptr,
    dt_bias_ptr,
    seq_idx_ptr,
    stride_dt_seqlen,
    start,
    seqlen,
    first_head,
    nheads,
    dt_min,
    dt_max,
    DT_SOFTPLUS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """(head, token) tiles of one chunk: dt, its derivative by the raw dt, the log decay and the two decays."""
    heads, tokens = first_head + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, CHUNK)[None, :]
    dt = _load(
        dt_ptr + start.to(tl.int64) * stride_dt_seqlen + first_head,
        stride_dt_seqlen,
        seqlen - start,
        nheads - first_head,
        CHUNK,
        BLOCK_H,
        True,
    ).to(tl.float32)
    if dt_bias_ptr is not None:
        dt += tl.load(dt_bias_ptr + heads, mask=heads < nheads, other=0.0).to(tl.float32)
    slope = 1.0
    if DT_SOFTPLUS:
        slope = tl.where(dt <= 20.0, tl.sigmoid(dt), 1.0)
        dt = tl.where(dt <= 20.0, softplus(dt), dt)
    slope = tl.where((dt < dt_min) | (dt > dt_max) | (tokens >= seqlen - start), 0.0, slope)
    dt = tl.where(tokens < seqlen - start, tl.minimum(tl.maximum(dt, dt_min), dt_max), 0.0)
    A = tl.load(A_ptr + heads, mask=heads < nheads, other=0.0).to(tl.float32)
    log_decay = tl.cumsum(dt * (A * 1.4426950408889634), 1)
    whole = tl.sum(tl.where(tokens == CHUNK - 1, log_decay, 0.0), 1)[:, None]
    from_start, to_end = tl.exp2(log_decay), _decay(whole, log_decay, whole)
    if seq_idx_ptr is not None:
        documents = _documents(seq_idx_ptr, start, seqlen, CHUNK)[None, :]
        from_start = tl.where(documents == tl.load(seq_idx_ptr + start - 1, mask=start > 0, other=0), from_start, 0.0)
        to_end = tl.where(documents == tl.load(seq_idx_ptr + tl.minimum(start + CHUNK, seqlen) - 1), to_end, 0.0)
    return dt, slope, log_decay, from_start, to_end


@triton.jit(do_not_specialize=["seqlen", "stride_dt_batch"])
def _steps_kernel(
    dt_ptr,
    A_ptr,
    dt_bias_ptr,
    seq_idx_ptr,
    steps_ptr,
    seqlen,
    nheads,
    dt_min,
    dt_max,
    stride_dt_batch,
    stride_dt_seqlen,
    DT_SOFTPLUS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    CHUNK: tl.constexpr,
):
    blocks, nchunks = tl.cdiv(nheads, BLOCK_H), tl.cdiv(seqlen, CHUNK)
    slab, first_head = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_H
    row, start = (slab // nchunks).to(tl.int64), slab % nchunks * CHUNK
    if seq_idx_ptr is not None:
        seq_idx_ptr += row * seqlen
    dt, _, log_decay, from_start, to_end = _steps(
        dt_ptr + row * stride_dt_batch,
        A_ptr,
        dt_bias_ptr,
        seq_idx_ptr,
        stride_dt_seqlen,
        start,
        seqlen,
        first_head,
        nheads,
        dt_min,
        dt_max,
        DT_SOFTPLUS,
        BLOCK_H,
        CHUNK,
    )
    ptrs, mask = _tile(
        steps_ptr + (slab.to(tl.int64) * nheads + first_head) * NUM_STEPS * CHUNK,
        NUM_STEPS * CHUNK,
        nheads - first_head,
        CHUNK,
        BLOCK_H,
        CHUNK,
    )
    tl.store(ptrs + STEP * CHUNK, dt, mask=mask)
    tl.store(ptrs + LOG_DECAY * CHUNK, log_decay, mask=mask)
    tl.store(ptrs + FROM_START * CHUNK, from_start, mask=mask)
    tl.store(ptrs + TO_END * CHUNK, to_end * dt, mask=mask)


@triton.jit(do_not_specialize=["seqlen", "nheads", "heads_per_group", "nsegments", "segment_chunks"])
def _output_kernel(
    x_ptr,
    B_ptr,
    C_ptr,
    z_ptr,
    D_ptr,
    seq_idx_ptr,
    steps_ptr,
    initial_ptr,
    segment_states_ptr,
    segment_decays_ptr,
    out_ptr,
    gated_ptr,
    final_ptr,
    seqlen,
    nheads,
    heads_per_group,
    nsegments,
    segment_chunks,
    stride_x_batch,
    stride_x_seqlen,
    stride_x_head,
    stride_B_batch,
    stride_B_seqlen,
    stride_B_group,
    stride_C_batch,
    stride_C_seqlen,
    stride_C_group,
    stride_z_batch,
    stride_z_seqlen,
    stride_z_head,
    D_HAS_HDIM: tl.constexpr,
    HEADDIM: tl.constexpr,
    DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """One unit's output over one segment of the sequence. The state stays in registers from chunk to chunk."""
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    nunits, nchunks = nheads * TILES, tl.cdiv(seqlen, CHUNK)
    unit, segment = tl.program_id(0) % nunits, tl.program_id(0) // nunits % nsegments
    row = (tl.program_id(0) // nunits // nsegments).to(tl.int64)
    head, group = (unit // TILES).to(tl.int64), (unit // TILES // heads_per_group).to(tl.int64)
    channel = unit % TILES * BLOCK_P
    width = HEADDIM - channel
    x_ptr += row * stride_x_batch + head * stride_x_head + channel
    B_ptr += row * stride_B_batch + group * stride_B_group
    C_ptr += row * stride_C_batch + group * stride_C_group
    out_offset, stride_out = (row * seqlen * nheads + head) * HEADDIM + channel, nheads * HEADDIM
    state_offset = ((row * nheads + head) * HEADDIM + channel) * DSTATE
    tokens, channels = tl.arange(0, CHUNK), tl.arange(0, BLOCK_P)
    if D_ptr is not None:
        if D_HAS_HDIM:
            D = tl.load(D_ptr + head * HEADDIM + channel + channels, mask=channels < width, other=0.0).to(tl.float32)[
                :, None
            ]
        else:
            D = tl.load(D_ptr + head).to(tl.float32)

    state = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
    if initial_ptr is not None:
        state = _load(initial_ptr + state_offset, DSTATE, width, DSTATE, BLOCK_P, BLOCK_N).to(tl.float32)
    if segment_states_ptr is not None:
        state = _through_segments(
            state, segment_states_ptr, segment_decays_ptr, row * (nsegments - 1) * nunits + unit, segment, nunits
        )

    # x and the output are transposed, (channel, token). The state is then a product's left operand, which tensor cores
    # take straight from registers. Triton does not fetch x ahead, since it has several uses, so the loop does.
    first = segment * segment_chunks
    next_x = _load(
        x_ptr + first.to(tl.int64) * CHUNK * stride_x_seqlen,
        stride_x_seqlen,
        seqlen - first * CHUNK,
        width,
        CHUNK,
        BLOCK_P,
        True,
    )
    for chunk in tl.range(first, tl.minimum(first + segment_chunks, nchunks), num_stages=STAGES):
        start, left = tl.cast(chunk, tl.int64) * CHUNK, seqlen - chunk * CHUNK
        steps = steps_ptr + ((row * nchunks + chunk) * nheads + head) * NUM_STEPS * CHUNK
        x = next_x
        next_x = _load(
            x_ptr + (start + CHUNK) * stride_x_seqlen, stride_x_seqlen, left - CHUNK, width, CHUNK, BLOCK_P, True
        )
        B = _load(B_ptr + start * stride_B_seqlen, stride_B_seqlen, left, DSTATE, CHUNK, BLOCK_N)
        C = _load(C_ptr + start * stride_C_seqlen, stride_C_seqlen, left, DSTATE, CHUNK, BLOCK_N, True)
        log_decay = tl.load(steps + LOG_DECAY * CHUNK + tokens)
        reaches = tokens[:, None] <= tokens[None, :]
        if seq_idx_ptr is not None:
            documents = _documents(seq_idx_ptr + row * seqlen, chunk * CHUNK, seqlen, CHUNK)
            reaches &= documents[:, None] == documents[None, :]
        weights = tl.dot(B, C) * tl.exp2(log_decay[None, :] - log_decay[:, None])
        weights = tl.where(reaches, weights * tl.load(steps + STEP * CHUNK + tokens)[:, None], 0.0).to(x.dtype)
        out = _dot_fp32(state, C, tl.zeros((BLOCK_P, CHUNK), tl.float32))
        out *= tl.load(steps + FROM_START * CHUNK + tokens)[None, :]
        if D_ptr is not None:
            out += D * x
        state *= tl.load(steps + FROM_START * CHUNK + CHUNK - 1)
        out = tl.dot(x, weights, out)
        state = _dot_fp32(x * tl.load(steps + TO_END * CHUNK + tokens)[None, :], B, state)
        _store(out_ptr + out_offset + start * stride_out, stride_out, left, width, out, True)
        if z_ptr is not None:
            z = _load(
                z_ptr + row * stride_z_batch + head * stride_z_head + channel + start * stride_z_seqlen,
                stride_z_seqlen,
                left,
                width,
                CHUNK,
                BLOCK_P,
                True,
            ).to(tl.float32)
            _store(gated_ptr + out_offset + start * stride_out, stride_out, left, width, out * z * tl.sigmoid(z), True)
    if segment == nsegments - 1:
        _store(final_ptr + state_offset, DSTATE, width, DSTATE, state)


@triton.jit(do_not_specialize=["seqlen", "nheads", "heads_per_group", "nsegments", "segment_chunks"])
def _states_kernel(
    x_ptr,
    B_ptr,
    steps_ptr,
    segment_states_ptr,
    segment_decays_ptr,
    first_ptr,
    last_ptr,
    states_ptr,
    scales_ptr,
    passing_ptr,
    seqlen,
    nheads,
    heads_per_group,
    nsegments,
    segment_chunks,
    stride_x_batch,
    stride_x_seqlen,
    stride_x_head,
    stride_B_batch,
    stride_B_seqlen,
    stride_B_group,
    BACKWARD: tl.constexpr,
    REFINE: tl.constexpr,
    HEADDIM: tl.constexpr,
    DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Walk one unit's state through one segment, and store it at each chunk's start.

    Without states_ptr, store only the segment's summary: what it adds to the state, and how much it lets through.

    BACKWARD takes dout and C for x and B, and walks from the last chunk to the first. It replaces each stored state by
    the gradient of the state at the chunk's end. `passing` gets their product: the gradient of the chunk's whole decay.
    """
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    nunits, nchunks = nheads * TILES, tl.cdiv(seqlen, CHUNK)
    unit, segment = tl.program_id(0) % nunits, tl.program_id(0) // nunits % nsegments
    row = (tl.program_id(0) // nunits // nsegments).to(tl.int64)
    head, group = (unit // TILES).to(tl.int64), (unit // TILES // heads_per_group).to(tl.int64)
    channel = unit % TILES * BLOCK_P
    width = HEADDIM - channel
    x_ptr += row * stride_x_batch + head * stride_x_head + channel
    B_ptr += row * stride_B_batch + group * stride_B_group
    state_offset = ((row * nheads + head) * HEADDIM + channel) * DSTATE
    state, through = tl.zeros((BLOCK_P, BLOCK_N), tl.float32), 1.0
    if first_ptr is not None:
        state = _load(first_ptr + state_offset, DSTATE, width, DSTATE, BLOCK_P, BLOCK_N).to(tl.float32)
    if states_ptr is not None and segment_states_ptr is not None:
        state = _through_segments(
            state, segment_states_ptr, segment_decays_ptr, row * (nsegments - 1) * nunits + unit, segment, nunits
        )
    channels = tl.arange(0, BLOCK_P)
    for count in tl.range(
        segment * segment_chunks, tl.minimum((segment + 1) * segment_chunks, nchunks), num_stages=STAGES
    ):
        chunk = nchunks - 1 - count if BACKWARD else count
        start, left = tl.cast(chunk, tl.int64) * CHUNK, seqlen - chunk * CHUNK
        steps = steps_ptr + ((row * nchunks + chunk) * nheads + head) * NUM_STEPS * CHUNK
        # What needs no load comes first, while this chunk's are still on their way.
        if states_ptr is not None:
            index = (row * nchunks + chunk) * nunits + unit
            stored_ptrs = (
                states_ptr + index * BLOCK_P * BLOCK_N + (channels[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :])
            )
            inverse = 1.0
            if scales_ptr is not None:
                scale, inverse = _fp16_scale(tl.max(tl.abs(state)))
            stored = (state * inverse).to(states_ptr.dtype.element_ty)
            if BACKWARD:
                # The sum over all warps is also the barrier between reading the old values and writing the new.
                old_scale = 1.0 if scales_ptr is None else tl.load(scales_ptr + index)
                passing = tl.sum(state * tl.load(stored_ptrs))
                tl.store(passing_ptr + index, passing * tl.load(steps + FROM_START * CHUNK + CHUNK - 1) * old_scale)
            if scales_ptr is not None:
                tl.store(scales_ptr + index, scale)
            tl.store(stored_ptrs, stored)
        decay = tl.load(steps + FROM_START * CHUNK + CHUNK - 1)
        through *= decay
        x = _load(x_ptr + start * stride_x_seqlen, stride_x_seqlen, left, width, CHUNK, BLOCK_P, True)
        B = _load(B_ptr + start * stride_B_seqlen, stride_B_seqlen, left, DSTATE, CHUNK, BLOCK_N)
        weights = tl.load(steps + (FROM_START if BACKWARD else TO_END) * CHUNK + tl.arange(0, CHUNK))
        state = _dot_fp32(x * weights[None, :], B, state * decay, REFINE)
    if states_ptr is None:
        summary = tl.program_id(0).to(tl.int64)
        _store(segment_states_ptr + summary * BLOCK_P * BLOCK_N, BLOCK_N, BLOCK_P, BLOCK_N, state)
        tl.store(segment_decays_ptr + summary, through)
    if last_ptr is not None and segment == nsegments - 1:
        _store(last_ptr + state_offset, DSTATE, width, DSTATE, state)


@triton.jit(do_not_specialize=["seqlen", "ngroups", "heads_per_group"])
def _pairs_kernel(
    x_ptr,
    dout_ptr,
    B_ptr,
    C_ptr,
    seq_idx_ptr,
    steps_ptr,
    sums_ptr,
    dCB_ptr,
    CB_diagonal_ptr,
    seqlen,
    ngroups,
    heads_per_group,
    stride_x_batch,
    stride_x_seqlen,
    stride_x_head,
    stride_dout_batch,
    stride_dout_seqlen,
    stride_dout_head,
    stride_B_batch,
    stride_B_seqlen,
    stride_B_group,
    stride_C_batch,
    stride_C_seqlen,
    stride_C_group,
    HEADDIM: tl.constexpr,
    DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The gradients that flow between two tokens of one chunk, for all heads of a group.

    The (later, earlier) pairs make a triangle. Three programs take a square of it each: two on the diagonal, one below.
    """
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    HALF: tl.constexpr = CHUNK // 2
    nheads, nchunks = ngroups * heads_per_group, tl.cdiv(seqlen, CHUNK)
    square, group, slab = tl.program_id(0) % 3, tl.program_id(0) // 3 % ngroups, tl.program_id(0) // 3 // ngroups
    row, start = (slab // nchunks).to(tl.int64), slab % nchunks * CHUNK
    slab, group = slab.to(tl.int64), group.to(tl.int64)
    later, earlier = (square + 1) // 2 * HALF, square // 2 * HALF
    later_left, earlier_left = seqlen - start - later, seqlen - start - earlier
    later_start, earlier_start = (start + later).to(tl.int64), (start + earlier).to(tl.int64)
    dout_ptr += row * stride_dout_batch + later_start * stride_dout_seqlen
    x_ptr += row * stride_x_batch + earlier_start * stride_x_seqlen
    C = _load(
        C_ptr + row * stride_C_batch + later_start * stride_C_seqlen + group * stride_C_group,
        stride_C_seqlen,
        later_left,
        DSTATE,
        HALF,
        BLOCK_N,
    )
    B = _load(
        B_ptr + row * stride_B_batch + earlier_start * stride_B_seqlen + group * stride_B_group,
        stride_B_seqlen,
        earlier_left,
        DSTATE,
        HALF,
        BLOCK_N,
        True,
    )
    tokens = tl.arange(0, HALF)
    distance = later - earlier + tokens[:, None] - tokens[None, :]
    reaches = distance >= 0
    if seq_idx_ptr is not None:
        reaches &= (
            _documents(seq_idx_ptr + row * seqlen, start + later, seqlen, HALF)[:, None]
            == _documents(seq_idx_ptr + row * seqlen, start + earlier, seqlen, HALF)[None, :]
        )
    CB = tl.dot(C, B)
    on_diagonal = later == earlier
    tl.store(
        CB_diagonal_ptr + (slab * ngroups + group) * CHUNK + later + tokens,
        tl.sum(tl.where(distance == 0, CB, 0.0), 1),
        mask=on_diagonal,
    )
    # A token's pair with itself does not decay. Left in, it would drown the others when the two sums are subtracted.
    CB = tl.where(reaches & (distance > 0), CB, 0.0)
    later_slot = tl.where(on_diagonal, LATER, ACROSS) * CHUNK + later
    earlier_slot = tl.where(on_diagonal, EARLIER, ACROSS) * CHUNK + earlier

    dCB = tl.zeros((HALF, HALF), tl.float32)
    for count in tl.range(heads_per_group * TILES, num_stages=STAGES):
        head, channel = group * heads_per_group + count // TILES, count % TILES * BLOCK_P
        steps = steps_ptr + (slab * nheads + head) * NUM_STEPS * CHUNK
        sums = sums_ptr + ((slab * nheads + head) * TILES + count % TILES) * NUM_SUMS * CHUNK
        dout = _load(
            dout_ptr + head * stride_dout_head + channel,
            stride_dout_seqlen,
            later_left,
            HEADDIM - channel,
            HALF,
            BLOCK_P,
        )
        x = _load(
            x_ptr + head * stride_x_head + channel,
            stride_x_seqlen,
            earlier_left,
            HEADDIM - channel,
            HALF,
            BLOCK_P,
            True,
        )
        dt, earlier_log_decay, _, _ = _load_steps(steps + earlier, HALF, CHUNK)
        dt = dt[None, :]
        log_decay = tl.load(steps + LOG_DECAY * CHUNK + later + tokens)[:, None]
        decay = _decay(log_decay, earlier_log_decay[None, :], log_decay)
        products = tl.dot(dout, x)
        itself = tl.sum(tl.where(tokens[:, None] == tokens[None, :], products, 0.0), 1)
        products *= decay
        dCB += products * dt
        products *= CB
        tl.store(sums + ITSELF * CHUNK + later + tokens, itself, mask=on_diagonal)
        tl.store(sums + later_slot + tokens, tl.sum(products * dt, 1))
        tl.store(sums + earlier_slot + tokens, tl.sum(products, 0))
    dCB_ptr += (slab * ngroups + group) * CHUNK * CHUNK
    _store(dCB_ptr + later * CHUNK + earlier, CHUNK, HALF, HALF, tl.where(reaches, dCB, 0.0))
    if not on_diagonal:
        _store(dCB_ptr + HALF, CHUNK, HALF, HALF, tl.zeros((HALF, HALF), tl.float32))


@triton.jit(do_not_specialize=["seqlen", "ngroups", "heads_per_group", "for_dB"])
def _dC_kernel(
    dout_ptr,
    B_ptr,
    C_ptr,
    steps_ptr,
    states_ptr,
    scales_ptr,
    dCB_ptr,
    sums_ptr,
    dC_ptr,
    seqlen,
    ngroups,
    heads_per_group,
    for_dB,
    stride_dout_batch,
    stride_dout_seqlen,
    stride_dout_head,
    stride_B_batch,
    stride_B_seqlen,
    stride_B_group,
    stride_C_batch,
    stride_C_seqlen,
    stride_C_group,
    stride_dC_batch,
    stride_dC_seqlen,
    stride_dC_group,
    HEADDIM: tl.constexpr,
    DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """dC of ROWS tokens of one group. With for_dB, and x, C, B and g for dout, B, C and the states: dB."""
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    PARTS: tl.constexpr = CHUNK // ROWS
    nheads, nchunks = ngroups * heads_per_group, tl.cdiv(seqlen, CHUNK)
    first, group, slab = (
        tl.program_id(0) % PARTS * ROWS,
        tl.program_id(0) // PARTS % ngroups,
        tl.program_id(0) // PARTS // ngroups,
    )
    row, start = (slab // nchunks).to(tl.int64), slab % nchunks * CHUNK
    left = seqlen - start - first
    slab, group, start = slab.to(tl.int64), group.to(tl.int64), start.to(tl.int64)
    tokens, channels = first + tl.arange(0, ROWS), tl.arange(0, BLOCK_P)
    dout_ptr += row * stride_dout_batch + (start + first) * stride_dout_seqlen
    B_ptr += row * stride_B_batch + start * stride_B_seqlen + group * stride_B_group
    C_ptr += row * stride_C_batch + (start + first) * stride_C_seqlen + group * stride_C_group
    dC_ptr += row * stride_dC_batch + (start + first) * stride_dC_seqlen + group * stride_dC_group
    dCB_ptr += (slab * ngroups + group) * CHUNK * CHUNK
    weight_slot, sum_slot = tl.where(for_dB != 0, TO_END, FROM_START), tl.where(for_dB != 0, WRITES, READS)
    stride_own, stride_other = tl.where(for_dB != 0, 1, CHUNK), tl.where(for_dB != 0, CHUNK, 1)

    COLS: tl.constexpr = BLOCK_N if BLOCK_N < 128 else 128  # More would not fit the registers
    for column in tl.static_range(0, BLOCK_N, COLS):
        C = _load(C_ptr + column, stride_C_seqlen, left, DSTATE - column, ROWS, COLS)
        dC = tl.zeros((ROWS, COLS), tl.float32)
        if column > 0:
            tl.debug_barrier()
        for count in tl.range(heads_per_group * TILES, num_stages=STAGES):
            head, channel = group * heads_per_group + count // TILES, count % TILES * BLOCK_P
            index = (slab * nheads + head) * TILES + count % TILES
            dout = _load(
                dout_ptr + head * stride_dout_head + channel, stride_dout_seqlen, left, HEADDIM - channel, ROWS, BLOCK_P
            )
            state = _load(states_ptr + index * BLOCK_P * BLOCK_N + column, BLOCK_N, BLOCK_P, COLS, BLOCK_P, COLS)
            weight = tl.load(steps_ptr + ((slab * nheads + head) * NUM_STEPS + weight_slot) * CHUNK + tokens)
            operand, scale = dout, 1.0
            if dout.dtype == tl.bfloat16:
                # A product with the identity is the cheapest way into the registers' layout that the next one needs.
                operand, scale = _to_fp16(tl.dot(dout, (channels[:, None] == channels[None, :]).to(dout.dtype)))
            if scales_ptr is not None:
                scale *= tl.load(scales_ptr + index)
            product = tl.dot(operand, state)
            dC += product * (weight * scale)[:, None]
            sums = sums_ptr + (index * NUM_SUMS + sum_slot) * CHUNK + tokens
            tl.store(sums, tl.sum(product * C, 1) * scale + (tl.load(sums) if column > 0 else 0.0))
        for other in tl.range(0, CHUNK, 64, num_stages=1):
            dCB = tl.load(dCB_ptr + tokens[:, None] * stride_own + (other + tl.arange(0, 64))[None, :] * stride_other)
            dC += tl.dot(
                dCB,
                _load(
                    B_ptr + other * stride_B_seqlen + column,
                    stride_B_seqlen,
                    left + first - other,
                    DSTATE - column,
                    64,
                    COLS,
                ),
            )
        _store(dC_ptr + column, stride_dC_seqlen, left, DSTATE - column, dC)


@triton.jit(do_not_specialize=["seqlen", "ngroups", "heads_per_group"])
def _dx_kernel(
    x_ptr,
    dout_ptr,
    B_ptr,
    C_ptr,
    D_ptr,
    seq_idx_ptr,
    steps_ptr,
    dstates_ptr,
    scales_ptr,
    dx_ptr,
    dD_ptr,
    seqlen,
    ngroups,
    heads_per_group,
    stride_x_batch,
    stride_x_seqlen,
    stride_x_head,
    stride_dout_batch,
    stride_dout_seqlen,
    stride_dout_head,
    stride_B_batch,
    stride_B_seqlen,
    stride_B_group,
    stride_C_batch,
    stride_C_seqlen,
    stride_C_group,
    stride_dx_batch,
    stride_dx_seqlen,
    stride_dx_head,
    D_HAS_HDIM: tl.constexpr,
    HEADDIM: tl.constexpr,
    DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """dx of ROWS tokens, for all heads of a group; and their share of dD, where D has a value for each channel."""
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    PARTS: tl.constexpr = CHUNK // ROWS
    nheads, nchunks = ngroups * heads_per_group, tl.cdiv(seqlen, CHUNK)
    first, group, slab = (
        tl.program_id(0) % PARTS * ROWS,
        tl.program_id(0) // PARTS % ngroups,
        tl.program_id(0) // PARTS // ngroups,
    )
    row, start = (slab // nchunks).to(tl.int64), slab % nchunks * CHUNK
    left = seqlen - start
    own, later, channels = first + tl.arange(0, ROWS), tl.arange(0, CHUNK), tl.arange(0, BLOCK_P)
    reaches = own[:, None] <= later[None, :]
    if seq_idx_ptr is not None:
        reaches &= (
            _documents(seq_idx_ptr + row * seqlen, start + first, seqlen, ROWS)[:, None]
            == _documents(seq_idx_ptr + row * seqlen, start, seqlen, CHUNK)[None, :]
        )
    slab, group, start = slab.to(tl.int64), group.to(tl.int64), start.to(tl.int64)
    x_ptr += row * stride_x_batch + (start + first) * stride_x_seqlen
    dx_ptr += row * stride_dx_batch + (start + first) * stride_dx_seqlen
    dout_ptr += row * stride_dout_batch + start * stride_dout_seqlen
    B = _load(
        B_ptr + row * stride_B_batch + (start + first) * stride_B_seqlen + group * stride_B_group,
        stride_B_seqlen,
        left - first,
        DSTATE,
        ROWS,
        BLOCK_N,
    )
    C = _load(
        C_ptr + row * stride_C_batch + start * stride_C_seqlen + group * stride_C_group,
        stride_C_seqlen,
        left,
        DSTATE,
        CHUNK,
        BLOCK_N,
        True,
    )
    BC = tl.where(reaches, tl.dot(B, C), 0.0)
    B_scale = 1.0
    if B.dtype == tl.bfloat16:
        B, B_scale = _to_fp16(B)

    for count in tl.range(heads_per_group * TILES, num_stages=STAGES):
        head, channel = group * heads_per_group + count // TILES, count % TILES * BLOCK_P
        index, width = (slab * nheads + head) * TILES + count % TILES, HEADDIM - channel
        steps = steps_ptr + (slab * nheads + head) * NUM_STEPS * CHUNK
        douts = dout_ptr + head * stride_dout_head + channel
        dout = _load(douts, stride_dout_seqlen, left, width, CHUNK, BLOCK_P)
        dstate = _load(dstates_ptr + index * BLOCK_P * BLOCK_N, BLOCK_N, BLOCK_P, BLOCK_N, BLOCK_P, BLOCK_N, True)
        dt, own_log_decay, _, to_end = _load_steps(steps + first, ROWS, CHUNK)
        log_decay = _load_steps(steps, CHUNK, CHUNK)[LOG_DECAY]
        to_end *= B_scale
        if scales_ptr is not None:
            to_end *= tl.load(scales_ptr + index)
        dx = tl.dot(B, dstate) * to_end[:, None]
        decay = _decay(log_decay[None, :], own_log_decay[:, None], tl.load(steps + LOG_DECAY * CHUNK + CHUNK - 1))
        dx += tl.dot((BC * decay).to(dout.dtype), dout) * dt[:, None]
        if D_ptr is not None:
            if ROWS < CHUNK:
                dout = _load(douts + first * stride_dout_seqlen, stride_dout_seqlen, left - first, width, ROWS, BLOCK_P)
            if D_HAS_HDIM:
                dx += (
                    dout
                    * tl.load(D_ptr + head * HEADDIM + channel + channels, mask=channels < width, other=0.0).to(
                        tl.float32
                    )[None, :]
                )
            else:
                dx += dout * tl.load(D_ptr + head).to(tl.float32)
            if dD_ptr is not None:
                x = _load(x_ptr + head * stride_x_head + channel, stride_x_seqlen, left - first, width, ROWS, BLOCK_P)
                tl.store(
                    dD_ptr + ((slab * PARTS + first // ROWS) * nheads + head) * HEADDIM + channel + channels,
                    tl.sum(x.to(tl.float32) * dout, 0),
                    mask=channels < width,
                )
        _store(dx_ptr + head * stride_dx_head + channel, stride_dx_seqlen, left - first, width, dx)


@triton.jit(do_not_specialize=["seqlen", "heads_per_group", "stride_dt_batch", "stride_ddt_batch"])
def _ddt_kernel(
    dt_ptr,
    A_ptr,
    dt_bias_ptr,
    seq_idx_ptr,
    sums_ptr,
    passing_ptr,
    CB_diagonal_ptr,
    ddt_ptr,
    dparams_ptr,
    seqlen,
    nheads,
    heads_per_group,
    dt_min,
    dt_max,
    stride_dt_batch,
    stride_dt_seqlen,
    stride_ddt_batch,
    stride_ddt_seqlen,
    DT_SOFTPLUS: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_H: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """ddt of one chunk, and its shares of dA, ddt_bias and dD, from the sums that the other kernels left."""
    blocks, nchunks = tl.cdiv(nheads, BLOCK_H), tl.cdiv(seqlen, CHUNK)
    slab, first_head = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_H
    row, start, slab = (slab // nchunks).to(tl.int64), slab % nchunks * CHUNK, slab.to(tl.int64)
    if seq_idx_ptr is not None:
        seq_idx_ptr += row * seqlen
    dt, slope, _, from_start, to_end = _steps(
        dt_ptr + row * stride_dt_batch,
        A_ptr,
        dt_bias_ptr,
        seq_idx_ptr,
        stride_dt_seqlen,
        start,
        seqlen,
        first_head,
        nheads,
        dt_min,
        dt_max,
        DT_SOFTPLUS,
        BLOCK_H,
        CHUNK,
    )
    heads, tokens = first_head + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, CHUNK)[None, :]
    mask = heads < nheads
    later = tl.zeros((BLOCK_H, CHUNK), tl.float32)
    earlier, itself, writes, passing = later, later, later, tl.zeros((BLOCK_H, 1), tl.float32)
    for tile in tl.static_range(TILES):
        index = (slab * nheads + heads) * TILES + tile
        sums = sums_ptr + index * NUM_SUMS * CHUNK + tokens
        across = tl.load(sums + ACROSS * CHUNK, mask=mask, other=0.0)
        later += tl.load(sums + LATER * CHUNK, mask=mask, other=0.0) + tl.where(tokens < CHUNK // 2, 0.0, across)
        later += tl.load(sums + READS * CHUNK, mask=mask, other=0.0) * from_start
        earlier += tl.load(sums + EARLIER * CHUNK, mask=mask, other=0.0) + tl.where(tokens < CHUNK // 2, across, 0.0)
        itself += tl.load(sums + ITSELF * CHUNK, mask=mask, other=0.0)
        writes += tl.load(sums + WRITES * CHUNK, mask=mask, other=0.0) * to_end
        passing += tl.load(passing_ptr + index, mask=mask, other=0.0)
    # A token's decay acts on every pair that starts before it and ends at it or later.
    written = tl.where(tokens < CHUNK - 1, writes * dt, 0.0)
    ddecay = tl.cumsum(later - earlier * dt, 1, reverse=True) + (tl.cumsum(written, 1) - written) + passing
    CB = tl.load(CB_diagonal_ptr + (slab * nheads + heads) // heads_per_group * CHUNK + tokens, mask=mask, other=0.0)
    A = tl.load(A_ptr + heads, mask=mask, other=0.0).to(tl.float32)
    ddt = (ddecay * A + earlier + writes + itself * CB) * slope
    _store(
        ddt_ptr + row * stride_ddt_batch + start.to(tl.int64) * stride_ddt_seqlen + first_head,
        stride_ddt_seqlen,
        seqlen - start,
        nheads - first_head,
        ddt,
        True,
    )
    dparams = dparams_ptr + slab * 3 * nheads + heads
    tl.store(dparams, tl.sum(ddecay * dt, 1)[:, None], mask=mask)
    tl.store(dparams + nheads, tl.sum(ddt, 1)[:, None], mask=mask)
    tl.store(dparams + 2 * nheads, tl.sum(itself, 1)[:, None], mask=mask)
