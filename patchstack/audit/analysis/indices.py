"""How large a loaded integer can be, judged by its use: an index is no larger than the axis that it selects from."""

from collections.abc import Iterator
from fractions import Fraction

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.loaded import Bound, Source, loads_in
from patchstack.audit.analysis.memory import Access, buffer_of
from patchstack.audit.analysis.terms import ASSUMED, LOADED, ZERO, Term, constant
from patchstack.audit.launch import Buffer

COUNTER = "counter"  # Labels the counter of a loop whose length is assumed.
_LONG = 1 << 24
_LARGEST_KEY = 1 << 30  # Adding to a key does not overflow, and multiplying it may.


def length_bound(buffers: list[Buffer]) -> Bound:
    """A value that indexes nothing is taken for a length. It may count more than any one axis, as over pages."""
    longest = max((size for buffer in buffers for size in buffer.shape), default=1)
    rows = max((buffer.reach // max(buffer.shape[-1], 1) for buffer in buffers if buffer.shape), default=1)
    return Bound("length", max(longest, rows, _LONG), max(longest, 1))


def infer_bounds(accesses: list[Access]) -> dict[Source, Bound]:
    """Bounds for the loads that addresses show one for. A tensor's other loads get the greatest of its bounds."""
    found = [pair for access in accesses for pair in _bounds_from(terms.ideal(access.address))]
    # A value that is an index somewhere is one everywhere.
    bounds = dict(sorted(found, key=lambda pair: (pair[1].role == "index", pair[1].most)))
    indexing = {source: bound for source, bound in bounds.items() if source.buffer and bound.role == "index"}
    for _, load in loads_in(*(term for access in accesses for term in (access.address, access.live))):
        siblings = [bound for other, bound in indexing.items() if other.buffer == load.source.buffer]
        if siblings and load.source not in indexing:
            bounds[load.source] = max(siblings, key=lambda bound: bound.most)
    return bounds


def counters_stay_on_their_axes(address: Term, buffer: Buffer) -> Term:
    """That no loop whose length was loaded runs past the end of the axis that it walks along."""
    condition = terms.ONE
    for part in terms.parts(address, having=ASSUMED):
        if part.label == COUNTER and (slope := _slope(address, part)):
            condition &= terms.less(part, constant(-(-_room(address, part, slope, buffer) // slope)))
    return condition


def guesses_in(term: Term) -> list[Term]:
    """Its loaded lengths, and the counters of loops that are as long. Nothing but a guess bounds these."""
    lengths = [part for part, load in loads_in(term) if load.bound and load.bound.likely]
    return lengths + [part for part in terms.parts(term, having=ASSUMED) if part.label == COUNTER]


def is_offset_in(address: Term, value: Term) -> bool:
    """Whether the address grows steadily with it, so that the tensor's size bounds it."""
    return _slope(address, value) > 0


def _bounds_from(address: Term) -> Iterator[tuple[Source, Bound]]:
    if not (address.flags & LOADED and (buffer := buffer_of(address))):
        return
    roles = _roles(address)
    for part, load in loads_in(address):
        if roles.get(part) == "stride":
            yield load.source, Bound("stride", buffer.storage[1] // buffer.itemsize + 1, target=buffer)
        elif slope := _slope(address, part):
            yield load.source, Bound("index", int(_room(address, part, slope, buffer) / slope), target=buffer)
        elif roles.get(part) == "key":
            yield load.source, Bound("key", _LARGEST_KEY, target=buffer)


def _roles(address: Term) -> dict[Term, str]:
    """The parts that go into the address as a factor of something that varies, or only by their remainder."""
    roles = {address: ""}
    for part in reversed(list(terms.parts(address, having=LOADED))):
        if part not in roles or part.op in ("<", "=", "opaque"):
            continue
        operands = part.args[1:] if part.op == "select" else part.args[:1] if part.op in ("div", "mod") else part.args
        role = roles[part]
        if part.op == "mod":
            size = part.args[1]
            if size.lo == size.hi and size.lo & (size.lo - 1) == 0:  # No overflow changes these low bits.
                continue
            role = "key"
        elif part.op == "*" and not role and all(arg.lo < arg.hi for arg in part.args):
            role = "stride"
        for operand in operands:
            roles[operand] = max(role, roles.get(operand, ""))
    return roles


def _room(address: Term, moving: Term, slope: Fraction, buffer: Buffer) -> int:
    """How many bytes `moving` can add to the address."""
    others = {
        other: terms.variable(0, load.bound.likely)
        for other, load in loads_in(address)
        if load.bound and load.bound.likely
    }
    rest = terms.substitute(address, others | {moving: ZERO})
    # Something may be taken off the index first, as the start of a vocabulary's shard is.
    origin = terms.substitute(rest, {part: ZERO for part in terms.parts(rest) if not part.args and part.lo < part.hi})
    return _span(buffer, slope, rest.hi) - min(origin.hi, 0)


def _slope(address: Term, load: Term) -> Fraction:
    """How many bytes the address moves when the loaded value grows by one; 0 where that is not steady."""
    slopes = {load: Fraction(1)}
    for part in terms.parts(address, having=LOADED):
        moving = [slopes.get(arg, Fraction(0)) for arg in part.args]
        if part is load:
            continue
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
