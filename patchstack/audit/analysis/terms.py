"""Integer expressions over program ids, lanes, loop counters and loaded values, each with its range.

Arithmetic here is exact. Two's complement agrees with it through any chain of +, - and *, so a fixed width matters
only where a value is read: compared, divided, extended or added to a pointer. There `wrap` is applied, unless the
range shows that it changes nothing. A term is what the machine computes, and `ideal(term)` is the same term without
its wraps: what the author meant. Truth values are 0 and 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from patchstack.audit.ir import Site

# Flags, which a term inherits from its arguments. Each loop takes further bits for what varies in it.
WRAPS = 1  # It may differ from its ideal.
LOADED = 2  # It depends on what a tensor holds.
INEXACT = 4  # It depends on a value of which only bounds are known.
POINTER = 8  # It is an address. A tensor's own pointer counts as 0, but is never simplified away.
FOREIGN = 16  # It depends on integer arithmetic outside the IR, which may itself have wrapped.
ASSUMED = 32  # Its range rests on what loaded values are assumed to be, so it is never simplified away.
HASHED = 64  # It depends on unsigned arithmetic that is taken to overflow on purpose.
FIRST_FREE_FLAG = 128

UNBOUNDED = 1 << 80


class Term:
    __slots__ = ("args", "fact", "flags", "hi", "label", "lo", "meant", "op", "site")
    flags: int

    def __init__(self, op: str, args: tuple[Term, ...], lo: int, hi: int, flags: int = 0, label: object = None) -> None:
        for arg in args:
            flags |= arg.flags
        self.op, self.args, self.lo, self.hi, self.flags, self.label = op, args, lo, hi, flags, label
        self.site: Site | None = None  # The line that computes it.
        self.fact: Term | None = None  # For a variable: a condition that always holds of it.
        self.meant: Term | None = None

    def equals(self, value: int) -> bool:
        """Whether it is `value` everywhere, both on the machine and ideally."""
        return self.lo == value == self.hi and not self.flags & (WRAPS | POINTER | ASSUMED)

    def __add__(self, other: Term) -> Term:
        if self.equals(0) or other.equals(0):
            return other if self.equals(0) else self
        return _make("+", (self, other), self.lo + other.lo, self.hi + other.hi)

    def __sub__(self, other: Term) -> Term:
        return self if other.equals(0) else _make("-", (self, other), self.lo - other.hi, self.hi - other.lo)

    def __mul__(self, other: Term) -> Term:
        if self.equals(0) or other.equals(0):
            return ZERO
        if self.equals(1) or other.equals(1):
            return other if self.equals(1) else self
        corners = self.lo * other.lo, self.lo * other.hi, self.hi * other.lo, self.hi * other.hi
        return _make("*", (self, other), min(corners), max(corners))

    def __and__(self, other: Term) -> Term:
        return select(self, other, ZERO)

    def __or__(self, other: Term) -> Term:
        return select(self, ONE, other)

    def __invert__(self) -> Term:
        return select(self, ZERO, ONE)


@lru_cache(maxsize=4096)
def constant(value: int) -> Term:
    return Term("constant", (), value, value)


ZERO, ONE = constant(0), constant(1)


def variable(lo: int, hi: int, flags: int = 0, label: object = None) -> Term:
    return constant(lo) if lo == hi else Term("variable", (), lo, hi, flags, label)


def opaque(lo: int, hi: int, args: tuple[Term, ...], flags: int = 0) -> Term:
    """Some function of `args`, of which only the bounds are known."""
    return Term("opaque", args, lo, hi, flags | INEXACT, label=object())


def _make(op: str, args: tuple[Term, ...], lo: int, hi: int) -> Term:
    term = Term(op, args, lo, hi)
    # A large constant keeps its history, so that the line which made it can be named.
    return constant(lo) if lo == hi and abs(lo) < 1 << 31 and term.equals(lo) else term


def floor_divide(a: Term, b: Term) -> Term:
    """`b` is positive."""
    corners = [x // max(y, 1) for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
    return a if b.equals(1) else _make("div", (a, b), min(corners), max(corners))


def modulo(a: Term, b: Term) -> Term:
    """`b` is positive, and the result is not negative."""
    if b.lo == b.hi > 0 and a.lo // b.lo == a.hi // b.lo:
        return _make("mod", (a, b), a.lo % b.lo, a.hi % b.lo)
    return _make("mod", (a, b), 0, max(min(a.hi, b.hi - 1) if a.lo >= 0 else b.hi - 1, 0))


def divide(a: Term, b: Term) -> Term:
    """Division as in C, towards zero."""
    return _with_sign(_with_sign(floor_divide(absolute(a), absolute(b)), a), b)


def remainder(a: Term, b: Term) -> Term:
    return _with_sign(modulo(absolute(a), absolute(b)), a)


def _with_sign(value: Term, sign: Term) -> Term:
    return value if sign.lo >= 0 and not sign.flags & WRAPS else select(less(sign, ZERO), ZERO - value, value)


def absolute(a: Term) -> Term:
    return a if a.lo >= 0 and not a.flags & WRAPS else _make("abs", (a,), max(a.lo, -a.hi, 0), max(a.hi, -a.lo))


def minimum(a: Term, b: Term) -> Term:
    return _make("min", (a, b), min(a.lo, b.lo), min(a.hi, b.hi))


def maximum(a: Term, b: Term) -> Term:
    return _make("max", (a, b), max(a.lo, b.lo), max(a.hi, b.hi))


def less(a: Term, b: Term) -> Term:
    return _make("<", (a, b), int(a.hi < b.lo), int(a.lo < b.hi))


def equal(a: Term, b: Term) -> Term:
    if a is b:
        return ONE
    return _make("=", (a, b), int(a.lo == a.hi == b.lo == b.hi), int(a.lo <= b.hi and b.lo <= a.hi))


def within(a: Term, lo: int, hi: int) -> Term:
    return less(constant(lo - 1), a) & less(a, constant(hi + 1))


def select(condition: Term, a: Term, b: Term) -> Term:
    if a is b or condition.equals(1):
        return a
    if condition.equals(0):
        return b
    if a is ONE and b is ZERO:
        return condition
    taken = [a] * condition.hi + [b] * (1 - condition.lo)
    return _make("select", (condition, a, b), min(term.lo for term in taken), max(term.hi for term in taken))


def truncated(a: Term) -> Term:
    """`a` in a narrower type: the same number, but from here on it has less room."""
    return _make("truncated", (a,), a.lo, a.hi)


def wrap(a: Term, least: Term, count: Term) -> Term:
    """`a` as held by a type of `count` values, from `least` up."""
    first, last = least.lo, least.lo + count.lo - 1
    if first <= a.lo and a.hi <= last:
        return a
    turns = (a.lo - first) // count.lo
    if turns == (a.hi - first) // count.lo:
        first, last = a.lo - turns * count.lo, a.hi - turns * count.lo
    return Term("wrap", (a, least, count), first, last, WRAPS)


def low_bits(a: Term, least: Term, count: Term) -> Term:
    """As `wrap`, where the author wants the bits that remain and not the number."""
    held = wrap(a, least, count)
    return a if held is a else Term("low bits", held.args, held.lo, held.hi)


def signed(a: Term, bits: int) -> Term:
    if bits == 1:
        return ZERO - a
    return a if bits >= 64 else wrap(a, constant(-1 << bits - 1), constant(1 << bits))


def unsigned(a: Term, bits: int) -> Term:
    """Reading a negative number as unsigned is taken to be meant: the IR prints large constants that way."""
    least, count = -1 << bits - 1, constant(1 << bits)
    if a.lo < 0:
        if least <= a.lo and a.hi < count.lo:
            return modulo(a, count)
        a = select(within(a, least, -1), a + count, a)
    return a if bits >= 64 else wrap(a, ZERO, count)


def hashed(a: Term) -> Term:
    """`a`, with a mark that lets the report say that its overflow was taken to be meant."""
    return Term("hash", (a,), a.lo, a.hi, HASHED)


_BUILD: dict[str, Callable[..., Term]] = {
    "+": Term.__add__,
    "-": Term.__sub__,
    "*": Term.__mul__,
    "div": floor_divide,
    "mod": modulo,
    "abs": absolute,
    "min": minimum,
    "max": maximum,
    "<": less,
    "=": equal,
    "select": select,
    "truncated": truncated,
    "wrap": wrap,
    "low bits": low_bits,
    "hash": hashed,
}


def _rebuild(term: Term, args: tuple[Term, ...]) -> Term:
    if args == term.args:
        return term
    if term.op == "opaque":
        return Term("opaque", args, term.lo, term.hi, term.flags & ~WRAPS, term.label)
    return located(_BUILD[term.op](*args), term.site)


def located(term: Term, site: Site | None) -> Term:
    if term.args and term.site is None:
        term.site = site
    return term


def ideal(term: Term) -> Term:
    if not term.flags & WRAPS:
        return term
    if term.meant is None:
        args = tuple([ideal(arg) for arg in term.args])
        term.meant = args[0] if term.op == "wrap" else _rebuild(term, args)
    return term.meant


def substitute(term: Term, replacements: Mapping[Term, Term]) -> Term:
    done = dict(replacements)
    for part in parts(term):
        if part not in done:
            done[part] = _rebuild(part, tuple([done[arg] for arg in part.args]))
    return done[term]


def without_pointers(address: Term) -> Term:
    return substitute(address, {part: ZERO for part in parts(address, having=POINTER) if part.op == "pointer"})


def parts(*terms: Term, having: int = 0) -> Iterator[Term]:
    """Every subterm once, arguments first; with `having`, only those that have one of those flags."""
    seen = set()
    stack = [(term, False) for term in terms]
    while stack:
        term, expanded = stack.pop()
        if expanded:
            yield term
        elif term not in seen and (not having or term.flags & having):
            seen.add(term)
            stack.append((term, True))
            stack.extend([(arg, False) for arg in term.args])
