"""The fast scan's kernels that walk a state along the sequence. ssd_fast_tiles.py explains the names."""

import triton
import triton.language as tl

from mamba_ssm.ops.triton.ssd_fast_tiles import (
    FROM_START,
    LOG_DECAY,
    NUM_STEPS,
    STEP,
    TO_END,
    batch_row,
    chunk_steps,
    decay_between,
    document_of,
    dot_fp32,
    finite,
    fp16_scale,
    kernel,
    load,
    load_A,
    load_steps,
    load_tokens,
    load_two_steps,
    only_where,
    store,
    store_tokens,
    tokens_left,
)


@kernel
def steps_kernel(
    dt_ptr, A_ptr, dt_bias_ptr, seq_idx_ptr, steps_ptr,
    seqlen, nheads, dt_min, dt_max, stride_dt_batch: tl.int64, stride_dt_seqlen,
    A_IS_LOG: tl.constexpr, DT_SOFTPLUS: tl.constexpr, BLOCK_H: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The steps of one chunk, for BLOCK_H heads."""
    blocks, nchunks = tl.cdiv(nheads, BLOCK_H), tl.cdiv(seqlen, CHUNK)
    slab, first_head = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_H
    row, start = (slab // nchunks).to(tl.int64), slab % nchunks * CHUNK
    if seq_idx_ptr is not None:
        seq_idx_ptr += row * seqlen
    A = load_A(A_ptr, first_head, nheads, A_IS_LOG, BLOCK_H)
    dt, _, log_decay, from_start, to_end = chunk_steps(
        dt_ptr + row * stride_dt_batch, A, dt_bias_ptr, seq_idx_ptr, stride_dt_seqlen, start, seqlen, first_head,
        nheads, dt_min, dt_max, DT_SOFTPLUS, BLOCK_H, CHUNK,
    )  # fmt: skip
    steps_ptr += (slab.to(tl.int64) * nheads + first_head) * NUM_STEPS * CHUNK
    store(steps_ptr + STEP * CHUNK, NUM_STEPS * CHUNK, nheads - first_head, CHUNK, dt)
    store(steps_ptr + LOG_DECAY * CHUNK, NUM_STEPS * CHUNK, nheads - first_head, CHUNK, log_decay)
    store(steps_ptr + FROM_START * CHUNK, NUM_STEPS * CHUNK, nheads - first_head, CHUNK, from_start)
    store(steps_ptr + TO_END * CHUNK, NUM_STEPS * CHUNK, nheads - first_head, CHUNK, to_end * dt)


@kernel
def finite_kernel(
    B_ptr, copy_ptr, steps_ptr, seqlen, ngroups, heads_per_group,
    stride_B_batch: tl.int64, stride_B_seqlen, stride_B_head: tl.int64,
    DSTATE: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Copy one chunk of a group's B with 0 for NaN and infinity, which a product would spread to other documents.

    With steps_ptr, such a token's step becomes NaN in their place. That reaches its own document alone.
    """
    nchunks = tl.cdiv(seqlen, CHUNK)
    group, slab = (tl.program_id(0) % ngroups).to(tl.int64), tl.program_id(0) // ngroups
    row, start = (slab // nchunks).to(tl.int64), slab % nchunks * CHUNK
    Bs = batch_row(B_ptr, row, stride_B_batch, stride_B_seqlen, stride_B_head, DSTATE)
    B = load_tokens(Bs, start, group, 0, seqlen - start, DSTATE, CHUNK, BLOCK_N)
    copies = (copy_ptr + (row * ngroups + group) * seqlen * DSTATE, DSTATE, 0)
    store_tokens(copies, start, 0, 0, seqlen - start, DSTATE, finite(B, True))
    if steps_ptr is not None:
        spoilt = tl.sum(B.to(tl.float32) * 0.0, 1) != 0
        for head in range(heads_per_group * tl.max(spoilt.to(tl.int32))):
            steps = steps_ptr + ((slab.to(tl.int64) * ngroups + group) * heads_per_group + head) * NUM_STEPS * CHUNK
            slots = steps + tl.where(tl.arange(0, 2) == 0, STEP, TO_END)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
            tl.store(slots, tl.where(tl.load(slots) == 0, 0.0, float("nan")), mask=spoilt[None, :])


@triton.jit
def _state_before(
    first_ptr, segment_states_ptr, segment_decays_ptr, state_offset, width, first_summary, segment, nunits,
    PACKED: tl.constexpr, DSTATE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The state at a segment's start, from the first state and the summaries of the segments before."""
    state = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
    if first_ptr is not None:
        state = load(first_ptr + state_offset, DSTATE, width, DSTATE, BLOCK_P, BLOCK_N).to(tl.float32)
    if segment_states_ptr is not None:
        for earlier in range(segment):
            summary = first_summary + tl.cast(earlier, tl.int64) * nunits
            added = load(segment_states_ptr + summary * BLOCK_P * BLOCK_N, BLOCK_N, BLOCK_P, BLOCK_N, BLOCK_P, BLOCK_N)
            decay = tl.load(segment_decays_ptr + summary)
            state = only_where(decay, state, PACKED) * decay + added
    return state


@triton.jit
def _next_state(state, decay, x, weights, B, PACKED: tl.constexpr, REFINE: tl.constexpr):
    """decay * state + the sum of weights[s] x[s] B[s]^T. x is (channel, token). If PACKED, B must be finite."""
    weighted = only_where(weights[None, :], x, PACKED) * weights[None, :]
    return dot_fp32(weighted, B, only_where(decay, state, PACKED) * decay, REFINE)


@kernel
def output_kernel(
    x_ptr, B_ptr, C_ptr, z_ptr, D_ptr, seq_idx_ptr, steps_ptr, first_ptr, segment_states_ptr, segment_decays_ptr,
    out_ptr, gated_ptr, last_ptr,
    seqlen, nheads, heads_per_group, nsegments, segment_chunks,
    stride_x_batch: tl.int64, stride_x_seqlen, stride_x_head: tl.int64,
    stride_B_batch: tl.int64, stride_B_seqlen, stride_B_head: tl.int64,
    stride_C_batch: tl.int64, stride_C_seqlen, stride_C_head: tl.int64,
    stride_z_batch: tl.int64, stride_z_seqlen, stride_z_head: tl.int64,
    stride_out_batch: tl.int64, stride_out_seqlen, stride_out_head: tl.int64,
    D_HAS_HDIM: tl.constexpr, PACKED: tl.constexpr, RAGGED: tl.constexpr, HEADDIM: tl.constexpr, DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One unit's output over one segment of the sequence. The state stays in registers from chunk to chunk."""
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    nunits, nchunks = nheads * TILES, tl.cdiv(seqlen, CHUNK)
    unit, segment = tl.program_id(0) % nunits, tl.program_id(0) // nunits % nsegments
    row = (tl.program_id(0) // nunits // nsegments).to(tl.int64)
    head, group = (unit // TILES).to(tl.int64), (unit // TILES // heads_per_group).to(tl.int64)
    channel = unit % TILES * BLOCK_P
    xs = batch_row(x_ptr, row, stride_x_batch, stride_x_seqlen, stride_x_head, HEADDIM)
    Bs = batch_row(B_ptr, row, stride_B_batch, stride_B_seqlen, stride_B_head, DSTATE)
    Cs = batch_row(C_ptr, row, stride_C_batch, stride_C_seqlen, stride_C_head, DSTATE)
    outs = batch_row(out_ptr, row, stride_out_batch, stride_out_seqlen, stride_out_head, HEADDIM)
    state_offset = ((row * nheads + head) * HEADDIM + channel) * DSTATE
    tokens, channels = tl.arange(0, CHUNK), channel + tl.arange(0, BLOCK_P)
    if D_ptr is not None:
        if D_HAS_HDIM:
            D = tl.load(D_ptr + head * HEADDIM + channels, mask=channels < HEADDIM, other=0.0).to(tl.float32)[:, None]
        else:
            D = tl.load(D_ptr + head).to(tl.float32)
    state = _state_before(
        first_ptr, segment_states_ptr, segment_decays_ptr, state_offset, HEADDIM - channel,
        row * (nsegments - 1) * nunits + unit, segment, nunits, PACKED, DSTATE, BLOCK_P, BLOCK_N,
    )  # fmt: skip

    # x and the output are transposed, (channel, token). The state is then a product's left operand, which tensor cores
    # take straight from registers. Triton does not fetch x ahead, since it has several uses, so the loop does.
    first = segment * segment_chunks
    left = tokens_left(seqlen, first * CHUNK, CHUNK, RAGGED)
    next_x = load_tokens(xs, first * CHUNK, head, channel, left, HEADDIM, CHUNK, BLOCK_P, True)
    for chunk in tl.range(first, tl.minimum(first + segment_chunks, nchunks), num_stages=STAGES):
        start, ahead = chunk * CHUNK, tl.minimum(chunk + 1, nchunks - 1) * CHUNK
        left, left_ahead = tokens_left(seqlen, start, CHUNK, RAGGED), tokens_left(seqlen, ahead, CHUNK, RAGGED)
        steps = steps_ptr + ((row * nchunks + chunk) * nheads + head) * NUM_STEPS * CHUNK
        x, next_x = next_x, load_tokens(xs, ahead, head, channel, left_ahead, HEADDIM, CHUNK, BLOCK_P, True)
        B = load_tokens(Bs, start, group, 0, left, DSTATE, CHUNK, BLOCK_N)
        C = load_tokens(Cs, start, group, 0, left, DSTATE, CHUNK, BLOCK_N, True)
        dt, log_decay = load_two_steps(steps + STEP * CHUNK, CHUNK, CHUNK)
        reaches = tokens[:, None] <= tokens[None, :]
        if PACKED:
            documents = document_of(seq_idx_ptr + row * seqlen, start + tokens, seqlen)
            reaches &= (documents[:, None] == documents[None, :]) & (dt[:, None] != 0)
        weights = tl.dot(B, C) * tl.exp2(log_decay[None, :] - log_decay[:, None])
        weights = tl.where(reaches, weights * dt[:, None], 0.0).to(x.dtype)
        out = dot_fp32(state, C, tl.zeros((BLOCK_P, CHUNK), tl.float32))
        from_start, to_end = load_two_steps(steps + FROM_START * CHUNK, CHUNK, CHUNK)
        out = only_where(from_start[None, :], out, PACKED) * from_start[None, :]
        # Never `out`. But x so moves to its layout once for all three uses, which leaves room for a third stage.
        x = tl.where(seqlen < 0, out, x.to(tl.float32))
        if D_ptr is not None:
            out += D * x
        elif PACKED:
            out += 0.0 * x  # A NaN that the product leaves out must still show
        out = tl.dot(finite(x, PACKED).to(weights.dtype), weights, out)
        state = _next_state(state, tl.load(steps + FROM_START * CHUNK + CHUNK - 1), x, to_end, B, PACKED, False)
        store_tokens(outs, start, head, channel, left, HEADDIM, out, True)
        if z_ptr is not None:
            zs = batch_row(z_ptr, row, stride_z_batch, stride_z_seqlen, stride_z_head, HEADDIM)
            z = load_tokens(zs, start, head, channel, left, HEADDIM, CHUNK, BLOCK_P, True).to(tl.float32)
            gated = batch_row(gated_ptr, row, stride_out_batch, stride_out_seqlen, stride_out_head, HEADDIM)
            store_tokens(gated, start, head, channel, left, HEADDIM, out * z * tl.sigmoid(z), True)
    if segment == nsegments - 1:
        store(last_ptr + state_offset, DSTATE, HEADDIM - channel, DSTATE, state)


@kernel
def states_kernel(
    x_ptr, B_ptr, steps_ptr, first_ptr, segment_states_ptr, segment_decays_ptr,
    last_ptr, states_ptr, scales_ptr, passing_ptr,
    seqlen, nheads, heads_per_group, nsegments, segment_chunks,
    stride_x_batch: tl.int64, stride_x_seqlen, stride_x_head: tl.int64,
    stride_B_batch: tl.int64, stride_B_seqlen, stride_B_head: tl.int64,
    BACKWARD: tl.constexpr, REFINE: tl.constexpr, PACKED: tl.constexpr, RAGGED: tl.constexpr,
    HEADDIM: tl.constexpr, DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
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
    xs = batch_row(x_ptr, row, stride_x_batch, stride_x_seqlen, stride_x_head, HEADDIM)
    Bs = batch_row(B_ptr, row, stride_B_batch, stride_B_seqlen, stride_B_head, DSTATE)
    state_offset = ((row * nheads + head) * HEADDIM + channel) * DSTATE
    state, through = tl.zeros((BLOCK_P, BLOCK_N), tl.float32), 1.0
    if states_ptr is not None:
        state = _state_before(
            first_ptr, segment_states_ptr, segment_decays_ptr, state_offset, HEADDIM - channel,
            row * (nsegments - 1) * nunits + unit, segment, nunits, PACKED, DSTATE, BLOCK_P, BLOCK_N,
        )  # fmt: skip
    within_state = tl.arange(0, BLOCK_P)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    first = segment * segment_chunks
    for count in tl.range(first, tl.minimum(first + segment_chunks, nchunks), num_stages=STAGES):
        chunk = nchunks - 1 - count if BACKWARD else count
        start, left = chunk * CHUNK, tokens_left(seqlen, chunk * CHUNK, CHUNK, RAGGED)
        steps = steps_ptr + ((row * nchunks + chunk) * nheads + head) * NUM_STEPS * CHUNK
        # What needs no load comes first, while this chunk's are still on their way.
        if states_ptr is not None:
            index = (row * nchunks + chunk) * nunits + unit
            stored_ptrs = states_ptr + index * BLOCK_P * BLOCK_N + within_state
            inverse = 1.0
            if scales_ptr is not None:
                scale, inverse = fp16_scale(tl.max(tl.abs(state)))
            stored = (state * inverse).to(states_ptr.dtype.element_ty)
            if BACKWARD:
                # The sum over all warps is also the barrier between reading the old values and writing the new.
                old_scale = 1.0 if scales_ptr is None else tl.load(scales_ptr + index)
                passing = tl.sum(state * tl.load(stored_ptrs))
                decay = tl.load(steps + FROM_START * CHUNK + CHUNK - 1)
                tl.store(passing_ptr + index, only_where(decay, passing * old_scale, PACKED) * decay)
            if scales_ptr is not None:
                tl.store(scales_ptr + index, scale)
            tl.store(stored_ptrs, stored)
        decay = tl.load(steps + FROM_START * CHUNK + CHUNK - 1)
        through *= decay
        x = load_tokens(xs, start, head, channel, left, HEADDIM, CHUNK, BLOCK_P, True)
        B = load_tokens(Bs, start, group, 0, left, DSTATE, CHUNK, BLOCK_N)
        weights = tl.load(steps + (FROM_START if BACKWARD else TO_END) * CHUNK + tl.arange(0, CHUNK))
        state = _next_state(state, decay, x, weights, B, PACKED, REFINE)
    if states_ptr is None:
        summary = tl.program_id(0).to(tl.int64)
        store(segment_states_ptr + summary * BLOCK_P * BLOCK_N, BLOCK_N, BLOCK_P, BLOCK_N, state)
        tl.store(segment_decays_ptr + summary, through)
    if last_ptr is not None and segment == nsegments - 1:
        store(last_ptr + state_offset, DSTATE, HEADDIM - channel, DSTATE, state)


@kernel
def varlen_kernel(
    x_ptr, B_ptr, cu_seqlens_ptr, seq_idx_ptr, steps_ptr, first_ptr, segment_states_ptr, segment_decays_ptr, last_ptr,
    seqlen, nheads, heads_per_group, segment_chunks,
    stride_x_batch: tl.int64, stride_x_seqlen, stride_x_head: tl.int64,
    stride_B_batch: tl.int64, stride_B_seqlen, stride_B_head: tl.int64,
    HEADDIM: tl.constexpr, DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One unit's state at the end of one sequence of a packed row. It walks one segment at most."""
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    nunits = nheads * TILES
    unit, sequence = tl.program_id(0) % nunits, tl.program_id(0) // nunits
    head, group = (unit // TILES).to(tl.int64), (unit // TILES // heads_per_group).to(tl.int64)
    channel = unit % TILES * BLOCK_P
    xs = batch_row(x_ptr, 0, stride_x_batch, stride_x_seqlen, stride_x_head, HEADDIM)
    Bs = batch_row(B_ptr, 0, stride_B_batch, stride_B_seqlen, stride_B_head, DSTATE)
    state_offset = (head * HEADDIM + channel) * DSTATE
    begin = tl.maximum(tl.load(cu_seqlens_ptr + sequence), 0).to(tl.int32)
    end = tl.minimum(tl.load(cu_seqlens_ptr + sequence + 1), seqlen).to(tl.int32)
    last_chunk = tl.maximum(end - 1, 0) // CHUNK
    segment = last_chunk // segment_chunks
    first = tl.maximum(segment * segment_chunks, begin // CHUNK)
    state = _state_before(
        first_ptr, segment_states_ptr, segment_decays_ptr, state_offset, HEADDIM - channel,
        unit, tl.where(begin < first * CHUNK, segment, 0), nunits, True, DSTATE, BLOCK_P, BLOCK_N,
    )  # fmt: skip
    state = tl.where((begin < end) & ((begin < first * CHUNK) | (begin == 0)), state, 0.0)
    for chunk in tl.range(first, last_chunk + 1, num_stages=STAGES):
        start, tokens = chunk * CHUNK, chunk * CHUNK + tl.arange(0, CHUNK)
        last = tl.maximum(tl.minimum(end - start, CHUNK) - 1, 0)
        steps = steps_ptr + (tl.cast(chunk, tl.int64) * nheads + head) * NUM_STEPS * CHUNK
        dt, log_decay, _, _ = load_steps(steps, CHUNK, CHUNK)
        whole = tl.load(steps + LOG_DECAY * CHUNK + last)
        own = (begin <= tokens) & (tokens < end)
        if seq_idx_ptr is not None:
            own &= document_of(seq_idx_ptr, tokens, seqlen) == document_of(seq_idx_ptr, start + last, seqlen)
        weights = tl.where(own, decay_between(whole, log_decay, whole) * dt, 0.0)
        x = load_tokens(xs, start, head, channel, end - start, HEADDIM, CHUNK, BLOCK_P, True)
        B = load_tokens(Bs, start, group, 0, end - start, DSTATE, CHUNK, BLOCK_N)
        state = _next_state(state, tl.load(steps + FROM_START * CHUNK + last), x, weights, B, True, False)
    last_ptr += sequence.to(tl.int64) * nheads * HEADDIM * DSTATE
    store(last_ptr + state_offset, DSTATE, HEADDIM - channel, DSTATE, state)
