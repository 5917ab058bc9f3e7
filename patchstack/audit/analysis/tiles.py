"""A value in a kernel, as a function from a lane's index to that lane's term. Only what is asked for is worked out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.terms import INEXACT, ONE, ZERO, Term, constant
from patchstack.audit.ir import Op, Site, Type

Index = tuple[Term, ...]


class Tile:
    __slots__ = ("_compute", "_known", "type")

    def __init__(self, type_: Type, compute: Callable[[Index], Term]) -> None:
        self.type, self._compute = type_, compute
        self._known: dict[Index, Term] = {}

    def at(self, index: Index = ()) -> Term:
        term = self._known.get(index)
        if term is None:
            term = self._known[index] = self._compute(index)
        return term


# Floats are not followed, so one tile stands for them all.
FLOAT = Tile(Type("f32", (), False, False), lambda _: ZERO)


@dataclass(frozen=True)
class Context:
    """Where an operation runs."""

    live: Term = ONE  # The conditions of the branches and loops around it.
    flags: int = 0  # The flags of those loops, for the variables made in them.
    site: Site | None = None  # The last line of user code, which Triton's own helpers are reported at.
    rehearsal: bool = False  # Whether this pass only learns how a loop's values change.
    repeats: int = 1  # How often it can run in the whole launch: programs times iterations.


def uniform(type_: Type, term: Term) -> Tile:
    return Tile(type_, lambda _: term)


def limits(type_: Type) -> tuple[int, int]:
    if type_.is_pointer:
        return -terms.UNBOUNDED, terms.UNBOUNDED
    return (0, 1) if type_.bits == 1 else (-1 << type_.bits - 1, (1 << type_.bits - 1) - 1)


def unknown(type_: Type, flags: int) -> Tile:
    return Tile(type_, lambda _: terms.variable(*limits(type_), flags | INEXACT))


def bounded_as(type_: Type, compute: Callable[[Index], Term]) -> Tile:
    """A tile of which only bounds are known, so that one lane, taken anywhere, can be worked out for all.

    A sort is dozens of reductions in a row. Working each out for every lane that the next one asks for never ends.
    """
    anywhere = cache(lambda: compute(any_lane(type_.shape)))

    def lane(_: Index) -> Term:
        term = anywhere()
        return terms.located(terms.opaque(term.lo, term.hi, term.args, term.flags), term.site)

    return Tile(type_, lane)


def any_lane(shape: Sequence[int]) -> Index:
    return tuple(terms.variable(0, size - 1) for size in shape)


def choose(condition: Term, a: Tile, b: Tile) -> Tile:
    return a if a is b else Tile(a.type, lambda index: terms.select(condition, a.at(index), b.at(index)))


def _broadcast(_: Op, index: Index, tile: Tile) -> Term:
    return tile.at(tuple([ZERO if size == 1 else i for i, size in zip(index, tile.type.shape, strict=True)]))


def _expand_dims(op: Op, index: Index, tile: Tile) -> Term:
    axis = op.integer("axis")
    return tile.at(index[:axis] + index[axis + 1 :])


def _transpose(op: Op, index: Index, tile: Tile) -> Term:
    order = op.integers("order")
    return tile.at(tuple(index[order.index(axis)] for axis in range(len(order))))


def _reshape(op: Op, index: Index, tile: Tile) -> Term:
    flat = ZERO
    for i, size in zip(index, op.types[0].shape, strict=True):
        flat = flat * constant(size) + i
    shape = tile.type.shape
    rows = [terms.floor_divide(flat, constant(math.prod(shape[axis + 1 :]))) for axis in range(len(shape))]
    return tile.at(tuple(terms.modulo(row, constant(size)) for row, size in zip(rows, shape, strict=True)))


def _concatenate(_: Op, index: Index, a: Tile, b: Tile) -> Term:
    size = constant(a.type.shape[0])
    inner = (terms.modulo(index[0], size),)
    return terms.select(terms.less(index[0], size), a.at(inner), b.at(inner))


def _gather(op: Op, index: Index, source: Tile, picks: Tile) -> Term:
    axis = op.integer("axis")
    return source.at((*index[:axis], terms.signed(picks.at(index), picks.type.bits), *index[axis + 1 :]))


# Operations that move lanes about: each gives the term at an index of its result.
MOVES: dict[str, Callable[..., Term]] = {
    "tt.make_range": lambda op, index: constant(op.integer("start")) + index[0],
    "tt.splat": lambda _, index, tile: tile.at(),
    "tt.unsplat": lambda _, index, tile: tile.at((ZERO,) * len(tile.type.shape)),
    "tt.broadcast": _broadcast,
    "tt.expand_dims": _expand_dims,
    "tt.trans": _transpose,
    "tt.reshape": _reshape,
    "tt.cat": _concatenate,
    "tt.gather": _gather,
    "tt.join": lambda _, index, a, b: terms.select(terms.equal(index[-1], ZERO), a.at(index[:-1]), b.at(index[:-1])),
}
