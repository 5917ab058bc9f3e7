"""Whether a value that may leave its type does so on a live lane, and changes an address or a mask there."""

from collections.abc import Iterator
from dataclasses import dataclass

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.indices import likely, loads_in
from patchstack.audit.analysis.memory import Access, buffer_of
from patchstack.audit.analysis.solver import Undecided, Witness, solve
from patchstack.audit.analysis.terms import INEXACT, LOADED, WRAPS, Term, constant, equal, ideal, within
from patchstack.audit.ir import Site


@dataclass(frozen=True)
class Wrap:
    site: Site
    value: int
    program_id: tuple[int, ...]
    message: str


@dataclass(frozen=True)
class Doubt:
    site: Site
    reason: str


def find_wraps(accesses: list[Access], program_id: tuple[Term, ...], settled: set[Site]) -> Iterator[Wrap | Doubt]:
    """`settled` holds the lines that are known to wrap in this kernel, which are not asked about again."""
    undecided = set()
    for access in accesses:
        for wrap in terms.parts(access.address, access.live, having=WRAPS):
            site = wrap.args[0].site or wrap.site or access.site if wrap.op == "wrap" else None
            if site is None or site in settled or site in undecided:
                continue
            try:
                harm = _harm(access, wrap)
                witness = solve(harm & _overflows(wrap))
                if witness and (wrap.flags | access.live.flags) & INEXACT:
                    witness = solve(harm & _valid(access) & _overflows_regardless(wrap))
                    if not witness:
                        yield Doubt(site, "whether this wraps depends on a value that could not be followed")
            except Undecided:
                undecided.add(site)
                yield Doubt(site, "the solver could not decide whether this wraps")
                continue
            if witness:
                settled.add(site)
                yield _describe(access, wrap, site, witness, program_id)


def _room(wrap: Term) -> tuple[int, int]:
    _, least, count = wrap.args
    return least.lo, least.lo + count.lo - 1


def _overflows(wrap: Term) -> Term:
    """That it overflows of itself, and not because something that it is made from has wrapped."""
    value = wrap.args[0]
    return ~within(value, *_room(wrap)) & equal(value, ideal(value))


def _overflows_regardless(wrap: Term) -> Term:
    """That it overflows at both ends of what its roughly known parts can be."""
    rough = [part for part in terms.parts(wrap) if part.op in ("opaque", "variable") and part.flags & INEXACT]
    lowest = terms.substitute(wrap.args[0], {part: constant(part.lo) for part in rough})
    highest = terms.substitute(wrap.args[0], {part: constant(part.hi) for part in rough})
    least, most = map(constant, _room(wrap))
    above = terms.less(most, lowest) & terms.less(most, highest)
    below = terms.less(lowest, least) & terms.less(highest, least)
    return _overflows(wrap) & (above | below)


def _harm(access: Access, wrap: Term) -> Term:
    address, live = ideal(access.address), ideal(access.live)
    harm = ~equal(access.live, live) | (live & ~equal(access.address, address))
    if (access.address.flags | access.live.flags) & LOADED:
        harm &= _valid(access)  # Data is taken to be valid, and -1 to mark what is skipped, never a place.
        for load, source in loads_in(access.address, wrap):
            if load.lo == -1 and not (source.buffer and source.buffer.stated):
                harm &= ~equal(load, constant(-1))
    return harm & live & likely(wrap) if wrap.flags & LOADED else harm


def _valid(access: Access) -> Term:
    """That what the author meant to touch lies inside the tensor."""
    buffer = buffer_of(access.address)
    return ~ideal(access.live) | within(ideal(access.address), *buffer.storage) if buffer else terms.ONE


def _describe(access: Access, wrap: Term, site: Site, witness: Witness, program_id: tuple[Term, ...]) -> Wrap:
    least, most = _room(wrap)
    culprit = step = wrap.args[0]
    while step.op in ("+", "-", "*", "select"):  # Go back to the first operation whose result did not fit.
        operands = (step.args[2 - witness[step.args[0]]],) if step.op == "select" else step.args
        outside = [arg for arg in operands if not least <= witness[arg] <= most]
        if not outside:
            break
        step = outside[0]
        if step.site:
            culprit = step
    value, program = witness[culprit], tuple(witness[axis] for axis in program_id)
    type_ = f"{'int' if least else 'uint'}{(most - least).bit_length()}"
    reaches = "mask" if witness[access.live] != witness[ideal(access.live)] else "address"
    buffer = buffer_of(access.address)
    where = f"line {access.site.line}" if access.site.file == site.file else f"{access.site.file}:{access.site.line}"
    message = f"{value:,} does not fit {type_} in program {program}, and reaches the {reaches}"
    message += f" of {buffer.name} at {where}" if buffer else f" at {where}"
    for load, source in loads_in(wrap):
        message += f"; {source.buffer.name if source.buffer else 'a float'} gave {witness[load]:,}"
    return Wrap(culprit.site or site, value, program, message)
