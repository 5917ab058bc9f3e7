"""How Mamba-1's kernels load, hold and store a chunk. selective_scan_kernels.py explains the words."""

import triton
import triton.language as tl

LANES, RUN = tl.constexpr(8), tl.constexpr(8)
CHUNK = tl.constexpr(LANES.value * RUN.value)
PIECE = tl.constexpr(4)  # Triton gives a thread at most so many floats of one load or store
LOG2_E = tl.constexpr(1.4426950408889634)


# Tiles and columns. Within a thread, these only rename registers.


@triton.jit
def to_columns(tile):
    parts = (tl.reshape(tile, (tile.shape[0], 2, 2, 2)),)
    for _ in tl.static_range(3):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(parts[i])
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def to_tile(columns):
    parts = columns
    for _ in tl.static_range(3):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    return tl.reshape(parts[0], (columns[0].shape[0], RUN))


@triton.jit
def repeated(column):
    columns = ()
    for _ in tl.static_range(RUN):
        columns += (column,)
    return columns


@triton.jit
def products(x, y):
    result = ()
    for t in tl.static_range(RUN):
        result += (x[t] * y[t],)
    return result


@triton.jit
def add_products(sums, x, y):
    result = ()
    for t in tl.static_range(RUN):
        result += (sums[t] + x[t] * y[t],)
    return result


# Memory


@triton.jit
def _side_by_side(first, second):
    return tl.reshape(tl.permute(tl.join(first, second), (0, 2, 1)), (first.shape[0], RUN))


@triton.jit
def locate(row, channel, valid, lane, chunk, seqlen, ALIGNED: tl.constexpr):
    """Each thread's row, channel and first token in a chunk, and how many of its tokens exist."""
    count = tl.minimum(seqlen - chunk * CHUNK, CHUNK).to(tl.int32) - tl.where(valid, lane * RUN, CHUNK)
    return row, channel, chunk * CHUNK + lane * RUN, (count >> 3 << 3 if ALIGNED else count)[:, None]


@triton.jit
def load(pointer, stride_batch, stride_dim, where):
    """A tile of a (batch, dim, seqlen) tensor, with zeros beyond its ends.

    The hint keeps a run in one thread. Without ALIGNED it is untrue, but the mask then makes each number a load.
    """
    row, channel, token, count = where
    runs = (pointer + tl.multiple_of(row * stride_batch + channel * stride_dim + token, 8))[:, None]
    if pointer.dtype.element_ty == tl.float32:
        within = tl.arange(0, PIECE)[None, :]
        first = tl.load(runs + within, within < count, other=0)
        tile = _side_by_side(first, tl.load(runs + PIECE + within, PIECE + within < count, other=0))
    else:
        within = tl.arange(0, RUN)[None, :]
        tile = tl.load(runs + within, within < count, other=0).to(tl.float32)
    return tile


@triton.jit
def store(pointer, stride_batch, stride_dim, where, tile, ALIGNED: tl.constexpr):
    row, channel, token, count = where
    if ALIGNED:
        runs = pointer + tl.multiple_of(row * stride_batch + channel * stride_dim + token, 8)
    else:  # Neighbouring threads store neighbouring tokens
        channel += token >> 62  # Adds 0. Else the compiler computes all addresses before the loop, and spills them.
        runs = pointer + row * stride_batch + channel * stride_dim + token
    if ALIGNED and pointer.dtype.element_ty == tl.float32:
        first, second = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, PIECE)), (0, 2, 1)))
        within = tl.arange(0, PIECE)[None, :]
        tl.store(runs[:, None] + within, first, within < count)
        tl.store(runs[:, None] + PIECE + within, second, PIECE + within < count)
    else:
        within = tl.arange(0, RUN)[None, :]
        tl.store(runs[:, None] + within, tile.to(pointer.dtype.element_ty), within < count)


@triton.jit
def token_of(column):
    """The table has each run's first piece, and then each one's second. So a warp reads neighbouring numbers."""
    return column // PIECE % LANES * RUN + column // (PIECE * LANES) % 2 * PIECE + column % PIECE


@triton.jit
def load_row(table_at, constant_ptr, constant_offset):
    """The columns of one state's B or C."""
    if constant_ptr is None:
        at = tl.multiple_of(table_at, 16)[:, None] + tl.arange(0, PIECE)[None, :]
        columns = to_columns(_side_by_side(tl.load(at), tl.load(at + PIECE * LANES)))
    else:
        columns = repeated(tl.load(constant_ptr + constant_offset).to(tl.float32))
    return columns


@triton.jit
def touch(touched, table_at, states, dim, dstate):
    """Bring the first 16 states' numbers into the cache: those in a chunk's table, and in each of a tuple of states."""
    THREADS: tl.constexpr = touched.shape[0]
    thread = tl.arange(0, THREADS)
    for first in tl.static_range(0, 16 * 2 * CHUNK, 8 * THREADS):
        touched += tl.load(table_at + tl.minimum(first + 8 * thread, dstate * 2 * CHUNK - 1))
    for i in tl.static_range(len(states)):
        touched += tl.load(states[i] + tl.minimum(thread % 16, dstate - 1) * dim.to(tl.int64))
    return touched


@triton.jit
def place(batch, dim, span, BLOCK: tl.constexpr):
    """This program's row, segment, block and part of the table; each thread's channel, whether that exists, and lane.

    No block crosses a multiple of `span`, where a group may end.
    """
    program, spans, per_span = tl.program_id(0), dim // span, tl.cdiv(span, BLOCK)
    block, stretch = program % (spans * per_span), program // (spans * per_span)
    row, segment, thread = (stretch % batch).to(tl.int64), (stretch // batch).to(tl.int64), tl.arange(0, BLOCK * LANES)
    within = block % per_span * BLOCK + thread // LANES
    channel = (block // per_span * span + tl.minimum(within, span - 1)).to(tl.int64)
    return row, segment, block, row * spans + block // per_span, channel, within < span, thread % LANES


@triton.jit
def load_marks(marks_ptr, where, padded):
    """Two words for each thread, with a bit for each token of its run: those that start a document, and padding."""
    row, channel, token, _ = where
    if marks_ptr is None:
        starts, padding = tl.zeros(channel.shape, tl.int32), tl.zeros(channel.shape, tl.int32)
    else:
        bit = tl.arange(0, RUN)[None, :]
        marks = tl.load((marks_ptr + row * padded + token)[:, None] + bit).to(tl.int32)
        starts, padding = tl.sum((marks & 1) << bit, 1), tl.sum((marks >> 1) << bit, 1)
    return starts, padding
