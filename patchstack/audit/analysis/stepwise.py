"""A walk that takes reductions, scans and loops step by step, where the ordinary one knows only their bounds.

Each step is exact, so a wrap that this walk shows is real. It is slow, and may have to leave a long loop unfinished.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from patchstack.audit.analysis import terms, tiles
from patchstack.audit.analysis.solver import Undecided, at_a_corner, solve
from patchstack.audit.analysis.terms import INEXACT, LOADED, ONE, Term, constant, ideal, less, located, select
from patchstack.audit.analysis.tiles import FLOAT, Context, Index, Tile, uniform
from patchstack.audit.analysis.walk import Values, Walk
from patchstack.audit.analysis.writes import operations
from patchstack.audit.ir import Op

_MOST_LANES = 1024  # Of one reduction or scan.
_MOST_ITERATIONS = 64  # Of one loop.
_MOST_STEPS = 8192  # In all.

# Given an iteration's number, the carried values and its context: whether it runs, and how to run it.
_Iteration = Callable[[int, list[Tile], Context], tuple[Term, Callable[[Context], list[Tile]]]]


class Stepwise(Walk):
    TABLE_CHOICES = _MOST_LANES
    is_complete = True  # Whether it covers every run of the kernel, and so can also show that nothing wraps.
    _steps = 0

    @cached_property
    def _masks(self) -> list[Tile]:
        """Those that floats were loaded or selected under."""
        return []

    def _op(self, op: Op, operands: list[Tile], values: Values, context: Context) -> list[Tile]:
        if op.name in ("tt.load", "arith.select") and op.types[0].is_float:
            self._masks.extend(operands[:1] if op.name == "arith.select" else operands[1:2])
        return super()._op(op, operands, values, context)

    def _affords(self, steps: int) -> bool:
        self._steps += steps
        return self._steps <= _MOST_STEPS

    def _folded(self, op: Op, operands: list[Tile], context: Context) -> list[Tile]:
        bounded = super()._folded(op, operands, context)
        if all(tile is FLOAT for tile in bounded):
            return bounded
        axis, is_scan = op.integer("axis"), op.name == "tt.scan"
        shape = next(tile.type.shape for tile in operands if tile is not FLOAT)
        size, masks = shape[axis], [mask for mask in self._masks if mask.type.shape == shape]
        order = range(size)[:: -1 if "reverse = true" in op.text else 1]

        def elements(others: Index, lane: Term) -> list[Tile]:
            index = (*others[:axis], lane, *others[axis:])
            return [t if t is FLOAT else uniform(t.type._replace(shape=()), t.at(index)) for t in operands]

        @cache
        def running(others: Index) -> list[list[Tile]] | None:
            if size > _MOST_LANES or not self._affords(size):
                return None
            totals = [elements(others, constant(order[0]))]
            for lane in order[1:]:
                combined = self._region(op.regions[0], [*totals[-1], *elements(others, constant(lane))], {}, context)
                totals.append(_worked_out(combined))
            return totals

        @cache
        def chosen(others: Index) -> list[Tile]:
            winner = terms.variable(0, size - 1, context.flags | LOADED)
            for mask in masks:  # A lane that is masked off may hold a float that never wins.
                perhaps = terms.variable(0, size - 1, context.flags | LOADED | INEXACT)
                winner = select(mask.at((*others[:axis], winner, *others[axis:])), winner, perhaps)
            return elements(others, winner)

        def lane(number: int, index: Index) -> Term:
            others = (*index[:axis], *index[axis + is_scan :])
            if not is_scan and self._is_chosen_by_floats(op):
                return chosen(others)[number].at()
            if not (totals := running(others)):
                return bounded[number].at(index)
            value = totals[-1][number].at()
            for place, total in zip(order, totals, strict=True) if is_scan else ():
                value = select(terms.equal(index[axis], constant(place)), total[number].at(), value)
            return value

        return [tile if tile is FLOAT else Tile(tile.type, partial(lane, n)) for n, tile in enumerate(bounded)]

    def _is_chosen_by_floats(self, op: Op) -> bool:
        """As `argmax` is: it only compares and selects, so with the right data its result is that of any lane."""
        ops = list(operations(op.regions[0]))
        for each in ops:
            ops += operations(self._module.functions[each.callee]) if each.name == "tt.call" else ()
        on_numbers = {each.name for each in ops if any(not t.is_float and t.bits > 1 for t in each.types)}
        return any(each.name == "arith.cmpf" for each in ops) and on_numbers <= {"arith.select", "tt.call", "ub.poison"}

    def _for(self, op: Op, operands: list[Tile], values: Values, context: Context) -> list[Tile]:
        start, stop, step, trips = self._range(op, operands)
        most = min(max(trips.hi, ideal(trips).hi), _MOST_ITERATIONS)
        can_overshoot = stop.hi + step.hi > tiles.limits(operands[0].type)[1]
        if can_overshoot or not _carries_numbers(operands[3:]) or not self._affords(16 * most):
            return super()._for(op, operands, values, context)

        def iteration(count: int, carried: list[Tile], _: Context) -> tuple[Term, Callable[[Context], list[Tile]]]:
            position = located(start + constant(count) * step, op.site)
            arguments = [uniform(operands[0].type, position), *carried]
            return less(position, stop), partial(self._region, op.regions[0], arguments, dict(values))

        return self._unrolled(iteration, operands[3:], context)

    def _while(self, op: Op, operands: list[Tile], values: Values, context: Context) -> list[Tile]:
        is_queue = any(each.name == "tt.atomic_rmw" for region in op.regions for each in operations(region))
        if is_queue or not self._affords(16 * _MOST_ITERATIONS):
            return super()._while(op, operands, values, context)

        def iteration(_: int, carried: list[Tile], where: Context) -> tuple[Term, Callable[[Context], list[Tile]]]:
            condition, *passed = self._region(op.regions[0], carried, dict(values), where)
            return condition.at(), partial(self._region, op.regions[1], passed, dict(values))

        return self._unrolled(iteration, operands, context)

    def _unrolled(self, iteration: _Iteration, carried: list[Tile], context: Context) -> list[Tile]:
        going = ONE
        for count in range(_MOST_ITERATIONS + 1):
            runs, body = iteration(count, carried, replace(context, live=context.live & going))
            going &= runs
            live = context.live & going
            try:
                if not going.equals(1) and not at_a_corner(live) and not solve(live):
                    return carried
            except Undecided:
                break
            if count < _MOST_ITERATIONS:
                following = body(replace(context, live=live))
                carried = _worked_out([tiles.choose(going, *pair) for pair in zip(following, carried, strict=True)])
        self.is_complete = False
        self.memory.only_where &= ~live
        return carried


def _carries_numbers(carried: Sequence[Tile]) -> bool:
    return any(tile is not FLOAT for tile in carried)


def _worked_out(carried: list[Tile]) -> list[Tile]:
    """Scalars are worked out at each step. Left until the end, that would recurse through all steps."""
    for tile in carried:
        if not tile.type.shape:
            tile.at()
    return carried
