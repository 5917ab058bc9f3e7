"""What the fast scan's kernels share. ssd_fast.py has the equations, and ssd_fast_plans.py the launches.

Names used throughout:
    chunk   CHUNK tokens in a row. A `slab` numbers the chunks of all batch rows. RAGGED says that the last is short.
    unit    BLOCK_P channels of one head. The channels of a head do not mix, so a wide head is several units.
    steps   (slab, head, 4, CHUNK) floats, which steps_kernel writes:
            STEP        dt, after bias, softplus and limits
            LOG_DECAY   a[t], in powers of two. It starts anew with each document
            FROM_START  exp(a[t]): how much of the state at the chunk's start reaches this token
            TO_END      w[e, s]: how much of this token's input reaches the state at the chunk's end
    states  (slab, unit, BLOCK_P, BLOCK_N), in the backward pass only. For 16-bit inputs they are fp16, each divided
            by a scale of its own. dA is a long sum with much cancellation, and would feel bf16's coarser rounding.

Offsets to a tile are 64-bit. Those within one are 32-bit, and ssd_fast.py sees to it that they fit.
"""

import triton
import triton.language as tl

from mamba_ssm.ops.triton.launcher import jit_for_all_sizes
from mamba_ssm.ops.triton.softplus import softplus

STEP, LOG_DECAY, FROM_START, TO_END, NUM_STEPS = (tl.constexpr(i) for i in range(5))
kernel = jit_for_all_sizes("dt_ptr", "ddt_ptr", "A_ptr", "dt_bias_ptr", "D_ptr", "seq_idx_ptr", "cu_seqlens_ptr")


@triton.jit
def _tile(ptr, stride, nrows, ncols, ROWS: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr):
    """The pointers and the mask of a tile whose columns are contiguous."""
    if TRANSPOSED:
        rows, cols = tl.arange(0, ROWS)[None, :], tl.arange(0, COLS)[:, None]
    else:
        rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    return ptr + (rows * stride + cols), (rows < nrows) & (cols < ncols)


@triton.jit
def load(ptr, stride, nrows, ncols, ROWS: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    ptrs, mask = _tile(ptr, stride, nrows, ncols, ROWS, COLS, TRANSPOSED)
    return tl.load(ptrs, mask=mask, other=0.0)


@triton.jit
def store(ptr, stride, nrows, ncols, value, TRANSPOSED: tl.constexpr = False):
    if TRANSPOSED:
        ptrs, mask = _tile(ptr, stride, nrows, ncols, value.shape[1], value.shape[0], True)
    else:
        ptrs, mask = _tile(ptr, stride, nrows, ncols, value.shape[0], value.shape[1], False)
    tl.store(ptrs, value, mask=mask)


@triton.jit
def batch_row(ptr, row, stride_batch, stride_seqlen, stride_head, SIZE: tl.constexpr):
    """One row of a tensor of (batch, seqlen, heads or groups, SIZE), for load_tokens and store_tokens.

    Where SIZE is a multiple of 8, ssd_fast.py sees to it that the strides are too. Rounding them tells Triton, which
    by itself knows only multiples of 16, and would fetch the other tensors one element at a time.
    """
    UNIT: tl.constexpr = 8 if SIZE % 8 == 0 else 1
    return ptr + row * (stride_batch // UNIT * UNIT), stride_seqlen // UNIT * UNIT, stride_head // UNIT * UNIT


@triton.jit
def load_tokens(
    tensor, start, head, column, ntokens, SIZE: tl.constexpr,
    TOKENS: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr = False,
):  # fmt: skip
    ptr = tensor[0] + tl.cast(start, tl.int64) * tensor[1] + head * tensor[2] + column
    return load(ptr, tensor[1], ntokens, SIZE - column, TOKENS, COLS, TRANSPOSED)


@triton.jit
def store_tokens(tensor, start, head, column, ntokens, SIZE: tl.constexpr, value, TRANSPOSED: tl.constexpr = False):
    ptr = tensor[0] + tl.cast(start, tl.int64) * tensor[1] + head * tensor[2] + column
    store(ptr, tensor[1], ntokens, SIZE - column, value, TRANSPOSED)


@triton.jit
def tokens_left(seqlen, start, CHUNK: tl.constexpr, RAGGED: tl.constexpr):
    """For a tile's mask, which costs nothing where this is a constant."""
    return seqlen - start if RAGGED else CHUNK


@triton.jit
def load_steps(ptr, SIZE: tl.constexpr, CHUNK: tl.constexpr):
    """All four of the steps of SIZE tokens, as one tile.

    Triton would leave each vector's fetch to a few threads of one warp, in many small pieces that the others wait for.
    """
    slots = tl.arange(0, 2)[:, None] * 2 + tl.arange(0, 2)[None, :]
    even, odd = tl.split(tl.load(ptr + tl.arange(0, SIZE)[:, None, None] + slots[None, :, :] * CHUNK))
    step, from_start = tl.split(even)
    log_decay, to_end = tl.split(odd)
    return step, log_decay, from_start, to_end


@triton.jit
def load_two_steps(ptr, SIZE: tl.constexpr, CHUNK: tl.constexpr):
    """Likewise, the two from ptr on."""
    return tl.split(tl.load(ptr + tl.arange(0, SIZE)[:, None] + tl.arange(0, 2)[None, :] * CHUNK))


@triton.jit
def document_of(seq_idx_ptr, tokens, seqlen):
    """The last document goes on past the sequence's end. Padding within document n has the number ~n."""
    number = tl.load(seq_idx_ptr + tl.minimum(tokens, seqlen - 1))
    return tl.maximum(number, ~number)


@triton.jit
def _add_unless_new(total, total_is_new, value, is_new):
    return tl.where(is_new, value, total + value), total_is_new | is_new


@triton.jit
def sum_within_documents(values, seq_idx_ptr, tokens, seqlen, REVERSE: tl.constexpr):
    """The running sum along (head, token), from each document's start or end. No rounding or NaN passes an edge."""
    neighbours = tokens + 1 if REVERSE else tl.maximum(tokens - 1, 0)
    is_new = document_of(seq_idx_ptr, tokens, seqlen) != document_of(seq_idx_ptr, neighbours, seqlen)
    return tl.associative_scan((values, tl.broadcast_to(is_new, values.shape)), 1, _add_unless_new, reverse=REVERSE)[0]


@triton.jit
def only_where(weight, value, PACKED: tl.constexpr):
    """For a `value` that is to be multiplied by `weight`. A weight of 0 stops another document's NaN only so."""
    if PACKED:
        value = tl.where(weight != 0, value, tl.zeros_like(value))
    return value


@triton.jit
def finite(value, PACKED: tl.constexpr):
    """For the operand of a product that sums over the tokens of several documents: 0 in place of NaN and infinity."""
    if PACKED:
        value = tl.where(tl.abs(value) < float("inf"), value, tl.zeros_like(value))
    return value


@triton.jit
def fp16_scale(peak):
    """The power of two to divide by so that `peak` lies high in fp16's range, and its inverse."""
    scale = (tl.maximum(peak, 1e-30) * 2.0**-14).to(tl.int32, bitcast=True) & 0x7F800000
    return scale.to(tl.float32, bitcast=True), (0x7F000000 - scale).to(tl.float32, bitcast=True)


@triton.jit
def to_fp16(a):
    """`a` in fp16, each row divided by a scale of its own; and those scales."""
    a = a.to(tl.float32)
    scale, inverse = fp16_scale(tl.max(tl.abs(a), 1))
    return (a * inverse[:, None]).to(tl.float16), scale


@triton.jit
def dot_fp32(a, b, acc, REFINE: tl.constexpr = False):
    """acc + a @ b, for `a` in fp32. With REFINE, what `a` loses by rounding to b's type is multiplied too."""
    if b.dtype == tl.float16:
        rounded, scale = to_fp16(a)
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
def decay_between(later, earlier, last):
    """The decay from one token to another, given their log decays and that of a token no earlier than both.

    The cap keeps it finite for pairs in the wrong order, which get multiplied by 0. It is 1 unless A is positive.
    """
    return tl.exp2(tl.minimum(later - earlier, tl.maximum(last, 0.0)))


@triton.jit
def load_A(A_ptr, first_head, nheads, A_IS_LOG: tl.constexpr, BLOCK_H: tl.constexpr):
    heads = first_head + tl.arange(0, BLOCK_H)[:, None]
    A = tl.load(A_ptr + heads, mask=heads < nheads, other=0.0).to(tl.float32)
    return -tl.exp(A) if A_IS_LOG else A


@triton.jit
def chunk_steps(
    dt_ptr, A, dt_bias_ptr, seq_idx_ptr, stride_dt_seqlen, start, seqlen, first_head, nheads, dt_min, dt_max,
    DT_SOFTPLUS: tl.constexpr, BLOCK_H: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """(head, token) tiles of one chunk: dt, its derivative by the raw dt, the log decay and the two decays."""
    heads, tokens = first_head + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, CHUNK)[None, :]
    dt_ptr += start.to(tl.int64) * stride_dt_seqlen + first_head
    dt = load(dt_ptr, stride_dt_seqlen, seqlen - start, nheads - first_head, CHUNK, BLOCK_H, True).to(tl.float32)
    takes_step = (tokens < seqlen - start) & (dt != float("-inf"))  # Padding's dt, which no limit may raise
    if seq_idx_ptr is not None:
        takes_step &= tl.load(seq_idx_ptr + tl.minimum(start + tokens, seqlen - 1)) >= 0
    if dt_bias_ptr is not None:
        dt += tl.load(dt_bias_ptr + heads, mask=heads < nheads, other=0.0).to(tl.float32)
    slope = 1.0
    if DT_SOFTPLUS:
        slope = tl.where(dt <= 20.0, tl.sigmoid(dt), 1.0)
        dt = tl.where(dt <= 20.0, softplus(dt), dt)
    slope = tl.where((dt < dt_min) | (dt > dt_max) | ~takes_step, 0.0, slope)
    dt = tl.where(takes_step, tl.minimum(tl.where(dt > dt_min, dt, dt_min), tl.minimum(dt_max, 3e38)), 0.0)
    # 2**-128 is as good as 0. A larger step would only drown the later ones in the running sum.
    rate = tl.maximum(A * 1.4426950408889634, -3e38, propagate_nan=tl.PropagateNan.ALL)
    log_decay = tl.maximum(dt * rate, -128.0, propagate_nan=tl.PropagateNan.ALL)
    if seq_idx_ptr is not None:
        log_decay = sum_within_documents(log_decay, seq_idx_ptr, start + tokens, seqlen, False)
    else:
        log_decay = tl.cumsum(log_decay, 1)
    whole = tl.sum(tl.where(tokens == CHUNK - 1, log_decay, 0.0), 1)[:, None]
    from_start, to_end = tl.exp2(log_decay), decay_between(whole, log_decay, whole)
    if seq_idx_ptr is not None:
        documents = document_of(seq_idx_ptr, start + tokens, seqlen)
        before = tl.where(start > 0, document_of(seq_idx_ptr, tl.maximum(start - 1, 0), seqlen), 0)
        from_start = tl.where(documents == before, from_start, 0.0)
        to_end = tl.where(documents == document_of(seq_idx_ptr, start + CHUNK - 1, seqlen), to_end, 0.0)
    return dt, slope, log_decay, from_start, to_end
