"""Where in its tensors a wrap first does harm: the earliest element that a kernel should touch and does not."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from patchstack.audit import budget
from patchstack.audit.analysis import terms
from patchstack.audit.analysis.check import deep_recursion
from patchstack.audit.analysis.memory import Access, buffer_of
from patchstack.audit.analysis.one_launch import walk_through
from patchstack.audit.analysis.solver import Undecided, solve
from patchstack.audit.analysis.terms import WRAPS, ZERO, Term, constant, ideal, less
from patchstack.audit.analysis.wraps import harm_from, overflows
from patchstack.audit.launch import Buffer, Launch, Unsupported

# For some of a tensor's axes, how far one step along each moves in the order that the caller counts by.
Weights = Callable[[Buffer], Mapping[int, int]]


def first_damage(launches: Iterable[Launch], weights: Weights) -> int | None:
    """The least position that is harmed, or None if that cannot be told."""
    first = terms.UNBOUNDED
    with suppress(Undecided, Unsupported, budget.OverBudget), deep_recursion():
        for launch in launches:
            with budget.watched():
                for access in walk_through(launch).memory.accesses:
                    first = _earlier_than(first, access, weights)
        return first if first < terms.UNBOUNDED else None
    return None


def _earlier_than(first: int, access: Access, weights: Weights) -> int:
    buffer = buffer_of(access.address)
    position = _position(ideal(access.address), buffer, weights(buffer)) if buffer else ZERO
    for wrap in terms.parts(access.address, access.live, having=WRAPS):
        harm = harm_from(access, wrap) & overflows(wrap) if wrap.op == "wrap" else ZERO
        unharmed, limit = 0, first  # Nothing before `unharmed` is harmed by this wrap.
        while unharmed < first:
            if witness := solve(harm & less(position, constant(limit))):
                first = witness[position]
            else:
                unharmed = limit
            limit = (unharmed + first + 1) // 2
    return first


def _position(address: Term, buffer: Buffer, weights: Mapping[int, int]) -> Term:
    rest, position = terms.floor_divide(address, constant(buffer.itemsize)), ZERO
    for stride, axis in sorted(((stride, axis) for axis, stride in enumerate(buffer.strides)), reverse=True):
        if stride and buffer.shape[axis] > 1:
            position += terms.floor_divide(rest, constant(stride)) * constant(weights.get(axis, 0))
            rest = terms.modulo(rest, constant(stride))
    return position
