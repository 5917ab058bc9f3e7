"""A faster Mamba-2 scan in less memory, which MAMBA_FAST_SCAN=1 turns on.

Forward, one program a head walks the sequence with the state in registers, so no state goes through memory. Where
there are too few heads to fill the GPU, the sequence is cut into segments: a first pass sums up what each segment does
to the state, and then all segments are walked at once.

Backward, the same kind of walk stores the state once a chunk, and a walk from the end overwrites it with its gradient.
All else is done a chunk at a time, by programs that loop over the heads of a group, so nothing is added atomically and
every run gives the same bits. Nothing is autotuned, and the caller's chunk_size plays no part.
"""

import functools
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from packaging import version
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from mamba_ssm.ops.triton import ssd_fast_kernels as kernels
from mamba_ssm.ops.triton.ssd_chunk_scan import _chunk_scan_bwd_dz

BACKWARD_CHUNK = 128
MAX_DSTATE = 256
# Narrower heads and states are padded to this. On Hopper, the ptxas of Triton 3.6 can compute a wrong address for a
# product's operand whose rows are shorter than 128 bytes.
BLOCK = 64
OLD_TRITON = version.parse(triton.__version__).release < (3, 5)

# For each kind of launch, its settings from the fastest on Hopper to the smallest. The first that fits the card is used.
SETTINGS = {
    "steps": [dict(BLOCK_H=16)],
    "output": [dict(STAGES=2), dict(STAGES=1)],
    "output, large state": [dict(STAGES=2, num_warps=8), dict(STAGES=1, num_warps=8)],
    "summaries": [dict(STAGES=3), dict(STAGES=1)],
    "states": [dict(STAGES=2), dict(STAGES=1)],
    "pairs": [dict(STAGES=3, maxnreg=168), dict(STAGES=1)],  # The cap makes room for three programs a multiprocessor
    "dC": [dict(ROWS=64, STAGES=3), dict(ROWS=64, STAGES=1)],
    "dx": [dict(ROWS=128, STAGES=3, num_warps=8), dict(ROWS=64, STAGES=1)],
    "ddt": [dict(BLOCK_H=4)],
}
_too_large = {}  # (kind, device, dtype, BLOCK_N): how many of the settings were found not to fit
_compiled = set()  # The lists of launches that have run before


class NotServed(Exception):
    """Says why a call has to take the stock path."""


@functools.lru_cache(maxsize=None)
def _say_once(reason):
    warnings.warn(f"MAMBA_FAST_SCAN is set, but the fast scan does not serve {reason}. Such calls take the stock path.")


def _optional(function):
    """Have `function` return None where the fast scan is off or does not serve the call."""
    @functools.wraps(function)
    def optional(*args):
        if os.environ.get("MAMBA_FAST_SCAN", "").strip().lower() not in ("1", "true", "yes", "on"):
            return None
        try:
            with torch.cuda.device(args[0].device.index):
                return function(*args)
        except NotServed as reason:
            return _say_once(str(reason))
    return optional


@functools.lru_cache(maxsize=None)
def _multiprocessors(device):
    if OLD_TRITON:
        raise NotServed("a Triton before 3.5")
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip or getattr(card, "major", 8) < 8:
        raise NotServed("cards other than NVIDIA's from Ampere on")
    return card.multi_processor_count


def _settings(key):
    fitting = SETTINGS[key[0]][_too_large.get(key, 0):]
    if not fitting:
        raise NotServed(f"this state size in {key[2]} on this card, which has too little shared memory")
    return fitting[0]


@functools.lru_cache(maxsize=1024)
def _shortcut(*description):
    """A list that holds, once a launch of this description has run, its compiled kernel and its constant arguments.

    Triton's own search for the compiled kernel takes the host longer than a short scan takes the GPU.
    """
    return []


def _cdiv(a, b):
    return -(-a // b)


def _tileable(t):
    """Whether the kernels can address t: its last axis is contiguous, and a chunk spans less than 2**31 elements."""
    return (t.stride(-1) == 1 or t.shape[-1] == 1) and t.stride(1) < 2**31 // (BACKWARD_CHUNK + 1)


def _compact(t):
    return t if t is None or _tileable(t) else t.clone(memory_format=torch.contiguous_format)


def _contiguous(t):
    return t if t is None else t.contiguous()


@functools.lru_cache(maxsize=1024)
def _segment_chunks(units, nchunks, multiprocessors, backward):
    """How many chunks a segment should have, by a rough count of the time in steps of one chunk."""
    summary_step = 0.7 if backward else 0.35

    def rounds(programs):  # A multiprocessor holds two programs, and one alone runs faster
        return 0.6 if programs <= multiprocessors else _cdiv(programs, 2 * multiprocessors)

    def steps(length):
        count = _cdiv(nchunks, length)
        summing_up = 0 if count == 1 else summary_step * rounds(units * (count - 1)) * length + 0.3 * count + 8
        return rounds(units * count) * length + summing_up

    return min((_cdiv(nchunks, count) for count in range(1, min(nchunks, 256) + 1)), key=steps)


class _Scan:
    """One call's sizes and steps, and the launches that the two passes share.

    A launch that has run before runs at once. A new one waits for run(), and so do those after it.
    """

    def __init__(self, x, dt, A, B, C, dt_bias, seq_idx, dt_softplus, dt_limit, chunk):
        self.batch, self.seqlen, self.nheads, headdim = x.shape
        _, _, self.ngroups, dstate = B.shape
        if not x.dtype == B.dtype == C.dtype or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise NotServed(f"x, B and C in {x.dtype}, {B.dtype} and {C.dtype}")
        if dstate > MAX_DSTATE:
            raise NotServed(f"a state size above {MAX_DSTATE}")
        if dt_limit[0] < 0 and not dt_softplus:
            raise NotServed("a dt_limit that lets dt be negative")
        if x.numel() == 0 or dstate == 0:
            raise NotServed("empty tensors")
        if self.nheads * headdim >= 2**31 // (BACKWARD_CHUNK + 1) or self.seqlen >= 2**31 - 2 * BACKWARD_CHUNK:
            raise NotServed("a layer this wide or a sequence this long")
        multiprocessors = _multiprocessors(x.device)
        self.block_n = max(1 << (dstate - 1).bit_length(), BLOCK)
        self.sizes = dict(HEADDIM=headdim, DSTATE=dstate, BLOCK_P=BLOCK, BLOCK_N=self.block_n, CHUNK=chunk)
        self.device, self.launches, self.stream = x.device, [], None
        self.key = (self.device, x.dtype, self.block_n)
        self.per_group, self.tiles = self.nheads // self.ngroups, _cdiv(headdim, BLOCK)
        self.units = self.batch * self.nheads * self.tiles
        nchunks = _cdiv(self.seqlen, chunk)
        self.slabs = self.batch * nchunks
        self.segment_chunks = _segment_chunks(self.units, nchunks, multiprocessors, chunk == BACKWARD_CHUNK)
        self.nsegments = _cdiv(nchunks, self.segment_chunks)

        self.dt, self.dt_limit = _compact(dt), (float(dt_limit[0]), float(dt_limit[1]))
        self.seq_idx = _contiguous(seq_idx)
        self.dt_inputs = (self.dt, A.contiguous(), _contiguous(dt_bias), self.seq_idx)
        self.steps = x.new_empty(self.slabs, self.nheads, kernels.NUM_STEPS.value, chunk, dtype=torch.float32)
        self.launch("steps", kernels._steps_kernel, self.by_heads(), (*self.dt_inputs, self.steps),
                    (self.seqlen, self.nheads, *self.dt_limit, *self.dt.stride()[:2]), DT_SOFTPLUS=bool(dt_softplus), CHUNK=chunk)

    def floats(self, *shape):
        return self.steps.new_empty(*shape)

    # The grids hold no reference to self: a cycle would keep every buffer alive until the next garbage collection.
    def by_heads(self):
        slabs, nheads = self.slabs, self.nheads
        return lambda settings: (slabs * _cdiv(nheads, settings["BLOCK_H"]),)

    def by_rows(self):
        rows = self.slabs * self.ngroups * BACKWARD_CHUNK
        return lambda settings: (rows // settings["ROWS"],)

    def launch(self, kind, kernel, grid, tensors, numbers, **sizes):
        key = (kind, *self.key)
        addresses = [None if t is None else t.data_ptr() for t in tensors]
        # Triton compiles for a tensor's dtype and for its alignment to 16 bytes, and refuses one that is not on a GPU.
        shortcut = _shortcut(key, self.slabs, self.units, numbers, *sizes.values(), *_settings(key).values(),
                             *[None if t is None else (t.dtype, t.get_device(), at % 16) for t, at in zip(tensors, addresses)])
        if shortcut and not self.launches:
            if self.stream is None:
                self.stream = triton.runtime.driver.active.get_current_stream(self.device.index)
            compiled, *constants = shortcut
            compiled(*addresses, *numbers, *constants, stream=self.stream)
        else:
            self.launches.append((key, kernel, grid, tensors + numbers, sizes, shortcut))

    def run(self):
        keys = tuple(key for key, *_ in self.launches)
        if keys and keys not in _compiled and self.steps.is_cuda:  # Left to itself, Triton would compile one after the other
            _compiled.add(keys)
            with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
                for key, kernel, grid, args, sizes, _ in self.launches:
                    kernel.warmup(*args, grid=grid, **sizes, **_settings(key))
        for key, kernel, grid, args, sizes, shortcut in self.launches:
            while True:
                constants = {**sizes, **_settings(key)}
                try:
                    compiled = kernel[grid](*args, **constants)
                    break
                except OutOfResources:
                    _too_large[key] = _too_large.get(key, 0) + 1
            if isinstance(compiled, CompiledKernel):  # The interpreter has none
                programs, = grid(constants) if callable(grid) else grid
                shortcut[:] = compiled[programs, 1, 1], *(constants[name] for name in kernel.arg_names[len(args):])

    def walk(self, kind, nsegments, x, B, buffers, **options):
        self.launch(kind, kernels._states_kernel, (self.units * nsegments,), (x, B, self.steps, *buffers),
                    (self.seqlen, self.nheads, self.per_group, nsegments, self.segment_chunks, *x.stride()[:3], *B.stride()[:3]),
                    **options, **self.sizes)

    def summaries(self, x, B, **options):
        """What each segment but the last adds to the state, and how much of the earlier state it lets through."""
        if self.nsegments == 1:
            return None, None
        count = self.units * (self.nsegments - 1)
        summaries = self.floats(count, BLOCK, self.block_n), self.floats(count)
        self.walk("summaries", self.nsegments - 1, x, B, (*summaries, None, None, None, None, None), **options)
        return summaries

    def store_states(self, x, B, first, last, states, scales, passing):
        options = dict(BACKWARD=passing is not None, REFINE=True)
        buffers = (*self.summaries(x, B, **options), _contiguous(first), last, states, scales, passing)
        self.walk("states", self.nsegments, x, B, buffers, **options)


@_optional
def fast_scan_fwd(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, cu_seqlens, dt_softplus, dt_limit):
    """What _mamba_chunk_scan_combined_fwd returns, with None for the three intermediate results."""
    if cu_seqlens is not None:
        raise NotServed("return_varlen_states")
    scan = _Scan(x, dt, A, B, C, dt_bias, seq_idx, dt_softplus, dt_limit, 128 // x.element_size())
    x, B, C, z = map(_compact, (x, B, C, z))
    summaries = scan.summaries(x, B, BACKWARD=False, REFINE=False)
    out = x.new_empty(x.shape)
    gated = None if z is None else torch.empty_like(out)
    final_states = scan.floats(scan.batch, *x.shape[2:], B.shape[3])
    kind = "output" if scan.block_n <= 128 else "output, large state"
    scan.launch(kind, kernels._output_kernel, (scan.units * scan.nsegments,),
                (x, B, C, z, _contiguous(D), scan.seq_idx, scan.steps, _contiguous(initial_states), *summaries,
                 out, gated, final_states),
                (scan.seqlen, scan.nheads, scan.per_group, scan.nsegments, scan.segment_chunks,
                 *x.stride()[:3], *B.stride()[:3], *C.stride()[:3], *((0, 0, 0) if z is None else z.stride()[:3])),
                D_HAS_HDIM=D is not None and D.dim() == 2, **scan.sizes)
    scan.run()
    return (*((out, None) if z is None else (gated, out)), None, None, None, final_states)


@_optional
def fast_scan_bwd(dout, x, dt, A, B, C, out, D, z, dt_bias, initial_states, dfinal_states, seq_idx, dt_softplus, dt_limit,
                  dx, ddt, dB, dC, dz, recompute_output):
    """What _mamba_chunk_scan_combined_bwd returns. Any of dx, ddt, dB, dC and dz that is given is written to."""
    if dout.dtype != x.dtype:
        raise NotServed(f"a gradient in {dout.dtype} for x in {x.dtype}")
    chunk = BACKWARD_CHUNK
    scan = _Scan(x, dt, A, B, C, dt_bias, seq_idx, dt_softplus, dt_limit, chunk)
    D, dD = _contiguous(D), None
    if z is not None:
        dz, dout, dD, *rest = _chunk_scan_bwd_dz(x, z, out, dout, chunk_size=chunk, has_ddAcs=False, D=D, dz=dz,
                                                 recompute_output=recompute_output)
        out = rest[0] if recompute_output else out
    given = dx, ddt, dB, dC
    dx, ddt, dB, dC = [grad if grad is not None and _tileable(grad) else t.new_empty(t.shape)
                       for grad, t in zip(given, (x, dt, B, C))]
    dout, x, B, C = map(_compact, (dout, x, B, C))
    slabs, units, counts = scan.slabs, scan.nheads * scan.tiles, (scan.seqlen, scan.ngroups, scan.per_group)
    x_strides, dout_strides, B_strides, C_strides = (t.stride()[:3] for t in (x, dout, B, C))

    sums = scan.floats(slabs, units, kernels.NUM_SUMS.value, chunk)
    dCB, CB_diagonal = x.new_empty(slabs, scan.ngroups, chunk, chunk), scan.floats(slabs, scan.ngroups, chunk)
    scan.launch("pairs", kernels._pairs_kernel, (slabs * scan.ngroups * 3,),
                (x, dout, B, C, scan.seq_idx, scan.steps, sums, dCB, CB_diagonal),
                (*counts, *x_strides, *dout_strides, *B_strides, *C_strides), **scan.sizes)

    scales = None if x.dtype == torch.float32 else scan.floats(slabs, units)
    states = x.new_empty(slabs, units, BLOCK, scan.block_n, dtype=x.dtype if scales is None else torch.float16)
    scan.store_states(x, B, initial_states, None, states, scales, None)
    scan.launch("dC", kernels._dC_kernel, scan.by_rows(), (dout, B, C, scan.steps, states, scales, dCB, sums, dC),
                (*counts, 0, *dout_strides, *B_strides, *C_strides, *dC.stride()[:3]), **scan.sizes)

    passing = scan.floats(slabs, units)
    dinitial_states = None if initial_states is None else scan.floats(*initial_states.shape)
    scan.store_states(dout, C, dfinal_states, dinitial_states, states, scales, passing)
    scan.launch("dC", kernels._dC_kernel, scan.by_rows(), (x, C, B, scan.steps, states, scales, dCB, sums, dB),
                (*counts, 1, *x_strides, *C_strides, *B_strides, *dB.stride()[:3]), **scan.sizes)

    D_has_hdim = D is not None and D.dim() == 2
    dD_parts = scan.floats(slabs * chunk // 64, *D.shape).zero_() if D_has_hdim and dD is None else None
    scan.launch("dx", kernels._dx_kernel, scan.by_rows(),
                (x, dout, B, C, D, scan.seq_idx, scan.steps, states, scales, dx, dD_parts),
                (*counts, *x_strides, *dout_strides, *B_strides, *C_strides, *dx.stride()[:3]),
                D_HAS_HDIM=D_has_hdim, **scan.sizes)

    parts = scan.floats(slabs, 3, scan.nheads)
    scan.launch("ddt", kernels._ddt_kernel, scan.by_heads(), (*scan.dt_inputs, sums, passing, CB_diagonal, ddt, parts),
                (scan.seqlen, scan.nheads, scan.per_group, *scan.dt_limit, *scan.dt.stride()[:2], *ddt.stride()[:2]),
                DT_SOFTPLUS=bool(dt_softplus), TILES=scan.tiles, CHUNK=chunk)
    scan.run()
    dA, ddt_bias, dD_of_head = parts.sum(0).unbind()
    if D is not None and dD is None:
        dD = dD_parts.sum(0) if D_has_hdim else dD_of_head

    dx, ddt, dB, dC = [grad if place is None or place is grad else place.copy_(grad)
                       for grad, place in zip((dx, ddt, dB, dC), given)]
    grads = (dx, ddt, dA, dB, dC, dD, dz, None if dt_bias is None else ddt_bias, dinitial_states)
    return (*grads, out) if recompute_output else grads
