"""How large a loaded index can be: no larger than the axis of the tensor that it selects from."""

from collections.abc import Iterable
from fractions import Fraction

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.memory import Access, Source, buffer_of
from patchstack.audit.analysis.terms import LOADED, ZERO, Term
from patchstack.audit.launch import Buffer


def loads_in(*roots: Term) -> list[tuple[Term, Source]]:
    return [(part, part.label) for part in terms.parts(*roots, having=LOADED) if isinstance(part.label, Source)]


def likely(term: Term) -> Term:
    """That no length in `term` passes the longest axis of the launch's tensors."""
    condition = terms.ONE
    for load, source in loads_in(term):
        if source.likely is not None:
            condition &= terms.less(load, terms.constant(source.likely + 1))
    return condition


def infer_bounds(accesses: list[Access]) -> dict[Source, int]:
    """Bounds for the loads that addresses show one for. A tensor's other loads get the greatest of its bounds."""
    bounds: dict[Source, int] = {}
    for access in accesses:
        address = terms.ideal(access.address)
        if address.flags & LOADED and (buffer := buffer_of(address)):
            for load, source in loads_in(address):
                if slope := _slope(address, load):
                    bounds[source] = max(bounds.get(source, 0), _bound(address, load, slope, buffer))
    indexing = dict(bounds)
    for _, source in loads_in(*(term for access in accesses for term in (access.address, access.live))):
        siblings = [bound for other, bound in indexing.items() if source.buffer and other.buffer == source.buffer]
        if siblings and source not in indexing:
            bounds[source] = max(siblings)
    return bounds


def longest_axis(arguments: Iterable[object]) -> int:
    return max((size for buffer in arguments if isinstance(buffer, Buffer) for size in buffer.shape), default=1)


def _bound(address: Term, load: Term, slope: Fraction, buffer: Buffer) -> int:
    others = {other: terms.variable(0, source.likely) for other, source in loads_in(address) if source.likely}
    rest = terms.substitute(address, others | {load: ZERO})
    # Something may be taken off the index first, as the start of a vocabulary's shard is.
    origin = terms.substitute(rest, {part: ZERO for part in terms.parts(rest) if not part.args and part.lo < part.hi})
    return int((_span(buffer, slope, rest.hi) - min(origin.hi, 0)) / slope)


def _slope(address: Term, load: Term) -> Fraction:
    """How many bytes the address moves when the loaded value grows by one; 0 where that is not steady."""
    slopes = {load: Fraction(1)}
    for part in terms.parts(address, having=LOADED):
        moving = [slopes.get(arg, Fraction(0)) for arg in part.args]
        if part.op in ("+", "truncated"):
            slopes[part] = sum(moving, Fraction(0))
        elif part.op == "-":
            slopes[part] = moving[0] - moving[1]
        elif part.op in ("min", "max", "abs", "select"):
            slopes[part] = max(moving)
        elif part.op in ("*", "div") and part.args[1].lo == part.args[1].hi != 0:
            slopes[part] = moving[0] * Fraction(part.args[1].lo) ** (1 if part.op == "*" else -1)
        elif part.op == "*" and part.args[0].lo == part.args[0].hi:
            slopes[part] = moving[1] * part.args[0].lo
    return max(slopes.get(address, Fraction(0)), Fraction(0))


def _span(buffer: Buffer, slope: Fraction, rest: int) -> int:
    """The bytes under the axis with this slope, and under any outer axes that the rest of the address leaves to it."""
    span = buffer.itemsize
    for stride, size in sorted(zip(buffer.strides, buffer.shape, strict=True)):
        stride *= buffer.itemsize
        if size > 1 and slope < stride <= rest:
            break
        span = max(span, stride * size if size > 1 else 0)
    return span
