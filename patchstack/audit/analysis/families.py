"""Clears many launches of one kernel in one walk, by giving each argument the range of all its values.

A search audits the same kernels at many sizes. In sound code, ranges alone show that nothing can wrap at any of them.
"""

from collections.abc import Iterable
from dataclasses import replace

from patchstack.audit.analysis.loaded import Loads
from patchstack.audit.analysis.terms import HASHED, WRAPS, signed
from patchstack.audit.analysis.walk import Walk
from patchstack.audit.launch import Launch, Unsupported


class Families:
    def __init__(self, launches: Iterable[Launch] = ()) -> None:
        self._members: dict[object, list[Launch]] = {}
        self._cleared: dict[object, list[tuple[int, int]] | None] = {}
        for launch in launches:
            self._members.setdefault(launch.lower, []).append(launch)

    def clears(self, launch: Launch) -> bool:
        """Whether there is surely nothing to say about this launch."""
        members = self._members.get(launch.lower, [])
        if len(members) < 3:
            return False
        if launch.lower not in self._cleared:
            spans = [(min(values), max(values)) for values in zip(*map(_numbers, members), strict=True)]
            self._cleared[launch.lower] = spans if _is_clear(launch, spans) else None
        cleared = self._cleared[launch.lower]
        return cleared is not None and all(lo <= n <= hi for n, (lo, hi) in zip(_numbers(launch), cleared, strict=True))


def _numbers(launch: Launch) -> list[int]:
    return [*launch.grid, *(argument if isinstance(argument, int) else 0 for argument in launch.arguments)]


def _is_clear(launch: Launch, spans: list[tuple[int, int]]) -> bool:
    module = launch.lower()
    if any(type_.is_pointer and type_.element == "f16" for type_ in module.parameters):
        return False  # A narrowing depends on the number of steps.
    largest = replace(launch, grid=(spans[0][1], spans[1][1], spans[2][1]))
    try:
        walk = Walk(module, largest, Loads(None, frozenset()), spans)
    except Unsupported:
        return False
    roots = [term for access in walk.memory.accesses for term in (access.address, access.live)]
    roots += [signed(output.value(), output.bits) for output in walk.memory.outputs]
    stores_integers = any(output.access for output in walk.memory.outputs)
    return not (
        walk.gaps or walk.memory.loads.used or stores_integers or any(t.flags & (WRAPS | HASHED) for t in roots)
    )
