"""Which of its tensors a kernel may write to, whatever its arguments."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from patchstack.audit.ir import ENTRY, Module, Op, Region

_Value = tuple[str, str]  # A function's name, and a value's name in it.

_READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_WRITES = {"tt.store", "tt.atomic_rmw", "tt.atomic_cas"} | {
    f"tt.descriptor_{v}" for v in ("store", "reduce", "scatter")
}
_ANYTHING = {"tt.elementwise_inline_asm", "tt.extern_elementwise"}


def operations(region: Region) -> Iterator[Op]:
    for block in region.values():
        for op in block.ops:
            yield op
            for inner in op.regions:
                yield from operations(inner)


@lru_cache(maxsize=4096)
def written_parameters(module: Module) -> frozenset[int]:
    """The numbers of the parameters from which the address of some write is made."""
    made_from: defaultdict[_Value, list[_Value]] = defaultdict(list)
    pending: list[_Value] = []
    for function, body in module.functions.items():
        for op in operations(body):
            if op.name in _WRITES or op.name in _ANYTHING:
                pending += [(function, name) for name in (op.operands if op.name in _ANYTHING else op.operands[:1])]
            elif op.name not in _READS:
                for value, source in _flows(module, function, op):
                    made_from[value].append(source)
    reached = set(pending)
    while pending:
        fresh = set(made_from[pending.pop()]) - reached
        reached |= fresh
        pending += fresh
    kernel = next(iter(module.functions))
    return frozenset(n for n, name in enumerate(module.kernel[ENTRY].arguments) if (kernel, name) in reached)


@lru_cache(maxsize=4096)
def makes_pointers(module: Module) -> bool:
    """Whether it turns an integer into a pointer, and so may write to a tensor that it was not given."""
    return any(op.name == "tt.int_to_ptr" for body in module.functions.values() for op in operations(body))


def _flows(module: Module, function: str, op: Op) -> Iterator[tuple[_Value, _Value]]:
    """Pairs of a value and one that it may be made from. Lists that are handed on are matched from their ends."""

    def matched(values: list[str], sources: list[str], *scopes: str) -> Iterator[tuple[_Value, _Value]]:
        to, of = scopes or (function, function)
        return (((to, a), (of, b)) for a, b in zip(reversed(values), reversed(sources), strict=False))

    def exits(region: Region) -> list[list[str]]:
        return [block.ops[-1].operands for block in region.values() if block.ops]

    if op.name == "tt.call":
        callee = module.functions[op.callee]
        yield from matched(callee[ENTRY].arguments, op.operands, op.callee, function)
        for returned in exits(callee):
            yield from matched(op.results, returned, function, op.callee)
    elif op.regions:
        for sources in (op.operands, *(handed for region in op.regions for handed in exits(region))):
            for values in (op.results, *(region[ENTRY].arguments for region in op.regions)):
                yield from matched(values, sources)
    elif op.name.startswith("cf."):
        for label, passed in op.successors:
            yield from matched(module.functions[function][label].arguments, passed)
    else:
        yield from (((function, result), (function, name)) for result in op.results for name in op.operands)
