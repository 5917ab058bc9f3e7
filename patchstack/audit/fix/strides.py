"""Finds the base offsets that are worked out in 32 bits, and so wrap under some layout of the tensors.

A base offset is a run-time argument times a scalar that varies, or times lanes that number a whole axis of the grid.
Offsets within a tile are left alone: a tile spans few rows, and 64-bit tiles cost registers.
"""

from collections.abc import Container
from dataclasses import dataclass, replace

from patchstack.audit.ir import ENTRY, Module, Op, Region, Site

_SPREADS = {"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.trans", "tt.reshape", "arith.extsi", "arith.trunci"}
_SUMS = {"arith.addi", "arith.subi", "arith.muli", "arith.select"}


@dataclass(frozen=True)
class _Value:
    varies: bool = True  # It is not known when the kernel is compiled.
    is_scalar: bool = True  # It is the same in every lane.
    is_stride: bool = False  # An argument, perhaps times a constant.
    is_unit: bool = False  # An argument that was 1 in this launch, as the innermost stride is.
    spans_grid: bool = False  # It grows with a program id that nothing has divided.
    products: frozenset[Site] = frozenset()  # The 32-bit base offsets that it is a sum of.


def narrow_base_offsets(module: Module, units: Container[int]) -> set[Site]:
    """`units` are the numbers of the parameters whose value is 1."""
    found: set[Site] = set()

    def run(region: Region, values: dict[str, _Value]) -> list[_Value]:
        operands: list[_Value] = []
        for op in (op for block in region.values() for op in block.ops):
            operands = [values.get(name, _Value()) for name in op.operands]
            results = [_result(op, operands)] * len(op.results)
            if op.name == "tt.addptr":
                found.update(operands[1].products)
            elif op.name == "tt.call":
                callee = module.functions[op.callee]
                returned = run(callee, dict(zip(callee[ENTRY].arguments, operands, strict=True)))
                results = returned if len(callee) == 1 and len(returned) == len(results) else results
            for inner in op.regions:
                carried = zip(reversed(inner[ENTRY].arguments), reversed(operands[3:]), strict=False)
                values.update({name: replace(value, varies=True, is_stride=False) for name, value in carried})
                run(inner, values)
            values.update(zip(op.results, results, strict=True))
        return operands

    names = enumerate(module.kernel[ENTRY].arguments)
    run(module.kernel, {name: _Value(is_stride=True, is_unit=number in units) for number, name in names})
    return found


def _result(op: Op, operands: list[_Value]) -> _Value:
    if op.name in _SPREADS:
        return operands[0]
    if op.name in ("arith.constant", "tt.make_range"):
        return _Value(varies=False, is_scalar=op.name == "arith.constant")
    if op.name not in _SUMS:
        is_scalar = not any(type_.shape for type_ in op.types)
        return _Value(is_scalar=is_scalar, spans_grid=op.name == "tt.get_program_id")
    value = _Value(
        varies=any(operand.varies for operand in operands),
        is_scalar=all(operand.is_scalar for operand in operands),
        spans_grid=any(operand.spans_grid for operand in operands),
        products=frozenset().union(*(operand.products for operand in operands)),
    )
    for stride, index in (operands, operands[::-1]) if op.name == "arith.muli" else ():
        if stride.is_stride and index.is_scalar and not index.varies:
            return stride
        is_base = index.varies if index.is_scalar else index.spans_grid and not stride.is_unit
        if stride.is_stride and is_base and op.types[0].bits == 32 and op.site:
            return replace(value, products=value.products | {op.site})
    return value
