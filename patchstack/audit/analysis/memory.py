"""Loads, stores and atomics: the address and the mask of each, whether by pointers, block pointers or descriptors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.terms import LOADED, ONE, POINTER, ZERO, Term, constant, located, signed
from patchstack.audit.analysis.tiles import FLOAT, Context, Index, Tile, any_lane, limits
from patchstack.audit.ir import Op, Site, Type
from patchstack.audit.launch import Buffer

# Where each kind of access has its mask, if it has one.
_MASK_AT = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2, "tt.atomic_cas": 3}
_BY_DESCRIPTOR = {f"tt.descriptor_{verb}" for verb in ("load", "store", "reduce", "gather", "scatter")}
LONGEST = 1 << 24
ACCESSES = _MASK_AT.keys() | _BY_DESCRIPTOR


@dataclass(frozen=True)
class Access:
    """Any one lane of an access."""

    site: Site
    address: Term  # In bytes, from the pointer that the kernel was given.
    live: Term


@dataclass(frozen=True)
class Source:
    """Labels a variable that stands for a loaded integer, or (with no buffer) one made from a float."""

    site: Site
    buffer: Buffer | None
    likely: int | None = field(default=None, compare=False)  # For a length: a tighter bound, for its own arithmetic.


def pointer_to(buffer: Buffer) -> Term:
    return Term("pointer", (), 0, 0, POINTER, buffer)


def buffer_of(address: Term) -> Buffer | None:
    found = {part.label for part in terms.parts(address, having=POINTER) if isinstance(part.label, Buffer)}
    return found.pop() if len(found) == 1 else None


class Memory:
    def __init__(self, bounds: Mapping[Source, int], default: int) -> None:
        self.accesses: list[Access] = []
        self._bounds, self._default = bounds, default
        self._lanes = cache(any_lane)

    def data(self, type_: Type, source: Source, flags: int) -> Term:
        """An integer from a tensor. Unless stated otherwise it is an index, or -1 for none."""
        lo, hi = limits(type_)
        if source.buffer and source.buffer.stated:
            lo, hi = source.buffer.stated
        elif type_.bits > 8 and source in self._bounds:
            lo, hi = -1, min(hi, self._bounds[source])
        elif type_.bits > 8:
            # It indexes nothing, so it may be a length that counts more than any one axis, as over pages or splits.
            lo, hi, source = -1, min(hi, max(self._default, LONGEST)), replace(source, likely=self._default)
        return terms.variable(lo, hi, flags | LOADED, source)

    def access(self, op: Op, operands: Sequence[Tile], context: Context) -> list[Tile]:
        site = op.site or context.site
        assert site
        pointer = operands[0]
        masked = not pointer.type.is_window and len(operands) > _MASK_AT[op.name]
        mask = operands[_MASK_AT[op.name]] if masked else None
        if not context.rehearsal:
            lane = self._lanes(pointer.type.shape)
            if pointer.type.is_window:
                address, live = _through_window(op, operands, lane)
            else:
                address, live = pointer.at(lane), mask.at(lane) if mask else ONE
            self.accesses.append(Access(site, address, context.live & live))
        if not op.types or op.types[0].is_float:
            return [FLOAT] * len(op.types)

        def loaded(index: Index) -> Term:
            buffer = buffer_of(_field(pointer, 0) if pointer.type.is_window else pointer.at(index))
            value = self.data(op.types[0], Source(site, buffer), context.flags)
            if mask and op.name == "tt.load":
                return terms.select(mask.at(index), value, operands[2].at(index) if operands[2:] else ZERO)
            return value

        return [Tile(op.types[0], loaded)]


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
