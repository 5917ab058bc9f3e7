"""What the forward and backward kernels share.

A program takes some channels of one chunk of one batch row. Its pointers are moved to the chunk's first
token in 64 bits, and `t` counts tokens from there. The row's tokens are those with first <= t < end, and
its initial states stand just before `first`.

An output depends on the inputs 0 to WIDTH - 1 tokens back. That distance is called the lag.

Each direction has two kernels. The one that walks is for channel-last tensors and widths up to 4. It goes
along its chunk with the last three tokens in registers (the digit in a name is a lag), so it reads each
element and takes each sigmoid once. The tile kernel is for every layout and width. It takes its whole
chunk at once, and reads it again for each lag.

Two constants let the compiler use wide loads. ALIGN is 8 where a channel-last tensor can be moved 8 channels
at a time, and GROUP is 4 where a channel-first one can be moved 4 tokens at a time. Otherwise each is 1.
"""

import triton
import triton.language as tl


@triton.jit
def multiple(value, ALIGN: tl.constexpr):
    """The value in 64 bits, in a form from which the compiler sees that ALIGN divides it."""
    return tl.cast(value // ALIGN, tl.int64) * ALIGN


@triton.jit
def locate(dim, nchunks, BLOCK_C: tl.constexpr):
    """This program's batch row, chunk and channels."""
    program = tl.program_id(0)
    nblocks = tl.cdiv(dim, BLOCK_C)
    row, chunk, block = program // nblocks // nchunks, program // nblocks % nchunks, program % nblocks
    return row.to(tl.int64), chunk.to(tl.int64), block.to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit
def row_bounds(start, seqlen, GROUP: tl.constexpr):
    """`first` and `end`. They are cut off far outside the chunk, so that masks take 32-bit comparisons."""
    first, end = tl.maximum(-start, -(2**30)).to(tl.int32), tl.minimum(seqlen - start, 2**30).to(tl.int32)
    return first // GROUP * GROUP, end // GROUP * GROUP


@triton.jit
def pointers(ptr, row, c, start, stride_batch, stride_dim, stride_seqlen, ALIGN: tl.constexpr, GROUP: tl.constexpr):
    ptr += row * multiple(stride_batch, ALIGN * GROUP) + multiple(start, GROUP) * multiple(stride_seqlen, ALIGN)
    return ptr + c * multiple(stride_dim, GROUP)


@triton.jit
def state_pointers(ptr, row, c, start, stride_batch, stride_dim, stride_seqlen, WIDTH: tl.constexpr):
    """Into initial states, or their gradient, which `t` then indexes as it does x."""
    return ptr + row * stride_batch + (start + WIDTH - 1) * stride_seqlen + c * stride_dim


@triton.jit
def load_tokens(ptrs, stride, t, first, end, in_dim):
    return tl.load(ptrs + t * stride, mask=(t >= first) & (t < end) & in_dim, other=0.0).to(tl.float32)


@triton.jit
def load_inputs(x_ptrs, stride_x, init_ptrs, stride_init, t, first, end, in_dim, WIDTH: tl.constexpr):
    """x, and before it the initial states or zeros."""
    x = load_tokens(x_ptrs, stride_x, t, first, end, in_dim)
    if init_ptrs is not None:
        x += load_tokens(init_ptrs, stride_init, t, first - (WIDTH - 1), first, in_dim)
    return x


@triton.jit
def load_seq_idx(seq_idx_ptr, t, first, end):
    """Initial states belong to the row's first sequence. Padding is negative. With no seq_idx, all is sequence 0."""
    return t * 0 if seq_idx_ptr is None else tl.load(seq_idx_ptr + tl.minimum(tl.maximum(t, first), end - 1))


@triton.jit
def load_weight(weight_ptr, c, in_dim, lag, WIDTH: tl.constexpr):
    return tl.load(weight_ptr + c * WIDTH + (WIDTH - 1 - lag), mask=in_dim & (lag < WIDTH), other=0.0).to(tl.float32)


@triton.jit
def load_bias(bias_ptr, c, in_dim):
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + c, mask=in_dim, other=0.0).to(tl.float32)
    else:
        bias = tl.zeros(c.shape, tl.float32)
    return bias


@triton.jit
def unzip(tokens):
    """The first, second, third and fourth token of each group of four."""
    even, odd = tl.split(tl.reshape(tokens, [tokens.shape[0] // 4, 2, 2]))
    token0, token2 = tl.split(even)
    token1, token3 = tl.split(odd)
    return token0, token1, token2, token3


@triton.jit
def load_shifted(ptrs, stride, t, first, end, in_dim, SHIFT: tl.constexpr, GROUP: tl.constexpr):
    """The tokens at t + SHIFT. With a GROUP of 4 they are picked, in registers, out of two aligned loads."""
    if SHIFT % GROUP == 0:
        tokens = load_tokens(ptrs, stride, t + SHIFT, first, end, in_dim)
    else:
        _, a1, a2, a3 = unzip(load_tokens(ptrs, stride, t + (SHIFT - SHIFT % 4), first, end, in_dim))
        b0, b1, b2, _ = unzip(load_tokens(ptrs, stride, t + (SHIFT - SHIFT % 4 + 4), first, end, in_dim))
        if SHIFT % 4 == 1:
            tokens = tl.join(tl.join(a1, a3), tl.join(a2, b0))
        elif SHIFT % 4 == 2:
            tokens = tl.join(tl.join(a2, b0), tl.join(a3, b1))
        else:
            tokens = tl.join(tl.join(a3, b1), tl.join(b0, b2))
        tokens = tl.reshape(tokens, t.shape)
    return tokens


@triton.jit
def load_lagged(
    x_ptrs,
    stride_x,
    init_ptrs,
    stride_init,
    seq_idx_ptr,
    t,
    first,
    end,
    in_dim,
    AHEAD: tl.constexpr,
    LAG: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    """The inputs that the outputs at t + AHEAD see at this lag: nothing from another sequence."""
    source = t + (AHEAD - LAG)  # One constant, so that the compiler merges the calls that load the same tokens
    x = load_shifted(x_ptrs, stride_x, t, first, end, in_dim, AHEAD - LAG, GROUP)
    if init_ptrs is not None:
        x += load_tokens(init_ptrs, stride_init, source, first - (WIDTH - 1), first, in_dim)
    same = load_seq_idx(seq_idx_ptr, source, first, end) == load_seq_idx(seq_idx_ptr, t + AHEAD, first, end)
    return tl.where(same, x, 0.0)


@triton.jit
def convolve(
    x_ptrs,
    stride_x,
    init_ptrs,
    stride_init,
    seq_idx_ptr,
    weight_ptr,
    bias_ptr,
    t,
    first,
    end,
    c,
    in_dim,
    AHEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    """The outputs at t + AHEAD, before the activation."""
    out = load_bias(bias_ptr, c, in_dim)
    for lag in tl.static_range(WIDTH - 1, -1, -1):
        x = load_lagged(
            x_ptrs, stride_x, init_ptrs, stride_init, seq_idx_ptr, t, first, end, in_dim, AHEAD, lag, WIDTH, GROUP
        )
        out = out + load_weight(weight_ptr, c, in_dim, lag, WIDTH) * x
    return out


@triton.jit
def sigmoid(x):
    """tl.sigmoid takes three times the instructions, which is enough to make the kernels wait for arithmetic."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * x))
    return root * root


@triton.jit
def silu(x):
    return x * sigmoid(x)


@triton.jit
def silu_slope(x):
    s = sigmoid(x)
    return s + s * (x - x * s)
