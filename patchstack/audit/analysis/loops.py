"""The values that a loop carries, as terms in the number of its iteration, so that no loop is unrolled."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.solver import possible
from patchstack.audit.analysis.terms import INEXACT, ONE, UNBOUNDED, WRAPS, ZERO, Term, constant, ideal, within
from patchstack.audit.analysis.tiles import FLOAT, Index, Tile, limits

# Runs one iteration, given its number and the carried values. Returns whether it runs, and the next values.
Body = Callable[[Term, Sequence[Tile]], tuple[Term, Sequence[Tile]]]

MOST_ITERATIONS = 1 << 40


class Recurrence:
    """Learns how carried values change by rehearsing one iteration on placeholders."""

    def __init__(self, initial: Sequence[Tile], body: Body, most: int, varies: int, carried: int) -> None:
        """`varies` flags all that changes from one iteration to the next, and `carried` the placeholders."""
        self._initial, self._body, self._varies, self._carried = initial, body, varies, carried
        self._iteration = Term("variable", (), 0, max(most - 1, 1), varies)
        self._placeholders = [
            tile if tile is FLOAT else Tile(tile.type, partial(self._placeholder, number))
            for number, tile in enumerate(initial)
        ]
        self._invariant = cache(self._find_invariant)
        self._origin: dict[Term, tuple[int, Index]] = {}

    def after(self, count: Term) -> list[Tile]:
        """The carried values once `count` iterations have run."""
        return [
            tile if tile is FLOAT else Tile(tile.type, partial(self._value, number, count))
            for number, tile in enumerate(self._initial)
        ]

    def _placeholder(self, number: int, index: Index) -> Term:
        term = terms.variable(*limits(self._initial[number].type), self._varies | self._carried | INEXACT)
        self._origin[term] = number, index
        return term

    @cached_property
    def rehearsal(self) -> tuple[Term, Sequence[Tile]]:
        """Whether any one iteration runs, and the values that it leaves."""
        return self._body(self._iteration, self._placeholders)

    def _ends(self, placeholder: Term) -> tuple[Term, Term]:
        """A carried value before the loop, and after the rehearsed iteration."""
        number, index = self._origin[placeholder]
        return self._initial[number].at(index), self.rehearsal[1][number].at(index)

    def _value(self, number: int, count: Term, index: Index) -> Term:
        placeholder = self._placeholders[number].at(index)
        first, following = self._ends(placeholder)
        step = _step(following, placeholder)
        if count.equals(0):
            return first
        if step is not None and not step.flags & self._varies:
            return terms.located(first + count * step, following.site)
        if not following.flags & self._carried:
            previous = terms.substitute(following, {self._iteration: terms.maximum(count - ONE, ZERO)})
            return terms.select(terms.equal(count, ZERO), first, previous)
        # From here on only bounds are known. A wrap in the recurrence is kept in sight as an argument.
        flags = (count.flags | following.flags) & ~(WRAPS | self._carried)
        if step is not None:
            slack = terms.opaque(0, count.hi * (step.hi - step.lo), _if_it_wraps(step), flags)
            slack = terms.minimum(slack, count * constant(step.hi - step.lo))
            return terms.located(first + count * constant(step.lo) + slack, following.site)
        lo, hi, bounded = self._invariant(placeholder)
        known = terms.substitute(following, {part: terms.variable(lo, hi, flags | INEXACT) for part in bounded})
        later = terms.opaque(lo, hi, _if_it_wraps(known), flags)
        return terms.select(terms.equal(count, ZERO), first, terms.located(later, following.site))

    def _find_invariant(self, placeholder: Term) -> tuple[int, int, list[Term]]:
        """A range that the value starts in and no iteration leaves, as a binary search stays within its ends.

        Also returns all the placeholders that were shown to stay in it.
        """
        if (placeholder.lo, placeholder.hi) == (0, 1):
            return 0, 1, []
        runs = ideal(self.rehearsal[0])
        ends: dict[Term, tuple[Term, Term]] = {}
        pending = [placeholder, runs]
        while pending:
            for part in terms.parts(pending.pop(), having=self._carried):
                if part in self._origin and part not in ends:
                    ends[part] = self._ends(part)
                    pending.append(ends[part][1])
        lo = min(-1, *(first.lo for first, _ in ends.values()))
        top = max(first.hi for first, _ in ends.values())
        for hi in (top + 1, *(1 << bits for bits in (8, 16, 24, 30) if top < 1 << bits)):
            kept = list(ends)
            while placeholder in kept:
                assumed = runs
                for part in kept:
                    assumed &= within(part, lo, hi)
                staying = [part for part in kept if not possible(assumed & ~within(ideal(ends[part][1]), lo, hi))]
                if len(staying) == len(kept):
                    return lo, hi, kept
                kept = staying
        return -UNBOUNDED, UNBOUNDED, []


def _if_it_wraps(term: Term) -> tuple[Term, ...]:
    return (term,) if term.flags & WRAPS else ()


def _step(following: Term, placeholder: Term) -> Term | None:
    """`following - placeholder`, if `following` is the placeholder with something added."""
    if following is placeholder:
        return ZERO
    if following.flags & placeholder.flags != placeholder.flags:
        return None
    if following.op in ("+", "-"):
        a, b = following.args
        if (step := _step(a, placeholder)) is not None:
            return step + b if following.op == "+" else step - b
        if following.op == "+" and (step := _step(b, placeholder)) is not None:
            return a + step
    if following.op == "select":
        taken, other = (_step(branch, placeholder) for branch in following.args[1:])
        if taken is not None and other is not None:
            return terms.select(following.args[0], taken, other)
    return None
