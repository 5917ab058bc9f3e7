"""One kernel for each thing that the analysis must follow, each audited on both sides of its edge."""

import pytest
import torch
import triton
import triton.language as tl
from packaging.version import Version
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from patchstack.audit import audit, find, holds

WIDE = 2**20  # So 2,048 rows fit in 32 bits.


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def over_rows(kernel, rows, grid=None, *extra):
    return audit(lambda: kernel[grid or (rows,)](meta(rows, WIDE), rows, WIDE, *extra))


@triton.jit
def by_program(X, rows, stride):
    X += tl.program_id(0) * stride  # wraps
    tl.store(X + tl.arange(0, 16), 0.0)


@triton.jit
def cast_too_late(X, rows, stride):
    tl.store(X + (tl.program_id(0) * stride).to(tl.int64), 0.0)  # wraps


@triton.jit
def cast_back(X, rows, stride):
    offset = tl.program_id(0).to(tl.int64) * stride
    offset = offset.to(tl.int32)  # wraps
    tl.store(X + offset, 0.0)


@triton.jit
def by_constants(X, rows, stride):
    tl.store(X + tl.program_id(0) * 1024 * 1024, 0.0)  # wraps


@triton.jit
def with_hints(X, rows, stride):
    row = tl.multiple_of(tl.program_id(0), 1) + tl.multiple_of(tl.full([], 0, tl.int32), 16)
    tl.assume(stride > 0)
    tl.debug_barrier()
    tl.store(X + tl.max_contiguous(row * stride + tl.arange(0, 16), 16), 0.0)  # wraps


@triton.jit
def by_shift(X, rows, stride):
    tl.atomic_add(X + ((tl.program_id(0) << 20) | 3), 1.0)  # wraps


@triton.jit
def by_size(X, rows, stride):
    tl.store(X + (rows - 1) * stride, 0.0)  # wraps


@triton.jit
def masked_tile(X, rows, stride):
    row = tl.program_id(0) * 128 + tl.arange(0, 128)
    offsets = row[:, None] * stride + tl.arange(0, 4)[None, :]  # wraps
    tl.store(X + tl.trans(offsets), 0.0, mask=row[None, :] < rows)


@triton.jit
def in_mask(X, rows, stride):
    tl.store(X, 0.0, mask=tl.program_id(0) * stride >= 0)  # wraps


@triton.jit
def early_return(X, rows, stride):
    row = tl.program_id(0) * 2
    if row >= rows:
        return
    tl.store(X + row * stride, 0.0)  # wraps


@triton.jit
def row_offset(row, stride):
    if row < 0:
        return 0
    return row * stride  # wraps


@triton.jit
def in_helper(X, rows, stride):
    tl.store(X + row_offset(tl.program_id(0), stride), 0.0)


@triton.jit
def in_triton_helper(X, rows, stride):
    tl.store(X + tl.cdiv(tl.program_id(0) + (2**31 - 2049), 2) // 2**20, 0.0)


@triton.jit
def by_counter(X, rows, stride):
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        tl.store(X + row * stride, 0.0)  # wraps


@triton.jit
def by_nested_sum(X, rows, stride):
    offset = 0
    for _ in range(rows):
        tl.store(X + offset, 0.0)
        for _ in range(4):
            offset += stride // 4  # wraps


@triton.jit
def by_while(X, rows, stride):
    row = 0
    while row < rows:
        row += 1
    tl.store(X + (row - 1) * stride, 0.0)  # wraps


@triton.jit
def swizzled(X, rows, stride):
    pid = tl.program_id(0)
    group = min(rows - pid // 8 * 8, 8)
    tl.store(X + (pid // 8 * 8 + pid % group) * stride, 0.0)  # wraps


@triton.jit
def descriptor_base(X, rows, stride):
    base = X + tl.program_id(0) * stride  # wraps
    tl.make_tensor_descriptor(base, [16, 16], [16, 1], [16, 16]).store([0, 0], tl.zeros([16, 16], tl.bfloat16))


@triton.jit
def block_base(X, rows, stride):
    base = X + tl.program_id(0) * stride  # wraps
    block = tl.make_block_ptr(base, (stride,), (1,), (0,), (16,), (0,))
    for _ in range(4):
        tl.store(block, tl.load(block), boundary_check=(0,))
        block = tl.advance(block, (16,))


BLOCK_POINTERS = pytest.mark.skipif(
    Version(triton.__version__).release >= (3, 9), reason="Triton 3.9 has no block pointers"
)
WRAPPING = [by_program, cast_too_late, cast_back, by_constants, by_shift, by_size, masked_tile, in_mask, early_return]
WRAPPING += [with_hints, in_helper, by_counter, by_nested_sum, by_while, swizzled, descriptor_base]


@pytest.mark.parametrize(
    "kernel", [*WRAPPING, pytest.param(block_base, marks=BLOCK_POINTERS)], ids=lambda k: k.__name__
)
def test_the_edge_is_exact_and_the_line_is_named(kernel):
    assert over_rows(kernel, 2048).safe
    [finding] = over_rows(kernel, 2049).findings
    assert (finding.kind, finding.kernel, finding.file) == ("offset-wrap", kernel.__name__, __file__)
    assert finding.source.endswith("# wraps")
    assert finding.value == 2**31


def test_the_program_is_named():
    assert over_rows(by_program, 2049).findings[0].program_id == (2048, 0, 0)


def test_a_wrap_inside_tritons_own_helper_is_put_on_the_callers_line():
    [finding] = over_rows(in_triton_helper, 2049).findings
    assert "tl.cdiv" in finding.source


@triton.jit
def widened(X, rows, stride):
    tl.store(X + tl.program_id(0).to(tl.int64) * stride, 0.0)


@triton.jit
def pointer_steps(X, rows, stride):
    for _ in range(rows):
        tl.store(X, 0.0)
        X += stride


@triton.jit
def cancels(X, rows, stride):
    row = tl.program_id(0)
    tl.store(X + ((row + 1) * stride - row * stride), 0.0)


@triton.jit
def only_data(X, rows, stride):
    row = tl.program_id(0)
    tl.store(X + row, tl.rand(7, row * stride) + row * stride)


@triton.jit
def hashed(X, rows, stride):
    tl.store(X + ((tl.program_id(0) * 1_000_003) & 1023), 0.0)


@triton.jit
def not_selected(X, rows, stride):
    row = tl.program_id(0)
    tl.store(X + tl.where(row < 100, row * stride, 0), 0.0)


@triton.jit
def binary_search(X, rows, stride):
    left, right = 0, rows
    while left < right:
        middle = (left + right) // 2
        if tl.load(X + middle) > 0:
            left = middle + 1
        else:
            right = middle
    tl.store(X + left * 16, 0.0)


@triton.jit
def reduced(X, rows, stride):
    values = tl.load(X + tl.arange(0, 64))
    tl.store(X + tl.argmax(values, 0) * stride + tl.cumsum((values > 0).to(tl.int32), 0), 0.0)


@pytest.mark.parametrize(
    "kernel",
    [widened, pointer_steps, cancels, only_data, hashed, not_selected, binary_search, reduced],
    ids=lambda kernel: kernel.__name__,
)
def test_harmless_code_is_safe_at_any_size(kernel):
    report = over_rows(kernel, 10**6)
    assert report.safe, report


@triton.jit
def counter_overshoots(X, n):
    for start in range(0, n, 1024):
        tl.store(X + start, 0.0)


def test_a_loop_counter_that_wraps_on_its_last_step():
    assert find(lambda n: counter_overshoots[(1,)](meta(n), n), "n", 2**30, 2**31 - 1).first_bad == 2**31 - 1023


@triton.jit
def by_descriptor(descriptor, stride):
    descriptor.store([tl.program_id(0) * stride, 0], descriptor.load([0, 0]))


def test_a_descriptor_from_the_host():
    def run(programs):
        by_descriptor[(programs,)](TensorDescriptor.from_tensor(meta(4096, 16), [16, 16]), WIDE)

    assert audit(run, programs=4096).errors == []  # Past the tensor's end either way, so nothing is touched.
    assert audit(run, programs=4097).errors  # This one wraps round to row 0.


@triton.jit
def doubling(X, rows, stride):
    offset = 1
    for step in range(rows):
        tl.store(X + offset, 0.0)
        offset *= tl.where(step < 70, 1, 3)  # Later than the steps that are taken one by one.


@triton.jit
def by_assembly(X, rows, stride):
    row = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, True, 1)
    tl.store(X + row * stride, 0.0)


@triton.jit
def product_in_assembly(X, rows, stride):
    operands = [tl.program_id(0), stride]
    tl.store(X + tl.inline_asm_elementwise("mul.lo.s32 $0, $1, $2;", "=r,r,r", operands, tl.int32, True, 1), 0.0)


@triton.jit
def product_in_libdevice(X, rows, stride):
    tl.store(X + libdevice.mul24(tl.program_id(0), stride), 0.0)


@triton.jit
def prefetch(X, rows, stride):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [X], tl.int32, False, 1)


@triton.jit
def broken(X, rows, stride):
    tl.store(X + tl.arange(0, 3), 0.0)


@pytest.mark.parametrize(
    "kernel",
    [doubling, by_assembly, product_in_assembly, product_in_libdevice, prefetch, broken],
    ids=lambda kernel: kernel.__name__,
)
def test_what_cannot_be_followed_is_neither_reported_nor_safe(kernel):
    report = over_rows(kernel, 100)
    assert not report.findings
    assert not report.safe
    assert kernel.__name__ in report.not_analysed[0].subject


@pytest.mark.parametrize(("fits", "axis"), [((2**31 - 1, 1, 1), 0), ((1, 65535, 1), 1), ((1, 1, 65535), 2)])
def test_grid_limits(fits, axis):
    assert over_rows(pointer_steps, 2, fits).safe
    [finding] = over_rows(pointer_steps, 2, tuple(size + (size > 1) for size in fits)).findings
    assert (finding.kind, finding.value, finding.file) == ("grid-limit", fits[axis] + 1, __file__)
    assert "kernel[grid" in finding.source


@triton.jit
def by_slot(Cache, Slots, stride, WIDEN: tl.constexpr):
    slot = tl.load(Slots + tl.program_id(0))
    if slot == -1:
        return
    tl.store(Cache + (slot.to(tl.int64) if WIDEN else slot) * stride + tl.arange(0, 16), 0.0)


def test_a_loaded_index_is_bounded_by_what_it_indexes():
    def run(slots, widen=0):
        # Zeros on `meta` stand for any slots.
        by_slot[(4,)](meta(slots, WIDE), torch.zeros(4, dtype=torch.int32, device="meta"), WIDE, widen)

    report = find(run, "slots", 1000, 10_000)
    assert report.first_bad == 2049
    assert "Slots gave 2,048" in report.findings[0].message
    assert report.assumptions[0].subject == "by_slot, Slots"
    assert audit(run, slots=10**6, widen=1).safe


def test_a_stated_range_replaces_that_bound():
    def run(top):
        slots = holds(meta(8, dtype=torch.int64), 0, top)[:4].to(torch.int32)
        by_slot[(4,)](meta(10_000, WIDE), slots, WIDE, False)

    assert audit(run, top=2047).safe
    assert not audit(run, top=2047).assumptions
    assert audit(run, top=2048).errors


@triton.jit
def packed(X, Starts, stride, INDEX: tl.constexpr):
    start, end = tl.load(Starts + tl.program_id(0)), tl.load(Starts + tl.program_id(0) + 1)
    for block in range(tl.cdiv(end - start, 64)):
        row = block * 64 + tl.arange(0, 64)
        tl.store(X + (start + row).to(INDEX) * stride, 0.0, mask=row < end - start)


@triton.jit
def by_label(X, Labels, stride):
    row = tl.program_id(0)
    tl.store(X + row.to(tl.int64) * stride + tl.load(Labels + row).to(tl.int32), 0.0)


def test_packed_sequences_and_labels():
    def run(rows, index=tl.int32):
        packed[(8,)](meta(rows, WIDE), meta(9, dtype=torch.int32), WIDE, index)
        by_label[(rows,)](meta(rows, WIDE), meta(rows, dtype=torch.int64), WIDE)

    assert audit(run, rows=2048).safe
    assert [finding.kernel for finding in audit(run, rows=2049).findings] == ["packed"]
    assert audit(lambda: run(10**6, tl.int64)).safe


@triton.jit
def from_start(X, Starts, stride):
    start, end = tl.load(Starts), tl.load(Starts + 1)
    for row in range(end - start):
        tl.store(X + start.to(tl.int64) * stride + row * stride, 0.0)


def test_a_start_of_minus_one_does_not_lengthen_a_sequence():
    def run(rows):
        from_start[(1,)](meta(rows, WIDE), meta(2, dtype=torch.int32), WIDE)

    assert audit(run, rows=2048).safe
    assert audit(run, rows=2049).errors


@triton.jit
def over_splits(Partials, Lengths, stride):
    for split in range(tl.cdiv(tl.load(Lengths), 512)):
        tl.store(Partials + split * stride, 0.0)


def test_a_loaded_length_reaches_the_end_of_what_it_counts():
    def run(splits):
        over_splits[(1,)](meta(splits, 1024, 1024), meta(1, dtype=torch.int32), WIDE)

    assert audit(run, splits=2048).safe
    assert audit(run, splits=2049).errors


@triton.jit
def column_sum(X, Out, rows, MEAN: tl.constexpr):
    total = tl.zeros([16], tl.float32)
    for row in range(rows):
        total += tl.load(X + row * 16 + tl.arange(0, 16))
    tl.store(Out + tl.arange(0, 16), total * (1.0 / rows) if MEAN else total)


@triton.jit
def product(X, Out, steps, SOFTMAX: tl.constexpr):
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros([16, 16], tl.float32)
    for step in range(steps):
        a = tl.load(X + step * 256 + tile)
        left = tl.exp(a - tl.max(a, 1)[:, None]).to(tl.float16) if SOFTMAX else a
        total = tl.dot(left, a, total)
    tl.store(Out + tile, total)


@triton.jit
def recurrence(X, Out, steps, SCALED: tl.constexpr):
    state = tl.zeros([16], tl.float32)
    for step in range(steps):
        state = tl.exp(tl.load(X + step).to(tl.float32)) * state + tl.load(X + step * 16 + tl.arange(0, 16))
        tl.store(Out + step * 16 + tl.arange(0, 16), state * tl.load(X) if SCALED else state)


@pytest.mark.parametrize(
    ("kernel", "flag", "dtype", "magnitudes"),
    [
        (column_sum, False, torch.float16, [65504 / 8]),
        (column_sum, True, torch.float16, []),
        (column_sum, False, torch.float32, []),
        (product, True, torch.float16, [65504 / 128]),
        (product, False, torch.float16, []),
        (recurrence, False, torch.float16, [None]),
        (recurrence, True, torch.float16, []),
    ],
)
def test_narrowing(kernel, flag, dtype, magnitudes):
    report = audit(lambda: kernel[(1,)](meta(2048, dtype=torch.float16), meta(256, dtype=dtype), 8, flag))
    assert [finding.magnitude for finding in report.findings] == magnitudes
    assert report.safe
