"""How Mamba-1's kernels load, hold and store a chunk. selective_scan_kernels.py explains the words."""

import triton
import triton.language as tl

LANES, RUN = tl.constexpr(4), tl.constexpr(16)
CHUNK = tl.constexpr(LANES.value * RUN.value)
ROWS = tl.constexpr(16)  # The fewest that tl.dot takes
LOG2_E = tl.constexpr(1.4426950408889634)


# Tiles and columns. Within a thread, these only rename registers.


@triton.jit
def to_columns(tile):
    parts = (tl.reshape(tile, (tile.shape[0], 2, 2, 2, 2)),)
    for _ in tl.static_range(4):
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
    for _ in tl.static_range(4):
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
def add_products(sums, x, y):
    result = ()
    for t in tl.static_range(RUN):
        result += (sums[t] + x[t] * y[t],)
    return result


# Memory


@triton.jit
def _load_runs(runs, count, WIDTH: tl.constexpr = RUN):
    """Each thread's first `count` tokens. Triton gives a thread 16 bytes of a load, so wider ones are halved."""
    if WIDTH * runs.dtype.element_ty.primitive_bitwidth > 128:
        HALF: tl.constexpr = WIDTH // 2
        both = tl.join(_load_runs(runs, count, HALF), _load_runs(runs + HALF, count - HALF, HALF))
        tile = tl.reshape(tl.permute(both, (0, 2, 1)), (runs.shape[0], WIDTH))
    else:
        token = tl.arange(0, WIDTH)[None, :]
        tile = tl.load(runs[:, None] + token, token < count, other=0)
    return tile


@triton.jit
def _store_runs(runs, count, tile):
    if tile.shape[1] * runs.dtype.element_ty.primitive_bitwidth > 128:
        HALF: tl.constexpr = tile.shape[1] // 2
        first, second = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, HALF)), (0, 2, 1)))
        _store_runs(runs, count, first)
        _store_runs(runs + HALF, count - HALF, second)
    else:
        token = tl.arange(0, tile.shape[1])[None, :]
        tl.store(runs[:, None] + token, tile, token < count)


@triton.jit
def locate(row, channel, valid, chunk, seqlen, ALIGNED: tl.constexpr):
    """Each thread's row, channel and first token in a chunk, and how many of its tokens exist."""
    token = chunk * CHUNK + tl.arange(0, channel.shape[0]) % LANES * RUN
    count = tl.where(valid, tl.minimum(seqlen - token, RUN), 0).to(tl.int32)
    return row, channel, token, (count >> 3 << 3 if ALIGNED else count)[:, None]


@triton.jit
def load(pointer, stride_batch, stride_dim, where):
    """A tile of a (batch, dim, seqlen) tensor, with zeros beyond its ends.

    The hint keeps a run in one thread. Without ALIGNED it is untrue, but the mask then makes each number a load.
    """
    row, channel, token, count = where
    offset = row * stride_batch + channel * stride_dim + token
    return _load_runs(pointer + tl.multiple_of(offset, 8), count).to(tl.float32)


@triton.jit
def store(pointer, stride_batch, stride_dim, where, tile, ALIGNED: tl.constexpr):
    row, channel, token, count = where
    tile = tile.to(pointer.dtype.element_ty)
    if ALIGNED:
        _store_runs(pointer + tl.multiple_of(row * stride_batch + channel * stride_dim + token, 8), count, tile)
    else:  # Neighbouring threads store neighbouring tokens
        channel += token >> 62  # Adds 0. Else the compiler computes 16 addresses before the loop, and spills them.
        runs, within = pointer + row * stride_batch + channel * stride_dim + token, tl.arange(0, RUN)[None, :]
        tl.store(runs[:, None] + within, tile, within < count)


@triton.jit
def first_row(pointer, groups, first_channel, where, dim, dstate, padded, CONSTANT: tl.constexpr):
    """Where each thread finds the first state's B or C, and how far on the next state's is."""
    row, channel, token, _ = where
    if CONSTANT:
        at, stride = pointer + channel * dstate, 1
    else:
        at, stride = pointer + (row * groups + first_channel // (dim // groups)) * dstate * padded + token, padded
    return at, stride


@triton.jit
def fetch_row(at, CONSTANT: tl.constexpr):
    """One state's B or C, as it is stored. Pairs of bf16 stay in one word, which unpacks in fewer instructions."""
    if CONSTANT:
        stored = tl.load(at).to(tl.float32)
    elif at.dtype.element_ty == tl.bfloat16:
        stored = _load_runs(tl.multiple_of(at.to(tl.pointer_type(tl.int32)), 16), RUN, RUN // 2)
    else:
        stored = _load_runs(at, RUN)
    return stored


@triton.jit
def touch_rows(at, stride, first_n, dstate, CONSTANT: tl.constexpr):
    """Bring LANES states' B or C into the cache, by loading one number of every eight."""
    channel = tl.arange(0, at.shape[0]) // LANES
    n = first_n + channel % LANES
    return tl.load(at + n * stride + (0 if CONSTANT else channel // LANES % 2 * 8), n < dstate)


@triton.jit
def unpack_row(stored):
    if len(stored.shape) == 1:
        columns = repeated(stored)
    elif stored.dtype == tl.int32:
        columns = to_columns(tl.join(stored << 16, stored & -65536).to(tl.float32, bitcast=True))
    else:
        columns = to_columns(stored.to(tl.float32))
    return columns


@triton.jit
def place(batch, dim, span, BLOCK: tl.constexpr):
    """This program's row, segment and channels. No block crosses a multiple of `span`, where a group may end."""
    program, per_span = tl.program_id(0).to(tl.int64), tl.cdiv(span, BLOCK)
    nblocks = dim // span * per_span
    block, row, segment = program % nblocks, program // nblocks % batch, program // nblocks // batch
    first_channel = block // per_span * span
    within = block % per_span * BLOCK + tl.arange(0, BLOCK * LANES) // LANES
    return row, segment, block, nblocks, first_channel, first_channel + tl.minimum(within, span - 1), within < span


@triton.jit
def load_marks(marks_ptr, where, padded):
    """Two words for each thread, with a bit for each token of its run: those that start a document, and padding."""
    row, channel, token, _ = where
    if marks_ptr is None:
        starts, padding = tl.zeros(channel.shape, tl.int32), tl.zeros(channel.shape, tl.int32)
    else:
        marks, bit = _load_runs(marks_ptr + row * padded + token, RUN).to(tl.int32), tl.arange(0, RUN)[None, :]
        starts, padding = tl.sum((marks & 1) << bit, 1), tl.sum((marks >> 1) << bit, 1)
    return starts, padding
