"""The arithmetic of Mamba-1's kernels within one chunk. selective_scan_kernels.py gives the equations."""

# Triton builds tuples by adding to them
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from mamba_ssm.ops.triton.selective_scan_tiles import CHUNK, LANES, LOG2_E, PIECE, RUN

LEVELS = tl.constexpr(3)  # log2(LANES)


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
def gated(tile, gate):
    return tile if gate is None else tile * (gate * sigmoid(gate))


@triton.jit
def decays_of(rate, step):
    a = ()
    for t in tl.static_range(RUN):
        a += (tl.exp2(rate * step[t]),)
    return a


@triton.jit
def unless_start(starts, t: tl.constexpr, usual, at_start, PACKED: tl.constexpr):
    return tl.where(starts >> t & 1 != 0, at_start, usual) if PACKED else usual


@triton.jit
def _from_lane(x, source):
    """x of another of the channel's threads. `source` has a number for each lane."""
    runs = tl.reshape(x, (x.shape[0] // LANES, LANES))
    return tl.reshape(tl.gather(runs, tl.broadcast_to(source[None, :], runs.shape), 1), x.shape)


@triton.jit
def _from_other_half(x, HALF: tl.constexpr):
    """In groups of 2 * HALF runs: x of the nearest run in the group's other half."""
    lane = tl.arange(0, LANES)
    return _from_lane(x, lane // (2 * HALF) * 2 * HALF + tl.where(lane & HALF == 0, HALF, HALF - 1))


@triton.jit
def sum_lanes(x):
    for level in tl.static_range(LEVELS):
        x += _from_other_half(x, 1 << level)
    return x


@triton.jit
def _to_middles(own, lane):
    """For groups of 2, 4 and 8 runs: the sum of `own` over the runs between this one and its group's middle."""
    before, after, sums = tl.zeros_like(own), tl.zeros_like(own), ()
    for level in tl.static_range(LEVELS):
        late = lane >> level & 1 == 1
        sums += (tl.where(late, before, after),)
        other = _from_other_half(tl.where(late, after, before) + own, 1 << level)
        before, after = tl.where(late, before + other, before), tl.where(late, after, after + other)
    return sums


@triton.jit
def survey(run_step, starts, lane):
    """What across_runs needs to know of a chunk, for any state."""
    return lane, run_step, starts, _to_middles(run_step, lane), _to_middles(starts, lane)


@triton.jit
def through(rate, step, starts, entering, added, PACKED: tl.constexpr):
    """What leaves a stretch of tokens with this total step, in either direction."""
    leaving = tl.exp2(rate * step) * entering + added
    return tl.where(starts == 0, leaving, added) if PACKED else leaving


@triton.jit
def across_runs(runs, rate, edge, added, added_back, PACKED: tl.constexpr):
    """The h that enters each run, and the dh that enters it from behind. A direction whose sum is None is left out.

    `edge` is the chunk's h in the first lane, and its dh in the last. The sums are what leaves a run if 0 enters it.
    The halves of ever larger groups of runs tell each other what leaves them, so both directions share each shuffle.
    """
    lane, step, starts, steps_between, starts_between = runs
    h, dh = tl.where(lane == 0, edge, 0.0), tl.where(lane == LANES - 1, edge, 0.0)
    for level in tl.static_range(LEVELS):
        late = lane >> level & 1 == 1
        if added_back is None:
            entering, own = h, added
        elif added is None:
            entering, own = dh, added_back
        else:
            entering, own = tl.where(late, dh, h), tl.where(late, added_back, added)
        other = _from_other_half(through(rate, step, starts, entering, own, PACKED), 1 << level)
        if level == 0:
            h, dh = tl.where(late, other, h), tl.where(late, dh, other)
        else:
            h = tl.where(late, through(rate, steps_between[level], starts_between[level], other, h, PACKED), h)
            dh = tl.where(late, dh, through(rate, steps_between[level], starts_between[level], other, dh, PACKED))
    return h, dh


@triton.jit
def walk(entering, a, inputs, starts, PACKED: tl.constexpr):
    """The state that enters each run, followed by the columns of h. None stands for a state of 0."""
    if entering is None:
        h = inputs[0], inputs[0]
    else:
        h = entering, unless_start(starts, 0, a[0] * entering + inputs[0], inputs[0], PACKED)
    for t in tl.static_range(1, RUN):
        h += (unless_start(starts, t, a[t] * h[t] + inputs[t], inputs[t], PACKED),)
    return h


@triton.jit
def walk_back(later, a, dy, C, starts, PACKED: tl.constexpr):
    """The columns of dh, and of what each token gives to the dh before it. None stands for a gradient of 0."""
    dh = (dy[RUN - 1] * C[RUN - 1] if later is None else dy[RUN - 1] * C[RUN - 1] + later,)
    earlier = (unless_start(starts, RUN - 1, dh[0] * a[RUN - 1], 0.0, PACKED),)
    for t in tl.static_range(RUN - 2, -1, -1):
        dh = (dy[t] * C[t] + earlier[0],) + dh  # noqa: RUF005  Triton cannot unpack
        earlier = (unless_start(starts, t, dh[0] * a[t], 0.0, PACKED),) + earlier  # noqa: RUF005
    return dh, earlier


@triton.jit
def sum_channels(first, second):
    """Two tiles' sums over the channels, one after the other, each in the table's order.

    As a product with ones they go through shared memory, and each thread adds up one. tl.sum would shuffle them all.
    """
    BLOCK: tl.constexpr = first.shape[0] // LANES
    terms = tl.permute(tl.reshape(tl.join(first, second), (BLOCK, LANES, RUN // PIECE, PIECE, 2)), (0, 4, 2, 1, 3))
    sums = tl.dot(tl.full((1, BLOCK), 1, tl.float32), tl.reshape(terms, (BLOCK, 2 * CHUNK)), input_precision="ieee")
    return tl.reshape(sums, (2 * CHUNK,))


@triton.jit
def sum_tokens(at, keeper, tile):
    """Add a tile's sum over the tokens to a place that no other program writes."""
    tl.atomic_add(at, sum_lanes(tl.sum(tile, 1)), keeper, sem="relaxed")


@triton.jit
def store_log_decays(at, A_at, steps, starts, dim, dstate, keeper):
    """For a whole segment: log2 of the share of the entering state that leaves, or -inf where a document starts."""
    steps, cut = sum_lanes(steps), sum_lanes(starts) != 0
    for n in range(dstate):
        tl.store(at + n * dim.to(tl.int64), tl.where(cut, float("-inf"), tl.load(A_at + n) * LOG2_E * steps), keeper)
