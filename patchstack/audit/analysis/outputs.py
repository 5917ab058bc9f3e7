"""Wraps that reach only data, and what later kernels need to know of the integers that this one stores."""

from collections.abc import Iterator
from dataclasses import replace

from patchstack.audit.analysis import patterns, terms
from patchstack.audit.analysis.indices import guesses_in
from patchstack.audit.analysis.loaded import Tally, loads_in
from patchstack.audit.analysis.memory import RANDOM, Output, buffers_of
from patchstack.audit.analysis.solver import Undecided, solve
from patchstack.audit.analysis.terms import ASSUMED, INEXACT, WRAPS, ZERO, Term, ideal
from patchstack.audit.analysis.wraps import Wrap, first_misfit, line_of, overflows, site_of
from patchstack.audit.launch import Buffer, Contents

_ARITHMETIC = ("+", "*", "opaque")


def targets(output: Output) -> list[Buffer]:
    return buffers_of(output.access.address) if output.access else []


def tallies(outputs: list[Output]) -> dict[str, Tally]:
    """For each tensor that only atomic additions write to, what they can add."""
    sums: dict[str, Tally] = {}
    for output in outputs:
        for buffer in targets(output) if output.tally else ():
            assert output.tally
            sums[buffer.name] = sums.get(buffer.name, Tally()) + output.tally()
    overwritten = {buffer.name for output in outputs if not output.tally for buffer in targets(output)}
    return {name: tally for name, tally in sums.items() if name not in overwritten}


def greater(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else max(a, b)


def stored_contents(output: Output) -> Contents:
    value = output.value()
    is_bounded = not output.tally and not guesses_in(value) and value.hi < (1 << output.bits - 1) - 1
    return replace(_faults_of(output, value), most=value.hi if is_bounded else None)


def _faults_of(output: Output, value: Term) -> Contents:
    if not output.tally and not value.flags & (ASSUMED | INEXACT):
        return Contents(greatest=min(value.hi, (1 << output.bits - 1) - 1))
    # Loaded values that were only copied, or computed with in 64 bits throughout, are no worse than they were.
    inherited = [load.source.contents for _, load in loads_in(value)]
    is_narrow = output.bits == 32 or any(load.source.itemsize == 4 for _, load in loads_in(value))
    computes = bool(output.tally) or any(part.op in _ARITHMETIC for part in terms.parts(value))
    doubtful = (is_narrow and computes) or bool(value.flags & WRAPS)
    doubtful |= any(load.source.is_float or load.source.contents.may_have_wrapped for _, load in loads_in(value))
    return Contents(wrapped=next(filter(None, (c.wrapped for c in inherited)), None), may_have_wrapped=doubtful)


def combined(a: Contents, b: Contents) -> Contents:
    """`a`, with what `b` says of values that were stored or computed."""
    return replace(
        a,
        greatest=max(a.greatest, b.greatest),
        wrapped=a.wrapped or b.wrapped,
        may_have_wrapped=a.may_have_wrapped or b.may_have_wrapped,
    )


def find_data_wraps(output: Output, program_id: tuple[Term, ...]) -> Iterator[Wrap]:
    """Only those that happen whatever the tensors hold. Hashes and bit masks are left alone."""
    value, buffers = output.value(), targets(output)
    if output.fate == RANDOM:  # A generator takes the bits, so its numbers repeat only after 2**32 offsets.
        value = terms.unsigned(value, output.bits)
    elif output.bits >= 32 and not any(buffer.is_unsigned for buffer in buffers):
        value = patterns.signed_or_mask(value, output.bits)
    if not value.flags & WRAPS:
        return
    value = terms.substitute(value, {part: ZERO for part, _ in loads_in(value) if part.flags & ASSUMED})
    for wrap in terms.parts(value, having=WRAPS):
        if wrap.op != "wrap" or wrap.flags & INEXACT or wrap.args[2].lo < 1 << 32 or patterns.is_hash(wrap):
            continue
        try:
            witness = solve(ideal(output.live) & ~terms.equal(value, ideal(value)) & overflows(wrap))
        except Undecided:
            continue
        if witness:
            culprit, type_ = first_misfit(wrap, witness)
            site = culprit.site or site_of(wrap, output.site)
            program = tuple(witness[axis] for axis in program_id)
            fate = f"is stored in {buffers[0].name}" if buffers else output.fate
            message = f"{witness[culprit]:,} does not fit {type_} in program {program}, and {fate}"
            yield Wrap(site, witness[culprit], program, f"{message} at {line_of(output.site, site)}")
            return
