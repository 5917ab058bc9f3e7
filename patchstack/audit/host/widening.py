"""Derives a kernel's IR for 64-bit arguments from its IR for 32-bit ones, where that is exact.

Triton types an integer by its value, so a search over sizes meets a new signature each time a stride passes 2**31.
A kernel that only ever extends such an argument to 64 bits computes the same either way, and need not be read again.
"""

from dataclasses import replace

from patchstack.audit.analysis.writes import operations
from patchstack.audit.ir import ENTRY, Block, Module, Op, Region


def with_wide_parameters(module: Module, numbers: set[int]) -> Module | None:
    """None if one of these parameters takes part in anything 32-bit."""
    names = {module.kernel[ENTRY].arguments[number] for number in numbers}
    uses = {op for op in operations(module.kernel) if not names.isdisjoint(op.operands)}
    if any(op.name != "arith.extsi" for op in uses):
        return None

    def changed(op: Op) -> Op:
        if op in uses:
            return replace(op, name="arith.bitcast")
        return replace(op, regions=list(map(copied, op.regions))) if op.regions else op

    def copied(region: Region) -> Region:
        return {label: Block(block.arguments, list(map(changed, block.ops))) for label, block in region.items()}

    parameters = [type_._replace(element="i64") if n in numbers else type_ for n, type_ in enumerate(module.parameters)]
    return Module(module.functions | {next(iter(module.functions)): copied(module.kernel)}, parameters)
