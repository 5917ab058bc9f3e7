"""Ranges, the solver and whole audits, held against concrete execution of random programs."""

import itertools
import operator
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from patchstack.audit import audit
from patchstack.audit.analysis import terms
from patchstack.audit.analysis.arithmetic import RULES
from patchstack.audit.analysis.solver import solve
from patchstack.audit.ir import Op
from patchstack.audit.target import load_module


def divide(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def int8(value):
    return (value + 128) % 256 - 128


# The IR's operations on 8-bit operands, where overflow is common and every input can be tried.
CONCRETE = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": divide,
    "remsi": lambda a, b: a - divide(a, b) * b,
    "divui": lambda a, b: (a % 256) // (b % 256),
    "remui": lambda a, b: (a % 256) % (b % 256),
    "minsi": min,
    "maxsi": max,
    "minui": lambda a, b: min(a % 256, b % 256),
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "shrui": lambda a, b: (a % 256) >> b,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "cmpi slt": operator.lt,
    "cmpi sge": operator.ge,
    "cmpi sgt": operator.gt,
    "cmpi ne": operator.ne,
    "cmpi ule": lambda a, b: a % 256 <= b % 256,
}
LEAVES = st.sampled_from(["x", "y"]) | st.integers(-128, 127) | st.sampled_from([0, 1, -1, 7, -8, 24])
EXPRESSIONS = st.recursive(LEAVES, lambda inner: st.tuples(st.sampled_from(list(CONCRETE)), inner, inner), max_leaves=6)
RANGES = st.tuples(st.integers(-128, 120), st.integers(0, 7)).map(lambda pair: range(pair[0], sum(pair) + 1))


def concrete(expression, values):
    if not isinstance(expression, tuple):
        return values.get(expression, expression)
    name, a, b = expression[0], *(concrete(operand, values) for operand in expression[1:])
    return int8(int(CONCRETE[name](a, b & 7 if name.startswith("sh") else b)))


def symbolic(expression, variables):
    if not isinstance(expression, tuple):
        return variables.get(expression) or terms.constant(expression)
    name, _, predicate = expression[0].partition(" ")
    a, b = (symbolic(operand, variables) for operand in expression[1:])
    b = terms.modulo(b, terms.constant(8)) if name.startswith("sh") else b
    return RULES[f"arith.{name}"](Op(name, [], [], predicate), 8, a, b)


@settings(max_examples=300)
@given(EXPRESSIONS, RANGES, RANGES)
def test_ranges_and_solver_agree_with_execution(expression, xs, ys):
    variables = {"x": terms.variable(xs[0], xs[-1]), "y": terms.variable(ys[0], ys[-1])}
    try:
        results = {concrete(expression, {"x": x, "y": y}) for x, y in itertools.product(xs, ys)}
    except ZeroDivisionError:
        return
    term = terms.signed(symbolic(expression, variables), 8)
    assert term.lo <= min(results) <= max(results) <= term.hi
    assert solve(terms.equal(term, terms.constant(max(results))))
    if not term.flags & terms.INEXACT:
        assert not solve(~terms.within(term, min(results), max(results)))


KERNEL = """
def kernel(X, n, a, b):
    pid = tl.program_id(0){cast}
    lane = tl.arange(0, 4)
    if pid == {skipped}:
        return
    X += {base}
    offset = {start}
    {loop}
        if {guard}:
            tl.store(X + offset + {index}, 0.0, mask={mask})
        offset += {step}
        X += {advance}
        {increment}
    tl.store(X + offset, 0.0)
"""


def random_kernel(rng):
    def term(*names):
        factor, name = rng.choice(["a", "b", "a", "3"]), rng.choice(names)
        return rng.choice([f"{name} * {factor}", f"({name} // 2) * {factor}", f"({name} * {factor}) // 4", name])

    loop, increment = rng.choice(
        [
            ("for i in range(n):", "pass"),
            ("for i in range(tl.program_id(0), n, 2):", "pass"),
            ("for i in range(n, 0, -1):", "pass"),
            ("i = tl.program_id(0)\n    while i < n:", "i += 1"),
        ]
    )
    return KERNEL.format(
        cast=rng.choice(["", ".to(tl.int64)"]),
        skipped=rng.randrange(5),
        base=term("pid"),
        start=term("pid"),
        loop=loop,
        increment=increment,
        guard=rng.choice(["i < n", "i % 2 == 0", "i + pid < n"]),
        index=f"({term('lane', '(lane + i)', '(n - lane)')} {rng.choice('+-')} {term('i', 'pid')})",
        mask=rng.choice(["lane + i < n", "lane < pid", f"{term('lane')} < b"]),
        step=rng.choice(["1", "b", "2"]),
        advance=term("n"),
    )


def stores(source, programs, arguments, narrow):
    """What each store touches when numpy runs the source, with `narrow` for Triton's int32."""
    touched = []

    class Id(narrow):
        def to(self, dtype):
            return dtype(self)

    def store(address, _, mask=True):
        touched.append(np.where(mask, address, -(2**62)).tolist())

    for program in range(programs):
        tl = SimpleNamespace(
            program_id=lambda _, program=program: Id(program),
            arange=lambda *ends: np.arange(*ends, dtype=narrow),
            int64=np.int64,
            store=store,
        )
        scope = {"tl": tl, "range": lambda *ends: map(narrow, range(*ends))}
        exec(source, scope)
        with np.errstate(over="ignore"):
            scope["kernel"](np.int64(0), *map(narrow, arguments))
    return touched


@pytest.mark.parametrize("seed", range(25))
def test_a_wrap_is_reported_exactly_when_execution_differs(seed, tmp_path):
    rng = random.Random(seed)
    source = random_kernel(rng)
    file = tmp_path / "generated.py"
    file.write_text("import triton\nimport triton.language as tl\n@triton.jit" + source)
    kernel = load_module(file).kernel
    outcomes = set()
    for a, b in [
        (2, 2),
        *((2**31 // rng.randint(2, 12), 2**31 // rng.randint(2, 40)) for _ in range(5)),
        (2**31 - 1,) * 2,
    ]:
        programs, arguments = rng.randint(2, 5), (rng.randint(2, 6), a, b)
        differs = stores(source, programs, arguments, np.int32) != stores(source, programs, arguments, np.int64)
        report = audit(lambda p=programs, args=arguments: kernel[(p,)](torch.empty(1, device="meta"), *args))
        assert (bool(report.errors), report.not_analysed) == (differs, []), f"{source}\n{programs} {arguments}"
        outcomes.add(differs)
    assert False in outcomes


# Each passes a number from `make` to `use` by another road. A row of X is `stride` long.
ROADS = """
@triton.jit
def make(T, Rows, Counter, stride, scale):
    pid = tl.program_id(0)
    tl.store(T + pid, {made})

@triton.jit
def use(X, T, Rows, Counter, Pointers, stride, scale):
    pid = tl.program_id(0)
    base = {base}
    if {condition}:
        tl.store(base + {offset}, 1)
"""
NUMBERS = [
    "pid * stride",
    "tl.cast(pid, tl.int64) * stride",
    "tl.load(Rows + pid) * stride",
    "tl.cast(tl.load(Rows + pid), tl.int64) * stride",
    "tl.atomic_add(Counter, 1) * stride",
    "tl.atomic_add(Counter, stride)",
    "tl.cast(pid * scale, tl.int32)",
]
CONDITIONS = ["pid >= 0", "tl.load(Rows + 8 + pid) == -100", "tl.load(Rows + 8 + pid) < -1", "tl.load(Rows + pid) > 1"]
BASES = ["X", "tl.cast(tl.load(Pointers), tl.pointer_type(tl.int8))"]


def offsets_touched(source, programs, rows, stride, narrow):
    """Runs both kernels in numpy. Each tensor gets its own stretch of one memory, and X starts at 0."""
    T, Rows, Counter, Pointers = (np.int64(number << 40) for number in range(1, 5))
    memory = {Counter: narrow(0), Pointers: np.int64(0)} | {Rows + n: narrow(row) for n, row in enumerate(rows)}
    touched = []

    def store(address, value):
        memory[address] = np.int64(value)
        touched.extend([address] if address < T else [])

    def atomic_add(address, step):
        before, memory[address] = memory[address], memory[address] + step
        return before

    def cast(value, dtype):
        limit = np.iinfo(dtype).max
        return dtype(min(int(value), limit))

    tl = SimpleNamespace(
        load=memory.get, store=store, atomic_add=atomic_add, cast=cast, pointer_type=lambda _: np.int64
    )
    vars(tl).update(int8=None, int32=narrow, int64=np.int64)
    scope = {"tl": tl, "triton": SimpleNamespace(jit=lambda function: function)}
    exec(source, scope)
    for kernel, tensors in (("make", (T, Rows, Counter)), ("use", (np.int64(0), T, Rows, Counter, Pointers))):
        memory[Counter] = narrow(0)
        for program in range(programs):
            tl.program_id = lambda _, program=program: narrow(program)
            with np.errstate(over="ignore"):
                scope[kernel](*tensors, narrow(stride), float(stride))
    return touched


@pytest.mark.parametrize("seed", range(40))
def test_loaded_values_never_make_a_wrap_safe(seed, tmp_path):
    rng = random.Random(seed)
    offset = "tl.load(T + pid)" if seed % 2 else rng.choice(NUMBERS)
    source = ROADS.format(
        made=rng.choice(NUMBERS), base=rng.choice(BASES), condition=rng.choice(CONDITIONS), offset=offset
    )
    file = tmp_path / "generated.py"
    file.write_text("import triton\nimport triton.language as tl\n" + source)
    kernels = load_module(file)

    def run(programs, rows, stride, is_known):
        def tensor(values, dtype=torch.int32):
            make = torch.tensor if is_known else lambda values, **options: torch.empty(len(values), **options)
            return make(values, dtype=dtype, device="cuda")

        x, table = torch.empty(8 * stride, dtype=torch.int8, device="cuda"), tensor([0] * 8, torch.int64)
        kernels.make[(programs,)](table, tensor(rows), tensor([0]), stride, float(stride))
        pointers = tensor([x.data_ptr()], torch.int64)
        kernels.use[(programs,)](x, table, tensor(rows), tensor([0]), pointers, stride, float(stride))

    for stride in (1000, 2**29, 2**30):
        programs, rows = rng.randint(2, 8), [*rng.sample(range(8), 8), *rng.choices([-100, 3], k=8)]
        narrow, wide = (offsets_touched(source, programs, rows, stride, type_) for type_ in (np.int32, np.int64))
        for is_known in (False, True):
            report = audit(run, programs=programs, rows=rows, stride=stride, is_known=is_known)
            case = f"{source}\n{programs=} {rows=} {stride=} {is_known=}\n{report}"
            assert "failed" not in str(report) and report.kernels == ["make", "use"], case
            assert narrow == wide or not report.safe, case
            assert stride > 1000 or not report.errors, case
