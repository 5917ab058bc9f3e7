"""Values that come from memory: from the host's tables, from other kernels, from atomics and from floats."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from patchstack.audit import audit, holds, item_returns
from patchstack.errors import PatchstackError

WIDE = 2**26  # Row 32 starts at 2**31.


def empty(*shape, dtype=torch.int8):
    return torch.empty(shape, dtype=dtype, device="cuda")


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def verdict(function, **sizes):
    report = audit(function, **sizes)
    assert "analysis failed" not in str(report) and "does not compile" not in str(report), report
    return "error" if report.errors else "unknown" if not report.safe else "warning" if report.findings else "safe"


@triton.jit
def through_pointer(Pointers, Sizes, INDEX: tl.constexpr):
    base = tl.load(Pointers + tl.program_id(0)).to(tl.pointer_type(tl.int8))
    rows, stride = tl.load(Sizes + 2 * tl.program_id(0)), tl.load(Sizes + 2 * tl.program_id(0) + 1)
    for row in range(rows):
        tl.store(base + tl.cast(row, INDEX) * stride, 1)


def test_loaded_pointers():
    def run(sizes, index=tl.int32):
        pointers = ints([empty(4).data_ptr(), empty(4).data_ptr()], torch.int64)
        return lambda: through_pointer[(2,)](pointers, sizes, index)

    def given(*sizes):
        return verdict(lambda: run(ints(sizes))())

    assert given(32, WIDE, 10**6, 7) == "safe"  # Each size is read with its own stride.
    assert given(33, WIDE, 10**6, 7) == "error"
    assert verdict(lambda: run(empty(4, dtype=torch.int32))()) == "unknown"


@triton.jit
def by_loaded_stride(X, Strides):
    tl.store(X + tl.program_id(0) * tl.load(Strides), 1)


def test_a_loaded_stride_may_be_longer_than_any_axis():
    def run(rows):
        by_loaded_stride[(rows,)](empty(rows, 8192, 8192), empty(1, dtype=torch.int32))

    assert [verdict(run, rows=rows) for rows in (32, 33)] == ["safe", "error"]


@triton.jit
def on_marker(Labels, X, stride, TEST: tl.constexpr):
    row = tl.program_id(0)
    label = tl.load(Labels + row)
    if TEST == 0:
        is_marked = label == -100
    elif TEST == 1:
        is_marked = label + 100 == 0
    elif TEST == 2:
        is_marked = (label & 0x40000000) != 0
    elif TEST == 3:
        is_marked = tl.min(tl.load(Labels + tl.arange(0, 8)), 0) < -1
    else:
        is_marked = (label > 5) & (label > 2**30)
    tl.store(X + tl.where(is_marked, row * stride, row.to(tl.int64) * stride + label), 0)


@pytest.mark.parametrize("test", range(5))
def test_a_branch_on_a_marker_is_taken(test):
    def run(rows):
        on_marker[(rows,)](empty(rows, dtype=torch.int32), empty(rows, WIDE), WIDE, test)

    assert [verdict(run, rows=rows) for rows in (32, 33)] == ["safe", "error"]


@triton.jit
def narrow_if_short(Lengths, X, stride):
    length = tl.load(Lengths)
    if length < 32:
        for row in range(length):
            tl.store(X + row * stride, 0)


def test_a_branch_on_a_length_bounds_it():
    assert verdict(lambda: narrow_if_short[(1,)](empty(1, dtype=torch.int32), empty(99, WIDE), WIDE)) == "safe"


@triton.jit
def along_one_row(Lengths, X, batch_stride, stride):
    X += tl.program_id(0).to(tl.int64) * batch_stride
    for token in range(tl.load(Lengths + tl.program_id(0))):
        tl.store(X + token * stride, 0)


def test_a_loaded_length_ends_with_its_axis():
    def run(tokens):
        x = empty(8, tokens, 2**16)
        along_one_row[(8,)](empty(8, dtype=torch.int32), x, x.stride(0), x.stride(1))

    assert [verdict(run, tokens=tokens) for tokens in (2**15, 2**15 + 1)] == ["safe", "error"]


@triton.jit
def make_offsets(Offsets, stride):
    tl.store(Offsets + tl.program_id(0), tl.program_id(0) * stride)


@triton.jit
def scale(Source, Offsets, factor):
    tl.store(Offsets + tl.program_id(0), tl.load(Source + tl.program_id(0)) * factor)


@triton.jit
def use_offsets(X, Offsets):
    tl.store(X + tl.load(Offsets + tl.program_id(0)), 1)


def by_kernel(rows, dtype=torch.int64):
    offsets = torch.zeros(rows, dtype=dtype, device="cuda")
    make_offsets[(rows,)](offsets, WIDE)
    return offsets


def by_two_kernels(rows, source, factor):
    offsets = empty(rows, dtype=torch.int64)
    scale[(rows,)](source, offsets, factor)
    return offsets


def by_numpy(rows):
    return torch.from_numpy(np.arange(rows, dtype=np.int32) * np.int32(WIDE)).cuda().long()


OFFSETS = {
    "kernel": (by_kernel, "error"),
    "kernel, then host": (lambda rows: (by_kernel(rows, torch.int32).long() + 1).flip(0), "error"),
    "kernel, then kernel": (lambda rows: by_two_kernels(rows, by_kernel(rows), 1), "error"),
    "kernel, from data": (lambda rows: by_two_kernels(rows, empty(rows, dtype=torch.int32), WIDE), "unknown"),
    "host": (lambda rows: (torch.arange(rows, dtype=torch.int32, device="cuda") * WIDE).long(), "error"),
    "host, in place": (lambda rows: torch.arange(rows, dtype=torch.int32, device="cuda").mul_(WIDE), "error"),
    "host, by a cast": (lambda rows: (torch.arange(rows) * WIDE).int().cuda(), "error"),
    "host, by a sum": (lambda rows: ints([0] + [WIDE] * (rows - 1)).cumsum(0, dtype=torch.int32), "error"),
    "host, from data": (lambda rows: (empty(rows, dtype=torch.int32) * WIDE).long(), "unknown"),
    "numpy": (by_numpy, "unknown"),
    "too narrow": (lambda rows: empty(rows, dtype=torch.int32), "unknown"),
}


@pytest.mark.parametrize("way", OFFSETS)
def test_offsets_that_were_computed_elsewhere(way):
    make, expected = OFFSETS[way]

    def run(rows):
        use_offsets[(rows,)](empty(rows * WIDE), make(rows))

    assert [verdict(run, rows=rows) for rows in (32, 33)] == ["safe", expected]


def test_a_stored_wrap_is_blamed_where_it_happens():
    [finding] = audit(lambda: use_offsets[(33,)](empty(33, WIDE), by_kernel(33))).findings
    assert (finding.kind, finding.kernel, finding.value) == ("offset-wrap", "make_offsets", 2**31)
    assert "use_offsets loads it" in finding.message


@triton.jit
def by_ticket(Counter, X, step, stride):
    tl.store(X + tl.atomic_add(Counter, step) * stride, 1)


@pytest.mark.parametrize(("step", "stride"), [(WIDE, 1), (1, WIDE)])
def test_atomic_counters(step, stride):
    def run(programs, start):
        by_ticket[(programs,)](ints([start * step]), empty(99, WIDE), step, stride)

    assert verdict(run, programs=32, start=0) == "safe"
    assert verdict(run, programs=33, start=0) == verdict(run, programs=31, start=2) == "error"


@triton.jit
def by_float(X, scale, stride):
    tl.store(X + (tl.program_id(0) * scale).to(tl.int32).to(tl.int64) * stride, 1)


def test_floats_cast_to_offsets():
    assert verdict(lambda: by_float[(40,)](empty(40, WIDE), float(WIDE), 1)) == "unknown"
    report = audit(lambda: by_float[(80,)](empty(40, WIDE), 0.5, WIDE))
    assert report.safe
    assert "a valid index into X" in report.assumptions[0].reason


@triton.jit
def store_one(Out, value):
    tl.store(Out + 1, value)


def test_the_host_reads_what_a_kernel_wrote():
    def run():
        written, only_read = ints([0, 1]), ints([0, 7])
        store_one[(1,)](written, 40)
        use_offsets[(2,)](empty(8), only_read)
        assert only_read[1].item() == 7
        rows = written[1].item()
        use_offsets[(rows,)](empty(rows, WIDE), by_kernel(rows))

    [gap] = audit(run).not_analysed
    place = gap.subject.rpartition("tests/")[2]
    with item_returns({place: 32}):
        report = audit(run)
        assert report.safe
        assert "the host reads 32 here, as stated" in str(report)
    with item_returns({place: 33}):
        assert audit(run).errors


def test_a_kernel_that_writes_to_the_hosts_memory():
    assert verdict(lambda: store_one[(1,)](torch.zeros(2, dtype=torch.int32, pin_memory=True), 40)) == "unknown"


def test_a_stated_value_can_be_read():
    assert verdict(lambda: by_kernel(holds(empty(1, dtype=torch.int32), 32, 32).item())) == "safe"


def test_a_host_that_waits_for_a_value_is_stopped(monkeypatch):
    def run():
        while empty(1).item():
            pass

    monkeypatch.setattr("patchstack.audit.host.reads._MOST_GUESSES", 10)
    with pytest.raises(PatchstackError, match="state it with --item"):
        audit(run)


@triton.jit
def mean(Out, rows, columns):
    tl.store(Out, 1.0 / (rows * columns))


def test_a_wrap_in_data_is_a_warning():
    assert [verdict(lambda n=n: mean[(1,)](empty(1, dtype=torch.float32), n, WIDE)) for n in (31, 32)] == [
        "safe",
        "warning",
    ]
    assert [verdict(by_kernel, rows=rows) for rows in (32, 33)] == ["safe", "warning"]


@triton.jit
def on_purpose(Words, X, size, WAY: tl.constexpr):
    word, bit = tl.load(Words + tl.program_id(0)), tl.arange(0, 32)
    key = word.to(tl.uint32)
    if WAY == 0:
        tl.store(X + bit, 1, mask=(word & (1 << bit)) != 0)
    elif WAY == 1:
        tl.store(X + bit, 1, mask=(word & ~(1 << bit)) == word)
    elif WAY == 2:
        tl.store(X + bit, 1, mask=(word << bit) < 0)
    elif WAY == 3:
        tl.store(X + ((word << 24) >> 28) + 8, 1)
    elif WAY == 4:
        tl.store(Words, tl.sum((tl.load(X + bit) > 0).to(tl.int32) << bit, 0))
        tl.atomic_or(Words + bit, 1 << bit)
    elif WAY == 5:
        tl.store(X + (key * 2654435761) % size.to(tl.uint32), 1)
    elif WAY == 6:
        tl.store(X + ((key * 0x9E3779B1) >> 23), 1)
    elif WAY == 7:
        key = (key ^ (key >> 16)) * 0x85EBCA6B
        tl.store(X + (key ^ (key >> 13)) % size.to(tl.uint32), 1)
    elif WAY == 8:
        tl.store(X + (key * 2654435761).to(tl.int64) % size, 1)
    else:
        tl.store(Words + bit, tl.randint(size, bit * 2**20))


@pytest.mark.parametrize("way", range(10))
@pytest.mark.parametrize("words", [None, [5, -(2**31), 2**31 - 1]], ids=["unknown", "known"])
def test_masks_and_hashes_are_no_faults(way, words):
    def run():
        on_purpose[(3,)](ints(words) if words else empty(3, dtype=torch.int32), empty(1009), 1009, way)

    assert verdict(run) == "safe", audit(run)


@triton.jit
def unsigned_rows(X, stride, MODULO: tl.constexpr):
    offset = tl.program_id(0).to(tl.uint32) * stride
    tl.store(X + (offset % 1000 if MODULO else offset), 1)


@pytest.mark.parametrize(("stride", "modulo"), [(WIDE + 1, False), (WIDE, True)])
def test_an_unsigned_offset_is_no_hash(stride, modulo):
    def run(rows):
        unsigned_rows[(rows,)](empty(rows, stride), stride, modulo)

    assert [verdict(run, rows=rows) for rows in (64, 65)] == ["safe", "error"]


@triton.jit
def in_sequence(Starts, X, stride):
    start = tl.load(Starts + tl.program_id(0))
    X += start.to(tl.int64) * stride
    for token in range(tl.load(Starts + tl.program_id(0) + 1) - start):
        tl.store(X + token * stride, 1)


def test_known_boundaries_bound_the_lengths():
    def run(longest):
        starts = ints([0, *range(1, 300), longest, 0, 5]).clamp(max=longest).cumsum(0).int()
        in_sequence[(302,)](starts, empty(int(starts[-1]), WIDE), WIDE)

    assert [verdict(run, longest=longest) for longest in (32, 33)] == ["safe", "error"]


@triton.jit
def by_slot(Slots, X, stride, INDEX: tl.constexpr):
    tl.store(X + tl.load(Slots).to(INDEX) * stride, 1)


def test_only_assumptions_that_matter_are_listed():
    def assumed(index):
        report = audit(lambda: by_slot[(1,)](empty(1, dtype=torch.int32), empty(20, WIDE), WIDE, index))
        return [str(remark) for remark in report.assumptions]

    assert assumed(tl.int32) == ["by_slot, Slots: it is a valid index into X, in 0..20"]
    assert assumed(tl.int64) == []


@triton.jit
def sorted_lanes(Keys, X, N: tl.constexpr):
    lane = tl.arange(0, N)
    pairs = tl.sort((tl.load(Keys + lane).to(tl.uint32) << 16) | lane.to(tl.uint32), 0)
    tl.store(X + (pairs & 0xFFFF), 1)


def test_a_sort_is_answered():
    assert verdict(lambda: sorted_lanes[(1,)](empty(64, dtype=torch.int32), empty(64), 64)) == "safe"
