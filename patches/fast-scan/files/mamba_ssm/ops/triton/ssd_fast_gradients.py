"""The fast scan's kernels that take the gradients a chunk at a time. ssd_fast_tiles.py explains most names.

team    the heads that one program loops over: a group's, or a part of them if there would be too few programs.
sums    (slab, unit, 6, CHUNK) floats, a token's shares of the gradients of dt, A and D.
"""

import triton
import triton.language as tl

from mamba_ssm.ops.triton.ssd_fast_tiles import (
    FROM_START,
    LOG_DECAY,
    NUM_STEPS,
    TO_END,
    batch_row,
    chunk_steps,
    decay_between,
    document_of,
    finite,
    kernel,
    load,
    load_A,
    load_steps,
    load_tokens,
    only_where,
    store,
    store_tokens,
    sum_within_documents,
    to_fp16,
    tokens_left,
)

# A token as the later and as the earlier one of a pair within half a chunk; as either, of a pair across the halves;
# paired with itself; reading the state at the chunk's start; writing the state at its end.
LATER, EARLIER, ACROSS, ITSELF, READS, WRITES, NUM_SUMS = (tl.constexpr(i) for i in range(7))


@triton.jit
def _place(nteams, teams_per_group, seqlen, PARTS: tl.constexpr, CHUNK: tl.constexpr):
    """This program's part of a chunk, team, group, slab, batch row, and the chunk's first token."""
    nchunks = tl.cdiv(seqlen, CHUNK)
    team, slab = tl.program_id(0) // PARTS % nteams, tl.program_id(0) // PARTS // nteams
    group, row = (team // teams_per_group).to(tl.int64), (slab // nchunks).to(tl.int64)
    return tl.program_id(0) % PARTS, team.to(tl.int64), group, slab.to(tl.int64), row, slab % nchunks * CHUNK


@kernel
def gate_kernel(
    dout_ptr, x_ptr, z_ptr, out_ptr, dy_ptr, dz_ptr, gated_ptr, dD_ptr, seqlen, nheads,
    stride_dout_batch: tl.int64, stride_dout_seqlen, stride_dout_head: tl.int64,
    stride_x_batch: tl.int64, stride_x_seqlen, stride_x_head: tl.int64,
    stride_z_batch: tl.int64, stride_z_seqlen, stride_z_head: tl.int64,
    stride_out_batch: tl.int64, stride_out_seqlen, stride_out_head: tl.int64,
    stride_dy_batch: tl.int64, stride_dy_seqlen, stride_dy_head: tl.int64,
    stride_dz_batch: tl.int64, stride_dz_seqlen, stride_dz_head: tl.int64,
    stride_gated_batch: tl.int64, stride_gated_seqlen, stride_gated_head: tl.int64,
    HEADDIM: tl.constexpr, BLOCK_P: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """For ROWS tokens of one unit: dy and dz from the gradient of y silu(z); that product again; and a share of dD."""
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    tile, head, _, part, row, start = _place(nheads, 1, seqlen, TILES, ROWS)
    channel, left = tile * BLOCK_P, seqlen - start
    douts = batch_row(dout_ptr, row, stride_dout_batch, stride_dout_seqlen, stride_dout_head, HEADDIM)
    zs = batch_row(z_ptr, row, stride_z_batch, stride_z_seqlen, stride_z_head, HEADDIM)
    outs = batch_row(out_ptr, row, stride_out_batch, stride_out_seqlen, stride_out_head, HEADDIM)
    dys = batch_row(dy_ptr, row, stride_dy_batch, stride_dy_seqlen, stride_dy_head, HEADDIM)
    dzs = batch_row(dz_ptr, row, stride_dz_batch, stride_dz_seqlen, stride_dz_head, HEADDIM)
    dout = load_tokens(douts, start, head, channel, left, HEADDIM, ROWS, BLOCK_P).to(tl.float32)
    z = load_tokens(zs, start, head, channel, left, HEADDIM, ROWS, BLOCK_P).to(tl.float32)
    y = load_tokens(outs, start, head, channel, left, HEADDIM, ROWS, BLOCK_P).to(tl.float32)
    opening = tl.sigmoid(z)
    gate = z * opening
    store_tokens(dys, start, head, channel, left, HEADDIM, dout * gate)
    store_tokens(dzs, start, head, channel, left, HEADDIM, dout * y * (opening + gate * (1 - opening)))
    if gated_ptr is not None:
        gated = batch_row(gated_ptr, row, stride_gated_batch, stride_gated_seqlen, stride_gated_head, HEADDIM)
        store_tokens(gated, start, head, channel, left, HEADDIM, y * gate)
    if dD_ptr is not None:  # Here dy is not yet rounded
        xs = batch_row(x_ptr, row, stride_x_batch, stride_x_seqlen, stride_x_head, HEADDIM)
        x = load_tokens(xs, start, head, channel, left, HEADDIM, ROWS, BLOCK_P).to(tl.float32)
        channels = channel + tl.arange(0, BLOCK_P)
        dD_ptrs = dD_ptr + (part * nheads + head) * HEADDIM + channels
        tl.store(dD_ptrs, tl.sum(dout * gate * x, 0), mask=channels < HEADDIM)


@triton.jit
def _square_of_pairs(
    xs, douts, CB, steps_ptr, sums_ptr, start, later, earlier, later_left, earlier_left, first_head, heads_per_team,
    ON_DIAGONAL: tl.constexpr, PACKED: tl.constexpr, HEADDIM: tl.constexpr,
    BLOCK_P: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Store each head's sums over one square's rows and columns. Returns the sum of w[t, s] (dy[t] . x[s])."""
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    HALF: tl.constexpr = CHUNK // 2
    tokens = tl.arange(0, HALF)
    dCB = tl.zeros((HALF, HALF), tl.float32)
    for count in tl.range(heads_per_team * TILES, num_stages=STAGES):
        head, channel = first_head + count // TILES, count % TILES * BLOCK_P
        steps = steps_ptr + head * NUM_STEPS * CHUNK
        sums = sums_ptr + (first_head * TILES + count) * NUM_SUMS * CHUNK
        dout = load_tokens(douts, start + later, head, channel, later_left, HEADDIM, HALF, BLOCK_P)
        x = load_tokens(xs, start + earlier, head, channel, earlier_left, HEADDIM, HALF, BLOCK_P, True)
        dt, log_decay, _, _ = load_steps(steps + earlier, HALF, CHUNK)
        products = tl.dot(dout, x)
        if ON_DIAGONAL:
            itself = tl.sum(tl.where(tokens[:, None] == tokens[None, :], products, 0.0), 1)
            products *= decay_between(log_decay[:, None], log_decay[None, :], log_decay[:, None])
        else:  # Every pair passes the chunk's middle, so its decay is a product of two
            middle = tl.load(steps + LOG_DECAY * CHUNK + HALF - 1)
            later_log_decay = tl.load(steps + LOG_DECAY * CHUNK + later + tokens)
            products *= tl.exp2(later_log_decay - middle)[:, None] * tl.exp2(middle - log_decay)[None, :]
        dCB += products * dt[None, :]
        products = only_where(CB, products, PACKED) * CB
        as_later = tl.sum(products * dt[None, :], 1)
        if ON_DIAGONAL:
            slots = tl.where(tl.arange(0, 2) == 0, LATER, ITSELF)
            tl.store(sums + slots[None, :] * CHUNK + later + tokens[:, None], tl.join(as_later, itself))
            tl.store(sums + EARLIER * CHUNK + earlier + tokens, tl.sum(products, 0))
        else:
            tl.store(sums + ACROSS * CHUNK + later + tokens, as_later)
            tl.store(sums + ACROSS * CHUNK + earlier + tokens, tl.sum(products, 0))
    return dCB


@kernel
def pairs_kernel(
    x_ptr, dout_ptr, B_ptr, C_ptr, seq_idx_ptr, steps_ptr, sums_ptr, dCB_ptr, CB_diagonal_ptr,
    seqlen, nteams, teams_per_group, heads_per_team,
    stride_x_batch: tl.int64, stride_x_seqlen, stride_x_head: tl.int64,
    stride_dout_batch: tl.int64, stride_dout_seqlen, stride_dout_head: tl.int64,
    stride_B_batch: tl.int64, stride_B_seqlen, stride_B_head: tl.int64,
    stride_C_batch: tl.int64, stride_C_seqlen, stride_C_head: tl.int64,
    PACKED: tl.constexpr, RAGGED: tl.constexpr, HEADDIM: tl.constexpr, DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The gradients that flow between two tokens of one chunk, for all heads of a team.

    The (later, earlier) pairs make a triangle. Three programs take a square of it each: two on the diagonal, one below.
    """
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    HALF: tl.constexpr = CHUNK // 2
    square, team, group, slab, row, start = _place(nteams, teams_per_group, seqlen, 3, CHUNK)
    later, earlier = (square + 1) // 2 * HALF, square // 2 * HALF
    later_left = tokens_left(seqlen, start + later, CHUNK, RAGGED)
    earlier_left = tokens_left(seqlen, start + earlier, CHUNK, RAGGED)
    xs = batch_row(x_ptr, row, stride_x_batch, stride_x_seqlen, stride_x_head, HEADDIM)
    douts = batch_row(dout_ptr, row, stride_dout_batch, stride_dout_seqlen, stride_dout_head, HEADDIM)
    Bs = batch_row(B_ptr, row, stride_B_batch, stride_B_seqlen, stride_B_head, DSTATE)
    Cs = batch_row(C_ptr, row, stride_C_batch, stride_C_seqlen, stride_C_head, DSTATE)
    C = load_tokens(Cs, start + later, group, 0, later_left, DSTATE, HALF, BLOCK_N)
    B = load_tokens(Bs, start + earlier, group, 0, earlier_left, DSTATE, HALF, BLOCK_N, True)
    tokens = tl.arange(0, HALF)
    distance = later - earlier + tokens[:, None] - tokens[None, :]
    reaches = distance >= 0
    if PACKED:
        later_documents = document_of(seq_idx_ptr + row * seqlen, start + later + tokens, seqlen)
        earlier_documents = document_of(seq_idx_ptr + row * seqlen, start + earlier + tokens, seqlen)
        reaches &= later_documents[:, None] == earlier_documents[None, :]
    CB = tl.dot(C, B)
    diagonal = tl.sum(tl.where(distance == 0, CB, 0.0), 1)
    # A token's pair with itself does not decay. Left in, it would drown the others when the two sums are subtracted.
    CB = tl.where(reaches & (distance > 0), CB, 0.0)
    steps_ptr += slab * nteams * heads_per_team * NUM_STEPS * CHUNK
    sums_ptr += slab * nteams * heads_per_team * TILES * NUM_SUMS * CHUNK
    dCB_ptr += (slab * nteams + team) * CHUNK * CHUNK
    if later == earlier:
        tl.store(CB_diagonal_ptr + (slab * nteams + team) * CHUNK + later + tokens, diagonal)
        dCB = _square_of_pairs(
            xs, douts, CB, steps_ptr, sums_ptr, start, later, earlier, later_left, earlier_left,
            team * heads_per_team, heads_per_team, True, PACKED, HEADDIM, BLOCK_P, CHUNK, STAGES,
        )  # fmt: skip
    else:
        store(dCB_ptr + HALF, CHUNK, HALF, HALF, tl.zeros((HALF, HALF), tl.float32))
        dCB = _square_of_pairs(
            xs, douts, CB, steps_ptr, sums_ptr, start, later, earlier, later_left, earlier_left,
            team * heads_per_team, heads_per_team, False, PACKED, HEADDIM, BLOCK_P, CHUNK, STAGES,
        )  # fmt: skip
    store(dCB_ptr + later * CHUNK + earlier, CHUNK, HALF, HALF, tl.where(reaches, dCB, 0.0))


@kernel
def dC_kernel(
    dout_ptr, B_ptr, C_ptr, steps_ptr, states_ptr, scales_ptr, dCB_ptr, sums_ptr, dC_ptr,
    seqlen, nteams, teams_per_group, heads_per_team,
    stride_dout_batch: tl.int64, stride_dout_seqlen, stride_dout_head: tl.int64,
    stride_B_batch: tl.int64, stride_B_seqlen, stride_B_head: tl.int64,
    stride_C_batch: tl.int64, stride_C_seqlen, stride_C_head: tl.int64,
    stride_dC_batch: tl.int64, stride_dC_seqlen, stride_dC_head: tl.int64,
    FOR_DB: tl.constexpr, PACKED: tl.constexpr, RAGGED: tl.constexpr, HEADDIM: tl.constexpr, DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A team's share of dC of ROWS tokens. With FOR_DB, and x, C, B and g for dout, B, C and the states: of dB."""
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    part, team, group, slab, row, start = _place(nteams, teams_per_group, seqlen, CHUNK // ROWS, CHUNK)
    first, nheads = part * ROWS, nteams * heads_per_team
    left = tokens_left(seqlen, start + first, CHUNK, RAGGED)
    tokens, channels = first + tl.arange(0, ROWS), tl.arange(0, BLOCK_P)
    douts = batch_row(dout_ptr, row, stride_dout_batch, stride_dout_seqlen, stride_dout_head, HEADDIM)
    Bs = batch_row(B_ptr, row, stride_B_batch, stride_B_seqlen, stride_B_head, DSTATE)
    Cs = batch_row(C_ptr, row, stride_C_batch, stride_C_seqlen, stride_C_head, DSTATE)
    dCs = batch_row(dC_ptr, row, stride_dC_batch, stride_dC_seqlen, stride_dC_head, DSTATE)
    dCB_ptr += (slab * nteams + team) * CHUNK * CHUNK
    WEIGHT: tl.constexpr = TO_END if FOR_DB else FROM_START
    SUM: tl.constexpr = WRITES if FOR_DB else READS

    COLS: tl.constexpr = BLOCK_N if BLOCK_N < 128 else 128  # More would not fit the registers
    for column in tl.static_range(0, BLOCK_N, COLS):
        C = load_tokens(Cs, start + first, group, column, left, DSTATE, ROWS, COLS)
        dC = tl.zeros((ROWS, COLS), tl.float32)
        if column > 0:
            tl.debug_barrier()
        for count in tl.range(heads_per_team * TILES, num_stages=STAGES):
            head, channel = team * heads_per_team + count // TILES, count % TILES * BLOCK_P
            index = (slab * nheads + head) * TILES + count % TILES
            dout = load_tokens(douts, start + first, head, channel, left, HEADDIM, ROWS, BLOCK_P)
            state = load(states_ptr + index * BLOCK_P * BLOCK_N + column, BLOCK_N, BLOCK_P, COLS, BLOCK_P, COLS)
            weight = tl.load(steps_ptr + ((slab * nheads + head) * NUM_STEPS + WEIGHT) * CHUNK + tokens)
            operand, scale = dout, tl.full((), 1.0, tl.float32)
            if dout.dtype == tl.bfloat16:
                # A product with the identity is the cheapest way into the registers' layout that the next one needs.
                operand, scale = to_fp16(tl.dot(dout, (channels[:, None] == channels[None, :]).to(dout.dtype)))
            if scales_ptr is not None:
                scale *= tl.load(scales_ptr + index)
            product = tl.dot(operand, state)
            dC += only_where(weight[:, None], product, PACKED) * (only_where(weight, scale, PACKED) * weight)[:, None]
            sums = sums_ptr + (index * NUM_SUMS + SUM) * CHUNK + tokens
            tl.store(sums, tl.sum(product * C, 1) * scale + (tl.load(sums) if column > 0 else 0.0))
        for other in tl.static_range(0, CHUNK, 64):
            if FOR_DB:
                dCB = load(dCB_ptr + other * CHUNK + first, CHUNK, 64, ROWS, 64, ROWS, True)
            else:
                dCB = load(dCB_ptr + first * CHUNK + other, CHUNK, ROWS, 64, ROWS, 64)
            others_left = tokens_left(seqlen, start + other, CHUNK, RAGGED)
            B = load_tokens(Bs, start + other, group, column, others_left, DSTATE, 64, COLS)
            dC = tl.dot(dCB, finite(B, PACKED), dC)
        store_tokens(dCs, start + first, team, column, left, DSTATE, dC)


@kernel
def sum_teams_kernel(
    shares_ptr, dC_ptr, seqlen, ngroups, teams_per_group,
    stride_dC_batch: tl.int64, stride_dC_seqlen, stride_dC_head: tl.int64,
    DSTATE: tl.constexpr, BLOCK_N: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """dB or dC of ROWS tokens of a group, from the shares (batch, seqlen, team, dstate)."""
    _, group, _, _, row, start = _place(ngroups, 1, seqlen, 1, ROWS)
    stride = ngroups * teams_per_group * DSTATE
    shares = (shares_ptr + row * seqlen * stride, stride, DSTATE)
    total = tl.zeros((ROWS, BLOCK_N), tl.float32)
    for team in tl.range(teams_per_group, loop_unroll_factor=4):
        total += load_tokens(shares, start, group * teams_per_group + team, 0, seqlen - start, DSTATE, ROWS, BLOCK_N)
    dCs = batch_row(dC_ptr, row, stride_dC_batch, stride_dC_seqlen, stride_dC_head, DSTATE)
    store_tokens(dCs, start, group, 0, seqlen - start, DSTATE, total)


@kernel
def dx_kernel(
    x_ptr, dout_ptr, B_ptr, C_ptr, D_ptr, seq_idx_ptr, steps_ptr, states_ptr, scales_ptr, dx_ptr, dD_ptr,
    seqlen, nteams, teams_per_group, heads_per_team,
    stride_x_batch: tl.int64, stride_x_seqlen, stride_x_head: tl.int64,
    stride_dout_batch: tl.int64, stride_dout_seqlen, stride_dout_head: tl.int64,
    stride_B_batch: tl.int64, stride_B_seqlen, stride_B_head: tl.int64,
    stride_C_batch: tl.int64, stride_C_seqlen, stride_C_head: tl.int64,
    stride_dx_batch: tl.int64, stride_dx_seqlen, stride_dx_head: tl.int64,
    D_HAS_HDIM: tl.constexpr, PACKED: tl.constexpr, RAGGED: tl.constexpr, HEADDIM: tl.constexpr, DSTATE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """dx of ROWS tokens, for all heads of a team; and their share of dD, where D has a value for each channel."""
    TILES: tl.constexpr = (HEADDIM + BLOCK_P - 1) // BLOCK_P
    PARTS: tl.constexpr = CHUNK // ROWS
    part, team, group, slab, row, start = _place(nteams, teams_per_group, seqlen, PARTS, CHUNK)
    first, nheads = part * ROWS, nteams * heads_per_team
    left, own_left = tokens_left(seqlen, start, CHUNK, RAGGED), tokens_left(seqlen, start + first, CHUNK, RAGGED)
    own, later = first + tl.arange(0, ROWS), tl.arange(0, CHUNK)
    reaches = own[:, None] <= later[None, :]
    if PACKED:
        own_documents = document_of(seq_idx_ptr + row * seqlen, start + own, seqlen)
        reaches &= own_documents[:, None] == document_of(seq_idx_ptr + row * seqlen, start + later, seqlen)[None, :]
    douts = batch_row(dout_ptr, row, stride_dout_batch, stride_dout_seqlen, stride_dout_head, HEADDIM)
    dxs = batch_row(dx_ptr, row, stride_dx_batch, stride_dx_seqlen, stride_dx_head, HEADDIM)
    Bs = batch_row(B_ptr, row, stride_B_batch, stride_B_seqlen, stride_B_head, DSTATE)
    Cs = batch_row(C_ptr, row, stride_C_batch, stride_C_seqlen, stride_C_head, DSTATE)
    B = load_tokens(Bs, start + first, group, 0, own_left, DSTATE, ROWS, BLOCK_N)
    BC = tl.where(reaches, tl.dot(B, load_tokens(Cs, start, group, 0, left, DSTATE, CHUNK, BLOCK_N, True)), 0.0)
    B_scale = tl.full((ROWS,), 1.0, tl.float32)
    if B.dtype == tl.bfloat16:
        B, B_scale = to_fp16(B)

    for count in tl.range(heads_per_team * TILES, num_stages=STAGES):
        head, channel = team * heads_per_team + count // TILES, count % TILES * BLOCK_P
        index = (slab * nheads + head) * TILES + count % TILES
        steps = steps_ptr + (slab * nheads + head) * NUM_STEPS * CHUNK
        dout = load_tokens(douts, start, head, channel, left, HEADDIM, CHUNK, BLOCK_P)
        dstate = load(states_ptr + index * BLOCK_P * BLOCK_N, BLOCK_N, BLOCK_P, BLOCK_N, BLOCK_P, BLOCK_N, True)
        dt, own_log_decay, _, to_end = load_steps(steps + first, ROWS, CHUNK)
        log_decay = load_steps(steps, CHUNK, CHUNK)[LOG_DECAY]
        if scales_ptr is not None:
            to_end = only_where(to_end, tl.load(scales_ptr + index), PACKED) * to_end
        last = log_decay[None, :] if PACKED else tl.load(steps + LOG_DECAY * CHUNK + CHUNK - 1)
        dx = only_where(to_end[:, None], tl.dot(B, dstate) * B_scale[:, None], PACKED) * to_end[:, None]
        decay = decay_between(log_decay[None, :], own_log_decay[:, None], last)
        dx += tl.dot((BC * decay).to(dout.dtype), finite(dout, PACKED)) * dt[:, None]
        if ROWS < CHUNK and (PACKED or D_ptr is not None):
            dout = load_tokens(douts, start + first, head, channel, own_left, HEADDIM, ROWS, BLOCK_P)
        channels = channel + tl.arange(0, BLOCK_P)
        if D_HAS_HDIM:
            D = tl.load(D_ptr + head * HEADDIM + channels, mask=channels < HEADDIM, other=0.0)
            dx += dout * D.to(tl.float32)[None, :]
        elif D_ptr is not None:
            dx += dout * tl.load(D_ptr + head).to(tl.float32)
        elif PACKED:
            dx += dout * 0.0  # A NaN that the product leaves out must still show
        if dD_ptr is not None:
            xs = batch_row(x_ptr, row, stride_x_batch, stride_x_seqlen, stride_x_head, HEADDIM)
            x = load_tokens(xs, start + first, head, channel, own_left, HEADDIM, ROWS, BLOCK_P)
            dD_ptrs = dD_ptr + ((slab * PARTS + part) * nheads + head) * HEADDIM + channels
            tl.store(dD_ptrs, tl.sum(x.to(tl.float32) * dout, 0), mask=channels < HEADDIM)
        store_tokens(dxs, start + first, head, channel, own_left, HEADDIM, dx)


@kernel
def ddt_kernel(
    dt_ptr, A_ptr, dt_bias_ptr, seq_idx_ptr, sums_ptr, passing_ptr, CB_diagonal_ptr, ddt_ptr, shares_ptr,
    seqlen, nheads, heads_per_team, dt_min, dt_max,
    stride_dt_batch: tl.int64, stride_dt_seqlen, stride_ddt_batch: tl.int64, stride_ddt_seqlen,
    A_IS_LOG: tl.constexpr, DT_SOFTPLUS: tl.constexpr, TILES: tl.constexpr, BLOCK_H: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """ddt of one chunk, and its shares of dA, ddt_bias and dD, from the sums that the other kernels left."""
    PACKED: tl.constexpr = seq_idx_ptr is not None
    blocks, nchunks = tl.cdiv(nheads, BLOCK_H), tl.cdiv(seqlen, CHUNK)
    slab, first_head = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_H
    row, start, slab = (slab // nchunks).to(tl.int64), slab % nchunks * CHUNK, slab.to(tl.int64)
    if PACKED:
        seq_idx_ptr += row * seqlen
    A = load_A(A_ptr, first_head, nheads, A_IS_LOG, BLOCK_H)
    dt, slope, _, from_start, to_end = chunk_steps(
        dt_ptr + row * stride_dt_batch, A, dt_bias_ptr, seq_idx_ptr, stride_dt_seqlen, start, seqlen, first_head,
        nheads, dt_min, dt_max, DT_SOFTPLUS, BLOCK_H, CHUNK,
    )  # fmt: skip
    heads, tokens = first_head + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, CHUNK)[None, :]
    mask = heads < nheads
    later = tl.zeros((BLOCK_H, CHUNK), tl.float32)
    earlier, itself, writes, passing = later, later, later, tl.zeros((BLOCK_H, 1), tl.float32)
    for tile in tl.static_range(TILES):
        index = (slab * nheads + heads) * TILES + tile
        sums = sums_ptr + index * NUM_SUMS * CHUNK + tokens
        across = tl.load(sums + ACROSS * CHUNK, mask=mask, other=0.0)
        later += tl.load(sums + LATER * CHUNK, mask=mask, other=0.0) + tl.where(tokens < CHUNK // 2, 0.0, across)
        later += only_where(from_start, tl.load(sums + READS * CHUNK, mask=mask, other=0.0), PACKED) * from_start
        earlier += tl.load(sums + EARLIER * CHUNK, mask=mask, other=0.0) + tl.where(tokens < CHUNK // 2, across, 0.0)
        itself += tl.load(sums + ITSELF * CHUNK, mask=mask, other=0.0)
        writes += only_where(to_end, tl.load(sums + WRITES * CHUNK, mask=mask, other=0.0), PACKED) * to_end
        passing += tl.load(passing_ptr + index, mask=mask, other=0.0)
    # A token's decay acts on every pair that starts before it and ends at it or later.
    if PACKED:
        ddecay = sum_within_documents(later - earlier * dt, seq_idx_ptr, start + tokens, seqlen, True)
    else:
        ddecay = tl.cumsum(later - earlier * dt, 1, reverse=True)
    written = tl.where(tokens < CHUNK - 1, writes * dt, 0.0)
    ddecay = ddecay + (tl.cumsum(written, 1) - written) + passing
    # No pair gets past a step that wipes the state. All that is left there is rounding, which dt or A would multiply.
    ddecay = tl.where(dt * A < -88.0, 0.0, ddecay)
    CB = tl.load(CB_diagonal_ptr + (slab * nheads + heads) // heads_per_team * CHUNK + tokens, mask=mask, other=0.0)
    ddt = (ddecay * A + earlier + writes + itself * CB) * slope
    ddt_ptr += row * stride_ddt_batch + start.to(tl.int64) * stride_ddt_seqlen + first_head
    store(ddt_ptr, stride_ddt_seqlen, seqlen - start, nheads - first_head, ddt, True)
    nslabs = tl.num_programs(0) // blocks
    shares = shares_ptr + heads.to(tl.int64) * 3 * nslabs + slab
    tl.store(shares, tl.sum(ddecay * dt, 1)[:, None] * (A if A_IS_LOG else 1.0), mask=mask)
    tl.store(shares + nslabs, tl.sum(ddt, 1)[:, None], mask=mask)
    tl.store(shares + nslabs + nslabs, tl.sum(itself, 1)[:, None], mask=mask)


@triton.jit
def _store_sum(total_ptr, shares_ptr, which, nslabs, BLOCK: tl.constexpr):
    if total_ptr is not None:
        head, total = tl.program_id(0).to(tl.int64), tl.zeros((BLOCK,), tl.float32)
        for first in range(0, nslabs, BLOCK):
            slabs = first + tl.arange(0, BLOCK)
            total += tl.load(shares_ptr + (head * 3 + which) * nslabs + slabs, mask=slabs < nslabs, other=0.0)
        tl.store(total_ptr + head, tl.sum(total))


@kernel
def sum_slabs_kernel(shares_ptr, dA_ptr, ddt_bias_ptr, dD_ptr, nslabs, BLOCK: tl.constexpr):
    """One head's dA, ddt_bias and dD, from the shares (head, 3, slab)."""
    _store_sum(dA_ptr, shares_ptr, 0, nslabs, BLOCK)
    _store_sum(ddt_bias_ptr, shares_ptr, 1, nslabs, BLOCK)
    _store_sum(dD_ptr, shares_ptr, 2, nslabs, BLOCK)
