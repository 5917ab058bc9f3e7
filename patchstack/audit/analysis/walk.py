"""Runs a kernel once for all its programs and lanes together, through calls, branches and loops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from patchstack.audit.analysis import indices, memory, patterns, terms, tiles
from patchstack.audit.analysis.arithmetic import RULES
from patchstack.audit.analysis.loaded import TICKET, Loads, Source, without_markers
from patchstack.audit.analysis.loops import MOST_ITERATIONS, Body, Recurrence
from patchstack.audit.analysis.memory import Memory
from patchstack.audit.analysis.solver import greatest
from patchstack.audit.analysis.terms import (
    ASSUMED,
    FOREIGN,
    INEXACT,
    LOADED,
    ONE,
    ZERO,
    Term,
    constant,
    ideal,
    less,
    located,
)
from patchstack.audit.analysis.tiles import FLOAT, MOVES, Context, Index, Tile, uniform
from patchstack.audit.ir import ENTRY, Module, Op, Region, Type
from patchstack.audit.launch import Buffer, Launch, Unsupported

Values = dict[str, Tile]
Arm = Callable[[Context], list[Tile]]

_EXITS = {"tt.return", "scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return", "tt.map_elementwise.return"}
_HARMLESS = {"tt.assert", "tt.print", "llvm.intr.assume", "gpu.barrier", "ttg.barrier", "ttg.local_barrier"}
_FOREIGN = {"tt.elementwise_inline_asm", "tt.extern_elementwise"}
_POINTER = Type("i8", (), True, False)


class Walk:
    """After construction, `memory.accesses` lists what the launch reads and writes."""

    TABLE_CHOICES = 64

    def __init__(self, module: Module, launch: Launch, loads: Loads, spans: Sequence[tuple[int, int]] = ()) -> None:
        """`spans` are ranges to take in place of the grid's three sizes and then of the integer arguments."""
        self.memory = Memory(loads)
        self.program_id = tiles.any_lane([min(size, 1 << 31) for size in launch.grid])  # A program id is an int32.
        self.loops: dict[Op, list[tuple[Term, Term]]] = {}  # Each loop's counter, and the condition that it runs.
        self.gaps: set[str] = set()
        self.compares_floats = False
        self.has_summaries = False  # Whether it has a reduction, a scan or a loop, of which only bounds may be known.
        self._module = module
        self._grid = [terms.variable(*span) for span in spans[:3]] or list(map(constant, launch.grid))
        self._free_flag = terms.FIRST_FREE_FLAG
        self._region(
            module.kernel,
            _arguments(module, launch, spans[3:]),
            {},
            Context(site=launch.site, repeats=math.prod(launch.grid)),
        )
        for access in self.memory.accesses:
            if (access.address.flags | access.live.flags) & FOREIGN:
                self.gaps.add(f"the access at line {access.site.line} depends on assembly or a library's integer code")

    def _region(
        self, region: Region, arguments: Sequence[Tile], values: Values, context: Context, label: str = ENTRY
    ) -> list[Tile]:
        block = region[label]
        values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            operands = [values[name] for name in op.operands]
            if op.name in _EXITS:
                return operands
            if op.site and not context.rehearsal:
                for integer, fate in _used_as_data(op, operands):
                    self.memory.used(op.site, integer, fate, context)
            if op.name in ("cf.br", "cf.cond_br"):
                arms = [
                    partial(self._region, region, [values[name] for name in passed], values, label=target)
                    for target, passed in op.successors
                ]
                return arms[0](context) if op.name == "cf.br" else _branch(operands[0].at(), arms, context)
            values.update(zip(op.results, self._op(op, operands, values, context), strict=True))
        return []

    def _op(self, op: Op, operands: list[Tile], values: Values, context: Context) -> list[Tile]:
        site = op.site or context.site
        self.has_summaries |= op.name in ("tt.reduce", "tt.scan", "scf.for", "scf.while")
        if op.name in memory.ACCESSES:
            return self.memory.access(op, operands, context)
        if op.name == "tt.call":
            return self._region(self._module.functions[op.callee], operands, {}, replace(context, site=site))
        if op.name == "scf.if":
            arms = [partial(self._region, region, [], values) for region in op.regions]
            return _branch(operands[0].at(), [*arms, lambda _: []], context)
        if op.name == "scf.for":
            return self._for(op, operands, dict(values), context)
        if op.name == "scf.while":
            return self._while(op, operands, dict(values), context)
        if op.name in ("tt.make_tensor_ptr", "tt.make_tensor_descriptor"):
            return [memory.window(op.types[0], operands, site)]
        if op.name == "tt.advance":
            return [memory.advance(operands[0], operands[1:], site)]
        known = op.name in RULES or op.name in MOVES or op.name in _HARMLESS or op.name == "tt.split"
        if not known and (not op.types or any(tile.type.is_pointer for tile in operands)):
            self.gaps.add(f"{op.name} at line {site.line if site else 0} may touch memory in an unknown way")
        if op.name in ("tt.reduce", "tt.scan"):
            return self._folded(op, operands, context)
        return [
            FLOAT if type_.is_float else Tile(type_, partial(self._lane, op, number, operands, context))
            for number, type_ in enumerate(op.types)
        ]

    def _lane(self, op: Op, number: int, operands: list[Tile], context: Context, index: Index) -> Term:
        """One lane of one result of an operation that does not touch memory."""
        type_, site = op.types[number], op.site or context.site
        if op.name in RULES and FLOAT not in operands:
            lanes = [tile.at(index if tile.type.shape else ()) for tile in operands]
            return located(RULES[op.name](op, operands[-1].type.bits if operands else 0, *lanes), site)
        if op.name in MOVES:
            return MOVES[op.name](op, index, *operands)
        if op.name == "tt.split":
            return operands[0].at((*index, constant(number)))
        if op.name == "tt.get_program_id":
            return self.program_id["xyz".index(op.keyword)]
        if op.name == "tt.get_num_programs":
            return self._grid["xyz".index(op.keyword)]
        if op.name == "arith.cmpf":
            self.compares_floats = True
            return terms.variable(0, 1, context.flags | LOADED)
        if op.name in ("arith.fptosi", "arith.fptoui"):
            assert site
            return self.memory.loads.value(type_, Source(site, None, type_.itemsize, True), None, context.flags)
        inputs = [tile.at(index) for tile in operands if tile is not FLOAT and tile.type.shape == type_.shape]
        foreign = FOREIGN if op.name in _FOREIGN and inputs else 0
        return terms.opaque(*tiles.limits(type_), tuple(inputs), context.flags | foreign)

    def _folded(self, op: Op, operands: list[Tile], context: Context) -> list[Tile]:
        """The results of a reduction or a scan."""
        return [
            FLOAT if type_.is_float else tiles.bounded_as(type_, partial(self._fold, op, number, operands, context))
            for number, type_ in enumerate(op.types)
        ]

    def _fold(self, op: Op, number: int, operands: list[Tile], context: Context, index: Index) -> Term:
        """Bounds on a reduction or scan, from combining ranges pairwise as a tree does."""
        axis = op.integer("axis")
        shape = next(tile.type.shape for tile in operands if tile is not FLOAT)
        lane = (*index[:axis], terms.variable(0, shape[axis] - 1), *index[axis + (op.name == "tt.scan") :])
        elements = [tile.at(lane) for tile in operands]
        ranges = [(term.lo, term.hi) for term in elements]
        scalars = [tile.type._replace(shape=()) for tile in operands]
        for _ in range((shape[axis] - 1).bit_length()):
            pair = [
                FLOAT if type_.is_float else uniform(type_, terms.variable(*bounds))
                for type_, bounds in list(zip(scalars, ranges, strict=True)) * 2
            ]
            combined = [ideal(tile.at()) for tile in self._region(op.regions[0], pair, {}, context)]
            ranges = [(min(lo, new.lo), max(hi, new.hi)) for (lo, hi), new in zip(ranges, combined, strict=True)]
        return located(terms.opaque(*ranges[number], tuple(elements), context.flags), op.site or context.site)

    def _recurrence(self, initial: Sequence[Tile], body: Body, most: int, varies: int) -> Recurrence:
        return Recurrence(initial, body, most, varies, self._new_flag())

    def _new_flag(self) -> int:
        self._free_flag <<= 1
        return self._free_flag >> 1

    def _range(self, op: Op, operands: list[Tile]) -> tuple[Term, Term, Term, Term]:
        """A `for` loop's start, stop and step, and how often it runs."""
        read = terms.unsigned if op.keyword == "unsigned" else terms.signed
        start, stop, step = (located(read(tile.at(), tile.type.bits), op.site) for tile in operands[:3])
        if step.hi <= 0:
            raise Unsupported("a loop's step is not positive")
        step = step if step.lo > 0 else terms.maximum(step, ONE)
        return start, stop, step, terms.maximum(terms.floor_divide(stop - start + step - ONE, step), ZERO)

    def _for(self, op: Op, operands: list[Tile], values: Values, context: Context) -> list[Tile]:
        type_, varies = operands[0].type, self._new_flag()
        read = terms.unsigned if op.keyword == "unsigned" else terms.signed
        start, stop, step, trips = self._range(op, operands)
        most = max(trips.hi, ideal(trips).hi)
        # The counter itself can wrap on its last step, and the loop then goes on.
        overshoots = stop.hi + step.hi - 1 > tiles.limits(type_)[1] and type_.bits < 64

        def body(count: Term, carried: Sequence[Tile], rehearsal: bool = True) -> tuple[Term, list[Tile]]:
            position = located(start + count * step, op.site)
            runs = less(position, stop)
            if overshoots:
                reached = terms.equal(count, ZERO) | less(position - step, stop)
                runs = reached & less(located(read(position, type_.bits), op.site), stop)
            inner = Context(
                context.live & runs, context.flags | varies, context.site, rehearsal, context.repeats * most
            )
            return runs, self._region(op.regions[0], [uniform(type_, position), *carried], dict(values), inner)

        recurrence = self._recurrence(operands[3:], body, most, varies)
        if most and not context.rehearsal:
            assumed = LOADED | ASSUMED if trips.flags & ASSUMED else 0
            count = terms.variable(
                0, most - 1 + overshoots, context.flags | varies | assumed, assumed and indices.COUNTER
            )
            runs, _ = body(count, recurrence.after(count), rehearsal=False)
            self.loops.setdefault(op, []).append((count, context.live & runs))
        return recurrence.after(trips)

    def _while(self, op: Op, operands: list[Tile], values: Values, context: Context) -> list[Tile]:
        varies = self._new_flag()
        rehearsal = replace(context, flags=context.flags | varies, rehearsal=True)

        def test(carried: Sequence[Tile], where: Context = rehearsal) -> tuple[Term, list[Tile]]:
            condition, *passed = self._region(op.regions[0], carried, dict(values), where)
            return condition.at(), passed

        def body(_: Term, carried: Sequence[Tile]) -> tuple[Term, list[Tile]]:
            runs, passed = test(carried)
            return runs, self._region(op.regions[1], passed, dict(values), rehearsal)

        recurrence = self._recurrence(operands, body, MOST_ITERATIONS, varies)

        def goes_on(count: Term) -> Term:
            return ideal(test(recurrence.after(count))[0])

        def reached(count: Term) -> Term:
            # Exact for a condition that, once false, stays false. For another, it admits too much.
            return terms.equal(count, ZERO) | (goes_on(ZERO) & goes_on(count - ONE))

        def has_ended(count: int) -> bool:
            return without_markers(goes_on(constant(count)), varies).hi == 0

        most = next((1 << bits for bits in range(41) if has_ended(1 << bits)), None)
        repeats = context.repeats * ((most or MOST_ITERATIONS) + 1)
        if not most and (tickets := _tickets_that_go_on(recurrence, test, varies)):
            most, repeats = tickets + 1, tickets + context.repeats
        flags = context.flags | (0 if most else INEXACT)
        if not context.rehearsal:
            assumed = LOADED | ASSUMED if goes_on(ONE).flags & ASSUMED else 0
            count = terms.variable(0, most or MOST_ITERATIONS, flags | varies | assumed, assumed and indices.COUNTER)
            inner = replace(context, live=context.live & reached(count), flags=context.flags | varies, repeats=repeats)
            runs, passed = test(recurrence.after(count), inner)
            self._region(op.regions[1], passed, dict(values), replace(inner, live=inner.live & runs))
            self.loops.setdefault(op, []).append((count, inner.live & runs))
        trips = terms.variable(0, most or MOST_ITERATIONS, flags | goes_on(ONE).flags)
        trips.fact = ~context.live | (reached(trips) & ~goes_on(trips))
        return test(recurrence.after(trips))[1]


def _tickets_that_go_on(
    recurrence: Recurrence, test: Callable[[Sequence[Tile]], tuple[Term, list[Tile]]], varies: int
) -> int | None:
    """For a work queue: how many of a counter's values let a loop go on. Each is drawn by one program, and once."""
    runs, following = recurrence.rehearsal
    again = ideal(runs & test(following)[0])
    for part in terms.parts(again, having=varies):
        if part.label == TICKET and (last := greatest(part, without_markers(again, 0))) < part.hi:
            return last + 1
    return None


def _used_as_data(op: Op, operands: list[Tile]) -> list[tuple[Tile, str]]:
    """The integers that floats, or random numbers, are made from or chosen by. From there on nothing is followed."""
    integers = [tile for tile in operands if tile is not FLOAT and not tile.type.is_pointer]
    if op.name == "tt.call":
        is_random = "triton.language.random." in op.callee
        return [(tile, memory.RANDOM) for tile in integers[1:] or integers] if is_random else []  # After the seed.
    if op.name != "cf.cond_br" and (op.name in memory.ACCESSES or not any(type_.is_float for type_ in op.types)):
        return []
    if op.name in ("scf.if", "cf.cond_br", "arith.select"):
        return [(operands[0], "decides a choice")]
    if op.name == "scf.for":
        return [(tile, "bounds a loop") for tile in operands[:2]]
    is_number = op.name == "arith.sitofp" or (op.name == "arith.uitofp" and operands[0].type.bits == 1)
    return [(operands[0], "becomes a float")] if is_number else []


def _branch(condition: Term, arms: Sequence[Arm], context: Context) -> list[Tile]:
    if condition.equals(1) or condition.equals(0):
        return arms[1 - condition.lo](context)
    taken = arms[0](replace(context, live=context.live & condition))
    other = arms[1](replace(context, live=context.live & ~condition))
    return [tiles.choose(condition, a, b) for a, b in zip(taken, other, strict=True)]


def _passed(value: int) -> Term:
    return Term("constant", (), value, value, label=patterns.ARGUMENT) if value % 2 and value > 1 else constant(value)


def _arguments(module: Module, launch: Launch, spans: Sequence[tuple[int, int]]) -> list[Tile]:
    if len(module.parameters) != len(launch.arguments):
        raise Unsupported("an argument is of a kind that the audit does not know")
    arguments = []
    for number, (type_, value) in enumerate(zip(module.parameters, launch.arguments, strict=True)):
        if isinstance(value, Buffer):
            arguments.append(uniform(_POINTER if type_.is_window else type_, memory.pointer_to(value)))
        elif value is None or type_.is_float:
            arguments.append(FLOAT)
        else:
            arguments.append(uniform(type_, terms.variable(*spans[number]) if spans else _passed(value)))
    for number, type_ in enumerate(module.parameters):
        if type_.is_window:  # A descriptor from the host, followed by its sizes and strides.
            arguments[number] = memory.window(type_, arguments[number : number + 1 + 2 * len(type_.shape)], None)
    return arguments
