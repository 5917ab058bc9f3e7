"""Finds running sums that are stored in fp16 before they are normalised.

Each float is described by how it grows with the data: it is at most `gain * magnitude ** degree`, where `magnitude`
bounds what the kernel loads. A softmax weight, exp(x - max), has degree 0 and gain 1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from patchstack.audit.ir import ENTRY, Module, Op, Region, Site, parse_type

FP16_MAX = 65504.0

_EXPONENTIALS = {"math.exp", "math.exp2"}
_MAXIMA = {"arith.maxnumf", "arith.maximumf"}
_UNCHANGED = {
    *("arith.extf", "arith.truncf", "arith.negf", "math.absf", "tt.fp_to_fp"),
    *("tt.splat", "tt.unsplat", "tt.broadcast", "tt.expand_dims", "tt.trans", "tt.reshape", "tt.split"),
}
_EXITS = {"tt.return", "scf.yield", "scf.condition", "tt.reduce.return"}


@dataclass(frozen=True)
class Growth:
    gain: float = math.inf
    degree: int = 1
    is_peak: bool = False  # A maximum, as softmax subtracts.
    is_shifted: bool = False  # Something less its maximum.
    is_reciprocal: bool = False
    is_weighted: bool = False  # By softmax weights.
    is_product: bool = False  # A matrix product.
    is_sum: bool = False  # A running sum that nothing has divided yet.
    is_scaled: bool = False  # Such a sum times a factor chosen at run time, which may be what makes it fit.
    carries: frozenset[object] = frozenset()  # The loop-carried values that it adds to.


_ZERO, _ANY = Growth(0, 0), Growth()


@dataclass(frozen=True)
class Narrowing:
    site: Site
    magnitude: float | None


def find_narrowings(module: Module, trips: Callable[[Op], float], site: Site) -> list[Narrowing]:
    if not any(type_.is_pointer and type_.element == "f16" for type_ in module.parameters):
        return []
    run = _Run(module, trips)
    run.region(module.kernel, [Growth(degree=0)] * len(module.parameters), {}, site)
    return [Narrowing(store, _magnitude(growth)) for store, growth in run.stores.items()]


def _magnitude(growth: Growth) -> float | None:
    return (FP16_MAX / growth.gain) ** (1 / growth.degree) if growth.degree and 0 < growth.gain < math.inf else None


def _either(a: Growth, b: Growth) -> Growth:
    if not a.gain or not b.gain:
        return replace(a if a.gain else b, carries=a.carries | b.carries)
    return Growth(
        max(a.gain, b.gain) if a.degree == b.degree else math.inf,
        max(a.degree, b.degree),
        is_peak=a.is_peak or b.is_peak,
        is_shifted=a.is_shifted or b.is_shifted,
        is_reciprocal=a.is_reciprocal or b.is_reciprocal,
        is_weighted=a.is_weighted or b.is_weighted,
        is_product=a.is_product or b.is_product,
        is_sum=a.is_sum or b.is_sum,
        carries=a.carries | b.carries,
    )


def _add(a: Growth, b: Growth) -> Growth:
    both = _either(a, b)
    return replace(both, gain=max(both.gain, a.gain + b.gain), is_peak=False)


def _multiply(a: Growth, b: Growth) -> Growth:
    if a.is_reciprocal or b.is_reciprocal:
        return Growth(degree=a.degree + b.degree)
    gain = a.gain * b.gain if a.gain and b.gain else 0
    is_scaled = any(total.is_sum and (factor.degree or factor.gain == math.inf) for total, factor in ((a, b), (b, a)))
    return replace(_either(a, b), gain=gain, degree=a.degree + b.degree if gain else 0, is_scaled=is_scaled)


def _total(term: Growth, count: int) -> Growth:
    """The sum of `count` terms within a tile: a running sum only if these are softmax-weighted values."""
    return replace(term, gain=term.gain * count, is_sum=term.is_sum or (term.is_weighted and term.degree > 0))


class _Run:
    def __init__(self, module: Module, trips: Callable[[Op], float]) -> None:
        self.stores: dict[Site, Growth] = {}
        self._module, self._trips = module, trips

    def region(
        self, region: Region, arguments: Sequence[Growth], values: dict[str, Growth], site: Site
    ) -> list[Growth]:
        values.update(zip(region[ENTRY].arguments, arguments, strict=False))
        exits = []
        for block in region.values():
            for op in block.ops:
                operands = [values.get(name, _ANY) for name in op.operands]
                if op.name in _EXITS:
                    exits.append(operands)
                else:
                    values.update(zip(op.results, self._op(op, operands, values, op.site or site), strict=False))
        return [reduce(_either, options) for options in zip(*exits, strict=True)]

    def _op(self, op: Op, operands: list[Growth], values: dict[str, Growth], site: Site) -> list[Growth]:
        if op.name == "tt.call":
            return self.region(self._module.functions[op.callee], operands, {}, site)
        if op.name == "scf.if":
            arms = [self.region(region, [], values, site) for region in op.regions]
            return [reduce(_either, options) for options in zip(*arms, strict=True)]
        if op.name in ("scf.for", "scf.while"):
            return self._loop(op, operands, values, site)
        if op.name in ("tt.store", "tt.descriptor_store"):
            stored = operands[1 if op.name == "tt.store" else -1]
            can_grow = stored.is_sum and not stored.is_scaled and stored.gain > 1
            if can_grow and parse_type(op.text.rpartition(" : ")[2]).element == "f16":
                self.stores[site] = stored
            return []
        if op.name == "tt.reduce" and len(operands) == 1:
            combined = self.region(op.regions[0], [Growth(1), Growth(1)], {}, site)[0]
            if combined.gain == 2:
                return [_total(operands[0], op.operand_shape[op.integer("axis")])]
            return [replace(operands[0], is_peak=combined.is_peak)]
        return [_lanewise(op, operands)] * len(op.results)

    def _loop(self, op: Op, operands: list[Growth], values: dict[str, Growth], site: Site) -> list[Growth]:
        initial = operands[3:] if op.name == "scf.for" else operands

        def iterate(carried: list[Growth]) -> list[Growth]:
            if op.name == "scf.for":
                return self.region(op.regions[0], [_ANY, *carried], values, site)
            return self.region(op.regions[1], self.region(op.regions[0], carried, values, site)[1:], values, site)

        # One iteration from zero gives what each adds, and one from a unit gives the factor on what is there.
        added = iterate([replace(_ZERO, carries=frozenset({(op, number)})) for number in range(len(initial))])
        scaled = iterate([Growth(1, step.degree) for step in added])
        inside, after = [], []
        for number, (first, step, unit) in enumerate(zip(initial, added, scaled, strict=True)):
            adds = (op, number) in step.carries and step.gain > 0 and not step.is_peak
            step = replace(step, carries=frozenset(carry for carry in step.carries if carry != (op, number)))
            if adds and unit.gain <= 1 + step.gain < math.inf:
                step = replace(step, gain=step.gain * self._trips(op))
            elif adds:
                step = replace(step, gain=math.inf)
            total = _add(first, step) if adds else _either(first, step)
            inside.append(replace(total, is_sum=total.is_sum or (adds and step.degree > 0)))
            # A finished matrix product is a result, not a partial sum: fp16 is what its caller asked for.
            after.append(total if step.is_product or step.degree > 1 else inside[-1])
        iterate(inside)
        return after


def _lanewise(op: Op, operands: list[Growth]) -> Growth:
    if op.name in _UNCHANGED:
        return operands[0]
    if op.name in ("tt.load", "tt.descriptor_load"):
        return Growth(1)
    if op.name == "ub.poison":
        return _ZERO
    if op.name == "arith.constant" and op.types[0].is_float:
        return Growth(math.inf if op.keyword.startswith("0x") else abs(float(op.keyword)), 0)
    if op.name in ("arith.addf", "arith.subf"):
        return replace(_add(*operands), is_shifted=op.name == "arith.subf" and operands[1].is_peak)
    if op.name == "arith.mulf":
        return _multiply(*operands)
    if op.name == "math.fma":
        return _add(_multiply(*operands[:2]), operands[2])
    if op.name in ("arith.divf", "tt.precise_divf"):
        return Growth(degree=operands[0].degree, is_reciprocal=operands[0].degree == 0 and not operands[0].is_weighted)
    if op.name == "tt.dot":
        product = _total(_multiply(*operands[:2]), op.operand_shape[-1])
        return _add(replace(product, is_product=True), operands[2])
    if op.name in _MAXIMA:
        return replace(_either(*operands), is_peak=True)
    if op.name == "arith.select":
        return _either(*operands[1:])
    if op.name in _EXPONENTIALS or (op.name == "tt.extern_elementwise" and "exp" in op.text.partition("symbol")[2]):
        return Growth(1, 0, is_weighted=True) if operands[0].is_shifted else Growth(degree=0)
    return Growth(degree=max((operand.degree for operand in operands), default=0))
