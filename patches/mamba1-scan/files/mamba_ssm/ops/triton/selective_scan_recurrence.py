"""The arithmetic of Mamba-1's kernels within one chunk. selective_scan_kernels.py gives the equations."""

# Triton builds tuples by adding to them
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from mamba_ssm.ops.triton.selective_scan_tiles import (
    CHUNK,
    LANES,
    LOG2_E,
    ROWS,
    RUN,
    load,
    unpack_row,
)

# Triton's interpreter cannot multiply in bf16
DOT_DTYPE = tl.constexpr(tl.bfloat16 if isinstance(unpack_row, triton.JITFunction) else tl.float32)


@triton.jit
def _softplus(x):
    """log(1 + e^x), with log(1 + e) = 2 atanh(e / (2 + e)) as a series: small steps keep their precision."""
    e = tl.exp2(-LOG2_E * tl.abs(x))
    s = e * _reciprocal(2 + e)
    q = s * s
    series = 2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13))))))
    return tl.maximum(x, 0.0) + s * series


@triton.jit
def _reciprocal(x):
    """1 / x for x >= 1, in two instructions where a division takes six."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def sigmoid(x):
    return _reciprocal(1 + tl.exp2(-LOG2_E * x))


@triton.jit
def steps_of(delta, delta_bias_ptr, where, padding, SOFTPLUS: tl.constexpr):
    """A tile of steps, and its derivative by delta. Both are 0 for padding and beyond the ends: the state passes."""
    _, channel, _, count = where
    step, slope, token = delta, 1.0, tl.arange(0, RUN)[None, :]
    if delta_bias_ptr is not None:
        step += tl.load(delta_bias_ptr + channel).to(tl.float32)[:, None]
    if SOFTPLUS:
        step, slope = _softplus(step), sigmoid(step)
    step, slope = tl.where(token < count, step, 0.0), tl.where(token < count, slope, 0.0)
    return unless_padding(step, padding), unless_padding(slope, padding)


@triton.jit
def unless_padding(tile, padding):
    return tl.where(padding[:, None] >> tl.arange(0, RUN)[None, :] & 1 == 0, tile, 0.0)


@triton.jit
def gated(tile, z_ptr, stride_z_batch, stride_z_dim, where):
    if z_ptr is not None:
        gate = load(z_ptr, stride_z_batch, stride_z_dim, where)
        tile *= gate * sigmoid(gate)
    return tile


@triton.jit
def decays_of(A, step):
    rate, a = A * LOG2_E, ()
    for t in tl.static_range(RUN):
        a += (tl.exp2(rate * step[t]),)
    return a


@triton.jit
def unless_start(starts, t: tl.constexpr, usual, at_start, PACKED: tl.constexpr):
    return tl.where((starts & (1 << t)) != 0, at_start, usual) if PACKED else usual


@triton.jit
def _from_lane(x, ahead: tl.constexpr):
    """x of the run that lies so far ahead in the chunk, going round at the ends."""
    runs = tl.reshape(x, (x.shape[0] // LANES, LANES))
    source = tl.broadcast_to((tl.arange(0, LANES)[None, :] + (LANES + ahead)) % LANES, runs.shape)
    return tl.reshape(tl.gather(runs, source, 1), x.shape)


@triton.jit
def of_lane(x, lane):
    """x of that one of the channel's threads."""
    runs = tl.reshape(x, (x.shape[0] // LANES, LANES))
    return tl.reshape(tl.gather(runs, tl.full(runs.shape, 0, tl.int32) + lane, 1), x.shape)


@triton.jit
def sum_lanes(x):
    x += _from_lane(x, 1)
    return x + _from_lane(x, 2)


@triton.jit
def _across_runs(first, added, decay, starts, PACKED: tl.constexpr, REVERSE: tl.constexpr):
    """Each run turns a state s into decay * s + added, and `first` enters the first run (in REVERSE, the last).

    Returns the state that enters each run, and the state that leaves the chunk.
    """
    lane = tl.arange(0, added.shape[0]) % LANES
    before = LANES - 1 - lane if REVERSE else lane
    BACK: tl.constexpr = 1 if REVERSE else -1
    whole = starts == 0
    state = tl.where((before == 0) & whole, decay * first + added, added)
    state = tl.where((before >= 1) & whole, decay * _from_lane(state, BACK) + state, state)
    if PACKED:
        whole &= _from_lane(starts, BACK) == 0
    state = tl.where(
        (before >= 2) & whole, decay * _from_lane(decay, BACK) * _from_lane(state, 2 * BACK) + state, state
    )
    return tl.where(before == 0, first, _from_lane(state, BACK)), of_lane(state, 0 if REVERSE else LANES - 1)


@triton.jit
def states_of(first, a, run_decay, fed, B, starts, PACKED: tl.constexpr):
    """The state that enters each run, followed by the columns of h; and the state that leaves the chunk."""
    inputs = ()
    for t in tl.static_range(RUN):
        inputs += (fed[t] * B[t],)
    added = inputs[0]
    for t in tl.static_range(1, RUN):
        added = unless_start(starts, t, a[t] * added + inputs[t], inputs[t], PACKED)
    entering, leaving = _across_runs(first, added, run_decay, starts, PACKED, False)
    h = (entering,)
    for t in tl.static_range(RUN):
        h += (unless_start(starts, t, a[t] * h[t] + inputs[t], inputs[t], PACKED),)
    return h, leaving


@triton.jit
def state_gradients(last, a, run_decay, dy, C, starts, PACKED: tl.constexpr):
    """What later tokens give to the gradient of each run's last state; and that of the state that enters the chunk."""
    added = tl.zeros(last.shape, tl.float32)
    for t in tl.static_range(RUN - 1, -1, -1):
        added = unless_start(starts, t, (dy[t] * C[t] + added) * a[t], 0.0, PACKED)
    return _across_runs(last, added, run_decay, starts, PACKED, True)


@triton.jit
def add_channels(sums, row, first, second, PRECISE: tl.constexpr, TENSOR_CORES: tl.constexpr):
    """Add two tiles' sums over the channels to a row of `sums`, which so far is zero.

    Tensor cores do that much faster than shuffles. For them a term is rounded to bf16, or with PRECISE split into two.
    """
    BLOCK: tl.constexpr = first.shape[0] // LANES
    terms = tl.reshape(tl.permute(tl.join(first, second), (0, 2, 1)), (BLOCK, 2 * CHUNK))
    if TENSOR_CORES:
        chosen = tl.reshape(tl.where(tl.arange(0, ROWS * BLOCK) // BLOCK == row, 1.0, 0.0), (ROWS, BLOCK)).to(DOT_DTYPE)
        if PRECISE:
            high = (terms.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
            sums, terms = tl.dot(chosen, high.to(DOT_DTYPE), sums), terms - high
        sums = tl.dot(chosen, terms.to(tl.bfloat16).to(DOT_DTYPE), sums)
    else:
        sums = tl.where(tl.arange(0, ROWS)[:, None] == row, tl.sum(terms, 0)[None, :], sums)
    return sums


@triton.jit
def sum_tokens(at, keeper, tile):
    """Add a tile's sum over the tokens to a place that no other program writes."""
    tl.atomic_add(at, sum_lanes(tl.sum(tile, 1)), keeper, sem="relaxed")


@triton.jit
def store_log_decays(at, A_at, steps, starts, dim, dstate, keeper):
    """For a whole segment: log2 of the share of the entering state that leaves, or -inf where a document starts."""
    steps, cut = sum_lanes(steps), sum_lanes(starts) != 0
    for n in range(dstate):
        tl.store(at + n * dim, tl.where(cut, float("-inf"), tl.load(A_at + n) * LOG2_E * steps), keeper)
