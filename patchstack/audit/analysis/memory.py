"""Loads, stores and atomics: the address and the mask of each, whether by pointers, block pointers or descriptors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.loaded import Load, Loads, Source, Tally
from patchstack.audit.analysis.terms import ONE, POINTER, ZERO, Term, constant, located, signed
from patchstack.audit.analysis.tiles import FLOAT, Context, Index, Tile, any_lane
from patchstack.audit.ir import Op, Site, Type
from patchstack.audit.launch import Buffer, Contents

# Where each kind of access has its mask, if it has one.
_MASK_AT = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2, "tt.atomic_cas": 3}
_BY_DESCRIPTOR = {f"tt.descriptor_{verb}" for verb in ("load", "store", "reduce", "gather", "scatter")}
ACCESSES = _MASK_AT.keys() | _BY_DESCRIPTOR
RANDOM = "is a random generator's offset"


@dataclass(frozen=True)
class Access:
    """Any one lane of an access."""

    site: Site
    address: Term  # In bytes, from the pointer that the kernel was given.
    live: Term


@dataclass(frozen=True)
class Output:
    """An integer that becomes data: it is stored or, with no access, has another fate."""

    site: Site
    value: Callable[[], Term]
    bits: int
    live: Term
    access: Access | None = None
    tally: Callable[[], Tally] | None = None  # For an atomic addition.
    fate: str = "is stored"


def pointer_to(buffer: Buffer | None) -> Term:
    return Term("pointer", (), 0, 0, POINTER, buffer)


def as_pointer(address: Term) -> Term:
    """An integer as a pointer. Unless it was one before, the loaded part of it stands for some unknown tensor."""
    if address.flags & POINTER:
        return address
    if address.op == "+":
        base, offset = sorted(address.args, key=lambda arg: not _is_base(arg))
        return as_pointer(base) + offset
    return pointer_to(None) if _is_base(address) else pointer_to(None) + address


def _is_base(term: Term) -> bool:
    if term.op in ("+", "select"):
        return any(map(_is_base, term.args[term.op == "select" :]))
    return term.lo >= 1 << 40 or (isinstance(term.label, Load) and term.label.source.itemsize == 8)


def buffers_of(address: Term) -> list[Buffer]:
    """The tensors that it may point into: none if one of them is unknown."""
    labels = {part.label: None for part in terms.parts(address, having=POINTER) if part.op == "pointer"}
    return [] if None in labels else [label for label in labels if isinstance(label, Buffer)]


def buffer_of(address: Term) -> Buffer | None:
    """The tensor that it points into. A choice of several counts as the largest, with the faults of all."""
    buffers = buffers_of(address)
    if len(buffers) < 2:
        return buffers[0] if buffers else None
    contents = Contents(
        wrapped=next(filter(None, (buffer.contents.wrapped for buffer in buffers)), None),
        may_have_wrapped=any(buffer.contents.may_have_wrapped for buffer in buffers),
    )
    return replace(max(buffers, key=lambda buffer: buffer.reach), contents=contents)


class Memory:
    def __init__(self, loads: Loads) -> None:
        self.loads = loads
        self.accesses: list[Access] = []
        self.outputs: list[Output] = []
        self.only_where = ONE  # Later accesses are followed only for the runs in which this holds.
        self._lanes = cache(any_lane)

    def access(self, op: Op, operands: Sequence[Tile], context: Context) -> list[Tile]:
        site = op.site or context.site
        assert site
        pointer = operands[0]
        masked = not pointer.type.is_window and len(operands) > _MASK_AT[op.name]
        mask = operands[_MASK_AT[op.name]] if masked else None
        lane = self._lanes(pointer.type.shape)
        adds = op.name == "tt.atomic_rmw" and op.keyword == "add"

        def tally() -> Tally:
            step, count = (
                signed(operands[1].at(lane), pointer.type.bits),
                context.repeats * math.prod(pointer.type.shape),
            )
            address, live = pointer.at(lane), context.live & (mask.at(lane) if mask else ONE)
            steps = frozenset([step.lo if step.equals(step.lo) else None])
            is_exact = None not in steps and live.equals(1) and address.lo == address.hi
            return Tally(min(step.lo, 0) * count, max(step.hi, 0) * count, steps, is_exact)

        if not context.rehearsal:
            if pointer.type.is_window:
                address, live = _through_window(op, operands, lane)
            else:
                address, live = pointer.at(lane), mask.at(lane) if mask else ONE
            access = Access(site, address, self.only_where & context.live & live)
            self.accesses.append(access)
            if (stored := _stored(op, operands)) is not FLOAT:
                index = lane if stored.type.shape == pointer.type.shape else any_lane(stored.type.shape)
                value = partial(stored.at, index)
                self.outputs.append(Output(site, value, stored.type.bits, access.live, access, tally if adds else None))
        if not op.types or op.types[0].is_float:
            return [FLOAT] * len(op.types)

        def loaded(index: Index) -> Term:
            address = None if pointer.type.is_window else pointer.at(index)
            source = Source(site, buffer_of(address or _field(pointer, 0)), op.types[0].itemsize)
            if adds:
                return located(self.loads.counter(op.types[0], source, tally(), context), site)
            value = self.loads.value(op.types[0], source, address, context.flags)
            if mask and op.name == "tt.load":
                return terms.select(mask.at(index), value, operands[2].at(index) if operands[2:] else ZERO)
            return value

        return [Tile(op.types[0], loaded)]

    def used(self, site: Site, integer: Tile, fate: str, context: Context) -> None:
        value = partial(integer.at, self._lanes(integer.type.shape))
        self.outputs.append(Output(site, value, integer.type.bits, context.live, fate=fate))


def _stored(op: Op, operands: Sequence[Tile]) -> Tile:
    if op.name in ("tt.load", "tt.descriptor_load", "tt.descriptor_gather"):
        return FLOAT
    return operands[-1 if op.name in _BY_DESCRIPTOR else 2 if op.name == "tt.atomic_cas" else 1]


# A block pointer or descriptor is held as a tile of its fields, so that loops and branches carry it like any other:
# its base, then for each axis a size, then a stride, then an offset.


def window(type_: Type, fields: Sequence[Tile], site: Site | None) -> Tile:
    def member(index: Index) -> Term:
        if index[0].lo >= len(fields):
            return ZERO
        tile = fields[index[0].lo]
        return tile.at() if tile.type.is_pointer else located(signed(tile.at(), tile.type.bits), site)

    return Tile(type_, member)


def advance(start: Tile, steps: Sequence[Tile], site: Site | None) -> Tile:
    def member(index: Index) -> Term:
        axis = index[0].lo - 1 - 2 * len(steps)
        return start.at(index) + (located(signed(steps[axis].at(), 32), site) if axis >= 0 else ZERO)

    return Tile(start.type, member)


def _field(tile: Tile, number: int) -> Term:
    return tile.at((constant(number),))


def _through_window(op: Op, operands: Sequence[Tile], lane: Index) -> tuple[Term, Term]:
    """Triton works these addresses out in 64 bits, so only what goes into them can wrap."""
    tile, rank = operands[0], len(lane)
    address, live = _field(tile, 0), ONE
    for axis in range(rank):
        size, stride, offset = (_field(tile, 1 + group * rank + axis) for group in range(3))
        if op.name in _BY_DESCRIPTOR:
            given = operands[1 + axis]
            offset = located(signed(given.at(any_lane(given.type.shape)), 32), op.site)
        position = offset + lane[axis]
        address += position * stride * constant(tile.type.itemsize)
        if op.name in _BY_DESCRIPTOR or axis in op.integers("boundaryCheck"):
            live &= ~terms.less(position, ZERO) & terms.less(position, size)
    return address, live
