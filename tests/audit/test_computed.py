"""Indices that a kernel works out by a queue, a scan, a reduction or a search. Row 32 is the first to wrap."""

import pytest
import torch
import triton
import triton.language as tl

from patchstack.audit import audit

WIDE = 2**26


def empty(*shape, dtype=torch.int8):
    return torch.empty(shape, dtype=dtype, device="cuda")


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def verdict(function, **sizes):
    report = audit(function, **sizes)
    assert "analysis failed" not in str(report) and "does not compile" not in str(report), report
    return "error" if report.errors else "unknown" if not report.safe else "warning" if report.findings else "safe"


@triton.jit
def mark(X, row, stride, INDEX: tl.constexpr):
    tl.store(X + row.to(INDEX) * stride, 1)


@triton.jit
def queue(X, Counter, rows, stride, INDEX: tl.constexpr):
    row = tl.atomic_add(Counter, 1)
    while row < rows:
        mark(X, row, stride, INDEX)
        row = tl.atomic_add(Counter, 1)


@triton.jit
def queue_after_own_row(X, Counter, rows, stride, INDEX: tl.constexpr):
    row = tl.program_id(0)
    while row < rows:
        mark(X, row, stride, INDEX)
        row = tl.num_programs(0) + tl.atomic_add(Counter, 1)


@triton.jit
def queue_of_pairs(X, Counter, rows, stride, INDEX: tl.constexpr):
    busy = True
    while busy:
        first = tl.atomic_add(Counter, 2)
        row = first + tl.arange(0, 2)
        tl.store(X + row.to(INDEX) * stride, 1, mask=row < rows)
        busy = first < rows


@triton.jit
def scanned(X, Lengths, rows, stride, INDEX: tl.constexpr):
    lengths = tl.load(Lengths + tl.arange(0, 8))
    mark(X, tl.cumsum(lengths, 0) - lengths, stride, INDEX)


@triton.jit
def scanned_widely(X, Lengths, rows, stride, INDEX: tl.constexpr):
    lane = tl.arange(0, 128)
    lengths = tl.load(Lengths + lane, mask=lane < 8, other=0)
    tl.store(X + (tl.cumsum(lengths, 0) - lengths).to(INDEX) * stride, 1, mask=lane < 8)


@triton.jit
def summed(X, Lengths, rows, stride, INDEX: tl.constexpr):
    lane = tl.arange(0, 8)
    mark(X, tl.sum(tl.load(Lengths + lane, mask=lane < tl.program_id(0), other=0)), stride, INDEX)


@triton.jit
def added_up(X, Lengths, rows, stride, INDEX: tl.constexpr):
    start = 0
    for number in range(8):
        mark(X, start, stride, INDEX)
        start += tl.load(Lengths + number)


@triton.jit
def compacted(X, Data, rows, stride, INDEX: tl.constexpr):
    lane = tl.arange(0, 64)
    kept = (lane < rows) & (tl.load(Data + lane) > 0)
    tl.store(X + (tl.cumsum(kept.to(tl.int32), 0) - 1).to(INDEX) * stride, 1, mask=kept)


@triton.jit
def best(X, Data, rows, stride, INDEX: tl.constexpr):
    lane = tl.arange(0, 4096)
    mark(X, tl.argmax(tl.load(Data + lane, mask=lane < rows, other=float("-inf")), 0), stride, INDEX)


@triton.jit
def best_of_blocks(X, Data, rows, stride, INDEX: tl.constexpr):
    row, top = 0, float("-inf")
    for start in range(0, rows, 16):
        value, lane = tl.max(tl.load(Data + start + tl.arange(0, 16)), 0, return_indices=True)
        row, top = tl.where(value > top, start + lane, row), tl.maximum(value, top)
    mark(X, row, stride, INDEX)


@triton.jit
def bisected(X, Data, rows, stride, INDEX: tl.constexpr):
    left, right = 0, rows - 1
    while left < right:
        middle = (left + right) // 2
        if tl.load(Data + middle) <= tl.program_id(0):
            left = middle + 1
        else:
            right = middle
    mark(X, left, stride, INDEX)


@triton.jit
def bisected_by_bits(X, Data, rows, stride, INDEX: tl.constexpr):
    row, step = 0, 512
    for _ in range(10):
        is_past = (row + step < rows) & (tl.load(Data + row + step, mask=row + step < rows) <= tl.program_id(0))
        row, step = tl.where(is_past, row + step, row), step // 2
    mark(X, row, stride, INDEX)


def lengths(rows):
    """The last of eight sequences starts at the last row."""
    return ints([5, 3, 7, 2, 4, 6, rows - 28, 1])


GIVEN = {
    "counter": (lambda _: ints([0]), [queue, queue_after_own_row, queue_of_pairs]),
    "known": (lengths, [scanned, scanned_widely, summed, added_up]),
    "unknown": (lambda _: empty(64, dtype=torch.int32), [scanned, summed, added_up, bisected]),
    "floats": (lambda _: empty(64, dtype=torch.float32), [compacted, best, best_of_blocks, bisected, bisected_by_bits]),
    "boundaries": (lambda rows: ints([0, *range(2, 2 * rows, 2)]), [bisected]),
}


@pytest.mark.parametrize(
    ("data", "kernel"),
    [pytest.param(make, k, id=f"{k.__name__}, {name}") for name, (make, kernels) in GIVEN.items() for k in kernels],
)
def test_a_verdict_both_ways(data, kernel):
    def run(rows, index=tl.int32):
        kernel[(8,)](empty(rows, WIDE), data(rows), rows, WIDE, index)

    assert [verdict(run, rows=32), verdict(run, rows=33), verdict(run, rows=40, index=tl.int64)] == [
        "safe",
        "error",
        "safe",
    ]


@pytest.mark.parametrize(("kernel", "data"), [(scanned, lengths), (added_up, lengths), (queue, lambda _: ints([0]))])
def test_a_larger_tensor_is_no_error_if_the_index_cannot_reach_its_end(kernel, data):
    assert verdict(lambda: kernel[(8,)](empty(99, WIDE), data(32), 32, WIDE, tl.int32)) == "safe"


@pytest.mark.parametrize("kernel", [compacted, bisected, bisected_by_bits, best])
def test_nor_if_the_data_cannot_take_it_there(kernel):
    found = verdict(lambda: kernel[(8,)](empty(99, WIDE), empty(64, dtype=torch.float32), 32, WIDE, tl.int32))
    assert found == ("unknown" if kernel is best else "safe")  # Floats are not followed: a masked lane might win.


@pytest.mark.parametrize("kernel", [queue, bisected, best])
def test_at_a_models_sizes(kernel):
    def run(rows):
        data = ints([0]) if kernel is queue else empty(rows, dtype=torch.float32)
        stride = 2**20 if kernel is best else 2**13
        kernel[(132,)](empty(rows, stride), data, rows, stride, tl.int32)

    edge = 2**11 if kernel is best else 2**18
    assert [verdict(run, rows=rows) for rows in (edge, edge + 1000)] == ["safe", "error"]


@triton.jit
def count_experts(Ids, Counts, Copy):
    expert = tl.load(Ids + tl.program_id(0))
    tl.atomic_add(Counts + expert, 1)
    tl.store(Copy + tl.program_id(0), expert)


@triton.jit
def order_by_expert(Ids, Order):
    lane = tl.arange(0, 4)
    key = tl.load(Ids + tl.program_id(0) * 4 + lane) * 65536 + lane
    tl.store(Order + tl.program_id(0) * 4 + lane, lane, mask=key > tl.program_id(0))


@pytest.mark.parametrize(
    ("first", "expected"), [("ids", "safe"), ("a copy", "safe"), ("a cast", "safe"), ("", "unknown")]
)
def test_an_error_never_rests_on_a_guessed_length(first, expected):
    def run():
        ids, copy, order = (empty(2**20, dtype=torch.int32) for _ in range(3))
        if first:
            count_experts[(2**20,)](ids, empty(256, dtype=torch.int32), copy)
        order_by_expert[(2**18,)]({"a copy": copy, "a cast": ids.long().int()}.get(first, ids), order)

    assert verdict(run) == expected


def test_what_was_learnt_of_a_tensor_ends_when_it_changes():
    def run():
        ids = empty(2**20, dtype=torch.int32)
        count_experts[(2**20,)](ids, empty(256, dtype=torch.int32), torch.empty_like(ids))
        order_by_expert[(2**18,)](ids.mul_(1000), torch.empty_like(ids))

    assert verdict(run) == "unknown"


@triton.jit
def as_data(Out, stride, WAY: tl.constexpr):
    row, value = tl.program_id(0), 0.0
    if WAY == "where":
        value = tl.where(row * stride < 5, 1.0, 0.0)
    elif WAY == "factor":
        value = (row * stride < 5).to(tl.float32)
    elif WAY == "branch":
        if row * stride < 5:
            value = 1.0
    elif WAY == "loop":
        for _ in range(row * stride // 2**20):
            value += 1.0
    elif WAY == "rand":
        value = tl.rand(7, row * stride)
    elif WAY == "randn":
        value = tl.randn(stride, row * stride)
    tl.store(Out + row, value)


@pytest.mark.parametrize("stride", [WIDE, WIDE + 1])
@pytest.mark.parametrize("way", ["where", "factor", "branch", "loop", "rand", "randn"])
def test_a_wrap_that_only_chooses_floats_is_a_warning(way, stride):
    def run(rows):
        as_data[(rows,)](empty(rows, dtype=torch.float32), stride, way)

    edge = 64 if way.startswith("rand") else 32  # A generator's offsets stay distinct up to 2**32.
    assert [verdict(run, rows=rows) for rows in (edge, edge + 1)] == ["safe", "warning"]


@triton.jit
def by_slot(X, Slots, stride):
    tl.store(X + tl.load(Slots + tl.program_id(0)) * stride, 1)


DRAWS = {
    "one": lambda: torch.randint(0, 40, (1,), device="cuda"),
    "two": lambda: torch.randint(0, 40, (2,), device="cuda").sort().values,
    "on the host": lambda: torch.randperm(40)[:1].clone().cuda(),
    "from floats": lambda: (torch.rand(1) * 40).long().cuda(),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_the_draw_does_not_decide(draw):
    def run(seed):
        torch.manual_seed(seed)
        slots = DRAWS[draw]().int()
        by_slot[(len(slots),)](empty(40, WIDE), slots, WIDE)

    assert {verdict(run, seed=seed) for seed in range(4)} == {"error"}
