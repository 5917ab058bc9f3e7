"""The term for an integer that a kernel loads: what is known of it, or else what is assumed.

A value that is not known is assumed to be *ordinary*: an index or a length, within a range that `indices` infers.
Real data also holds markers such as -1 and -100, so a comparison with a constant may go either way. Only where the
value itself goes into an address or a count is it held to be ordinary.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.terms import ASSUMED, INEXACT, LOADED, ONE, WRAPS, ZERO, Term, constant, less, select
from patchstack.audit.analysis.tiles import Context, limits
from patchstack.audit.ir import Site, Type
from patchstack.audit.launch import Buffer, Contents, Table

TICKET = "ticket"  # Labels how many atomic additions came before one.
_NEIGHBOURS = 4  # How many earlier loads of the same boundaries a load is related to.


@dataclass(frozen=True)
class Source:
    """A place where integers enter a kernel: a load, or a cast from a float."""

    site: Site
    buffer: Buffer | None
    itemsize: int
    is_float: bool = False

    @property
    def contents(self) -> Contents:
        return self.buffer.contents if self.buffer else _NOTHING

    @property
    def name(self) -> str:
        made = "cast from a float" if self.is_float else "loaded"
        return self.buffer.name if self.buffer else f"the integer {made} at line {self.site.line}"


_NOTHING = Contents()


@dataclass(frozen=True)
class Bound:
    """The most that an ordinary value can be, and what it is taken for."""

    role: Literal["index", "stride", "key", "length", "as before"]
    most: int
    likely: int | None = None  # For a length: a tighter bound, which holds where the kernel computes with it.
    target: Buffer | None = None  # What it selects from.


@dataclass(frozen=True)
class Load:
    """Labels the variable that stands for one loaded integer."""

    source: Source
    is_ordinary: Term = ONE
    bound: Bound | None = None


@dataclass(frozen=True)
class Tally:
    """What all the atomic additions of a launch can add to one element of a tensor."""

    least: int = 0
    most: int = 0
    steps: frozenset[int | None] = frozenset()  # None for one that varies.
    is_exact: bool = True  # Whether every program adds to that one element, and so reaches `most`.

    def __add__(self, other: Tally) -> Tally:
        is_exact = self.is_exact and other.is_exact
        return Tally(self.least + other.least, self.most + other.most, self.steps | other.steps, is_exact)


@dataclass
class Loads:
    """Makes the terms of one walk. With no `length`, nothing is assumed: a value may be any that its type holds."""

    length: Bound | None
    written: frozenset[str]  # The tensors that this launch writes, whose earlier values tell nothing.
    bounds: Mapping[Source, Bound] = field(default_factory=dict)
    tallies: Mapping[str, Tally] = field(default_factory=dict)
    choices: int = 64  # Up to this many entries of a table are told apart.
    used: dict[Source, str] = field(default_factory=dict)  # What each was taken to hold; "" where the user said.
    _boundaries: dict[Table, list[tuple[Term, Term]]] = field(default_factory=dict)

    def value(self, type_: Type, source: Source, address: Term | None, flags: int) -> Term:
        buffer, contents = source.buffer, source.contents
        if not buffer or buffer.name in self.written or type_.itemsize != buffer.itemsize:
            return self._unknown(type_, source, flags)
        if contents.stated:
            self.used[source] = ""
            return terms.variable(*contents.stated, flags | LOADED, Load(source))
        table = contents.table
        if not table or address is None or not self.length or is_suspect(contents):
            return self._unknown(type_, source, flags)
        offset = terms.without_pointers(terms.ideal(address)) - constant(buffer.storage[0])
        entry = terms.floor_divide(offset, constant(buffer.itemsize))
        if table.is_placeholder:
            value = self._unknown(type_, source, flags)
        elif table.longest_step:
            self.used[source] = "it holds boundaries in {:,}..{:,}".format(*table.ends)
            value = terms.variable(*table.ends, flags | LOADED, Load(source))
        else:
            self.used[source] = "it holds the values that this call gave it, which lie in {:,}..{:,}".format(
                *table.ends
            )
            return _entry(table, entry, _spacing(offset) // buffer.itemsize, self.choices, flags, Load(source))
        if table.longest_step and value.op == "variable":
            self.used[source] += f"; neighbours differ by at most {table.longest_step:,}, as in this call"
            self._relate(table, entry, value)
        return value

    def counter(self, type_: Type, source: Source, own: Tally, context: Context) -> Term:
        """What an atomic addition returns: the first value, and some of what the launch adds."""
        table, tally, flags = source.contents.table, self.tallies.get(source.name), context.flags
        if table and tally and not is_suspect(source.contents):
            self.used[source] = "it starts at the values that this call gave it, in {:,}..{:,}".format(*table.ends)
            first = terms.variable(*table.ends, flags | LOADED, Load(source))
        else:
            first = self._unknown(type_, source, flags)
            self.used[source] += ", before this launch adds to it"
        if not tally and context.rehearsal:  # How often a loop draws from it is yet to be learnt.
            tally = replace(own, most=own.most << 40, is_exact=False)
        tally = tally if tally and tally.most >= own.most else own + (tally or Tally())
        lo, hi = limits(type_)
        step, *others = tally.steps
        fits = lo <= tally.least and tally.most <= hi
        flags |= LOADED | (0 if fits or (tally.is_exact and not others) else INEXACT)
        if step and step > 0 and not others:
            return first + terms.variable(0, tally.most // step - 1, flags, TICKET) * constant(step)
        return first + terms.variable(tally.least, tally.most, flags)

    def _unknown(self, type_: Type, source: Source, flags: int) -> Term:
        lo, hi = limits(type_)
        if not self.length or type_.bits <= 8:
            self.used.setdefault(source, "")
            return terms.variable(lo, hi, flags | LOADED, Load(source))
        bound = self.bounds.get(source, self.length)
        seen = max(source.contents.greatest, source.contents.table.ends[1] if source.contents.table else 0)
        if bound.likely and source.contents.most is not None and not is_suspect(source.contents):
            bound = Bound("as before", max(source.contents.most, seen))
        elif bound.likely:
            bound = replace(bound, most=max(bound.most, seen), likely=max(bound.likely, seen))
        most = max(min(hi, bound.most), 1)
        self.used[source] = _assumption(bound, most)
        flags |= LOADED | ASSUMED | (INEXACT if bound.role == "key" else 0)
        return terms.variable(0, most, flags, Load(source, terms.variable(0, 1, flags & ~INEXACT), bound))

    def _relate(self, table: Table, entry: Term, value: Term) -> None:
        earlier = self._boundaries.setdefault(table, [])
        step, last, fact = constant(table.longest_step or 0), len(table.values) - 1, ONE
        for other_entry, other in earlier[-_NEIGHBOURS:]:
            related = ONE
            for distance, rise in ((entry - other_entry, value - other), (other_entry - entry, other - value)):
                related &= less(distance, ZERO) | (~less(rise, ZERO) & ~less(distance * step, rise))
            fact &= related | ~(terms.within(entry, 0, last) & terms.within(other_entry, 0, last))
        value.fact = fact
        earlier.append((entry, value))


def is_suspect(contents: Contents) -> bool:
    """Whether the values have wrapped, or are so far below zero that they look it."""
    return bool(contents.wrapped or (contents.table and contents.table.ends[0] < -(1 << 24)))


def _assumption(bound: Bound, most: int) -> str:
    target = bound.target.name if bound.target else "a tensor"
    role = {
        "index": f"a valid index into {target}",
        "stride": f"a valid size or stride of {target}",
        "as before": "what an earlier kernel stored there or used as an index",
    }.get(bound.role, f"a {bound.role}")
    text = f"it is {role}, in 0..{most:,}"
    if bound.likely:
        if bound.likely < most:
            text += f" (at most {bound.likely:,} where the kernel computes with it)"
        text += ", and takes no access past the end of an axis"
    return text


def _entry(table: Table, entry: Term, spacing: int, choices: int, flags: int, label: Load) -> Term:
    """The table's value at `entry`, which moves in multiples of `spacing`."""
    first = entry.lo if entry.lo >= 0 else entry.lo % max(spacing, 1)
    places = range(first, min(entry.hi + 1, len(table.values)), max(spacing, 1))
    reached = table.values[places.start : places.stop : places.step] or table.values
    if not places or len(places) > choices or entry.flags & (LOADED | INEXACT):
        return terms.variable(min(reached), max(reached), flags | LOADED, label)
    value = constant(reached[-1])
    for held, run in groupby(reversed(places), key=table.values.__getitem__):
        value = select(less(entry, constant(next(run) + 1)), constant(held), value)
    return value


def _spacing(term: Term) -> int:
    """A number that divides the difference between any two values of `term`."""
    if term.lo == term.hi:
        return 0
    if term.op in ("+", "-"):
        return math.gcd(*map(_spacing, term.args))
    if term.op == "*":
        for factor, other in (term.args, term.args[::-1]):
            if factor.lo == factor.hi:
                return abs(factor.lo) * _spacing(other)
    return 1


def loads_in(*roots: Term) -> list[tuple[Term, Load]]:
    return [(part, part.label) for part in terms.parts(*roots, having=LOADED) if isinstance(part.label, Load)]


def allowing_markers(comparison: Term, a: Term, b: Term) -> Term:
    """The comparison of `a` with `b`, which may also go either way if it can be a test for a marker."""
    if not (a.flags | b.flags) & ASSUMED or not any(term.lo == term.hi for term in (a, b, comparison)):
        return comparison
    are_ordinary = ONE
    for _, load in loads_in(a, b):
        are_ordinary &= load.is_ordinary
    return select(are_ordinary, comparison, terms.variable(0, 1, are_ordinary.flags))


def without_markers(term: Term, but_varying: int) -> Term:
    """`term` where every loaded value is ordinary, but for those with one of the given flags."""
    ordinary = {load.is_ordinary: ONE for part, load in loads_in(term) if not part.flags & but_varying}
    return terms.substitute(term, ordinary) if term.flags & ASSUMED else term


def ordinary_where_used(*roots: Term) -> Term:
    """That no marker goes into the value of any of `roots`. One may well decide which way a choice goes."""
    reached = dict.fromkeys(roots, ONE)
    condition = ONE
    for part in reversed(list(terms.parts(*roots, having=ASSUMED))):
        here = reached[part]
        if isinstance(part.label, Load):
            condition &= ~here | part.label.is_ordinary
        paths = [here] * len(part.args)
        if part.op == "select":
            choice = terms.ideal(part.args[0]) if part.flags & WRAPS else part.args[0]
            paths[1:] = here & choice, here & ~choice
        for arg, path in zip(part.args, paths, strict=True):
            reached[arg] = reached[arg] | path if arg in reached else path
    return condition


def likely(term: Term) -> Term:
    """That no length in `term` passes its tighter bound."""
    condition = ONE
    for part, load in loads_in(term):
        if load.bound and load.bound.likely:
            condition &= less(part, constant(load.bound.likely + 1))
    return condition
