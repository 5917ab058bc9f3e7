"""Whether a value that may leave its type does so on a live lane, and changes an address or a mask there."""

from collections.abc import Iterator
from dataclasses import dataclass

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.indices import counters_stay_on_their_axes, guesses_in, is_offset_in
from patchstack.audit.analysis.loaded import likely, loads_in, ordinary_where_used
from patchstack.audit.analysis.memory import Access, buffer_of
from patchstack.audit.analysis.solver import Undecided, Witness, solve
from patchstack.audit.analysis.terms import ASSUMED, INEXACT, LOADED, WRAPS, Term, constant, equal, ideal, within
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


NOT_FOLLOWED = "whether this wraps depends on a value that could not be followed"
_GUESSED = "whether this wraps depends on how large a loaded value is; state its range"


class ReliesOnValidData:
    """A value does wrap, but only where the loaded values lead outside a tensor anyway."""


def find_wraps(
    accesses: list[Access], program_id: tuple[Term, ...], settled: set[Site]
) -> Iterator[Wrap | Doubt | ReliesOnValidData]:
    """`settled` holds the lines that are known to wrap in this kernel, which are not asked about again."""
    undecided = set()
    for access in accesses:
        for wrap in terms.parts(access.address, access.live, having=WRAPS):
            site = site_of(wrap, access.site) if wrap.op == "wrap" else None
            if site is None or site in settled or site in undecided:
                continue
            try:
                harm = harm_from(access, wrap)
                witness = solve(harm & overflows(wrap))
                flags = access.address.flags | access.live.flags
                if not witness and flags & LOADED and not flags & ASSUMED and solve(_differs(access) & overflows(wrap)):
                    yield ReliesOnValidData()
                if witness and (wrap.flags | access.live.flags) & INEXACT:
                    witness = solve(harm & _valid(access) & _overflows_regardless(wrap))
                    if not witness:
                        yield Doubt(site, NOT_FOLLOWED)
                if witness and (whatever := _whatever_is_guessed(access, wrap)) is not terms.ONE:
                    witness = solve(harm & overflows(wrap) & whatever)
                    if not witness:
                        yield Doubt(site, _GUESSED)
            except Undecided:
                undecided.add(site)
                yield Doubt(site, "the solver could not decide whether this wraps")
                continue
            if witness:
                settled.add(site)
                yield _describe(access, wrap, site, witness, program_id)


def site_of(wrap: Term, otherwise: Site) -> Site:
    return wrap.args[0].site or wrap.site or otherwise


def _room(wrap: Term) -> tuple[int, int]:
    _, least, count = wrap.args
    return least.lo, least.lo + count.lo - 1


def overflows(wrap: Term) -> Term:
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
    return overflows(wrap) & (above | below)


def _whatever_is_guessed(access: Access, wrap: Term) -> Term:
    """That it needs no guessed length to be large. An offset inside a tensor rests on that tensor's size instead."""
    condition = terms.ONE
    if wrap.flags & ASSUMED and not (buffer_of(access.address) and is_offset_in(ideal(access.address), ideal(wrap))):
        for guess in guesses_in(wrap):
            condition &= terms.less(guess, constant(2))
    return condition


def _differs(access: Access) -> Term:
    address, live = ideal(access.address), ideal(access.live)
    return ~equal(access.live, live) | (live & ~equal(access.address, address))


def harm_from(access: Access, wrap: Term) -> Term:
    """That the access goes wrong, on data that is as assumed."""
    harm = _differs(access)
    if (access.address.flags | access.live.flags) & LOADED:
        harm &= _valid(access) & ordinary_where_used(ideal(access.address), ideal(access.live), ideal(wrap))
    return harm & ideal(access.live) & likely(wrap) if wrap.flags & ASSUMED else harm


def _valid(access: Access) -> Term:
    """That what the author meant to touch lies inside the tensor."""
    address, buffer = ideal(access.address), buffer_of(access.address)
    if not buffer:
        return terms.ONE
    return ~ideal(access.live) | (within(address, *buffer.storage) & counters_stay_on_their_axes(address, buffer))


def first_misfit(wrap: Term, witness: Witness) -> tuple[Term, str]:
    """The first operation whose result did not fit, and the name of the type."""
    least, most = _room(wrap)
    culprit = step = wrap.args[0]
    while step.op in ("+", "-", "*", "select"):
        operands = (step.args[2 - witness[step.args[0]]],) if step.op == "select" else step.args
        outside = [arg for arg in operands if not least <= witness[arg] <= most]
        if not outside:
            break
        step = outside[0]
        if step.site:
            culprit = step
    return culprit, f"{'int' if least else 'uint'}{(most - least).bit_length()}"


def line_of(site: Site, seen_from: Site) -> str:
    return f"line {site.line}" if site.file == seen_from.file else f"{site.file}:{site.line}"


def _describe(access: Access, wrap: Term, site: Site, witness: Witness, program_id: tuple[Term, ...]) -> Wrap:
    culprit, type_ = first_misfit(wrap, witness)
    site = culprit.site or site
    value, program = witness[culprit], tuple(witness[axis] for axis in program_id)
    reaches = "mask" if witness[access.live] != witness[ideal(access.live)] else "address"
    buffer, where = buffer_of(access.address), line_of(access.site, site)
    message = f"{value:,} does not fit {type_} in program {program}, and reaches the {reaches}"
    message += f" of {buffer.name} at {where}" if buffer else f" at {where}"
    for part, load in loads_in(wrap):
        message += f"; {load.source.name} gave {witness[part]:,}"
    return Wrap(site, value, program, message)
