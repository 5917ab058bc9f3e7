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
