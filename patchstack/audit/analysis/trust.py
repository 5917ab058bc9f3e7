"""What an answer rests on: the assumptions that it used, and the loaded values that nothing can vouch for."""

from collections.abc import Iterator
from dataclasses import replace

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.loaded import Loads, Source, is_suspect, loads_in
from patchstack.audit.analysis.memory import buffer_of
from patchstack.audit.analysis.terms import ASSUMED, HASHED, WRAPS
from patchstack.audit.analysis.walk import Walk
from patchstack.audit.launch import Launch, Unsupported
from patchstack.audit.report import Finding, Remark

_FLOAT_EXACT = 1 << 24  # float32 holds every integer up to this.
_INT32_END = 1 << 31


def assumptions(launch: Launch, walk: Walk, used: dict[Source, str]) -> Iterator[Remark]:
    """`used` is what addresses, masks, branches and loops took from loads."""
    needed = _needing_assumptions(launch, walk) if any(used.values()) else set()
    for source, assumption in used.items():
        if assumption and (needed is None or source in needed or source.is_float):
            yield Remark(f"{launch.kernel}, {source.name}", assumption)
    for access in walk.memory.accesses:
        if (access.address.flags | access.live.flags) & HASHED:
            reason = "the unsigned arithmetic that leads to this access is a hash, which overflows on purpose"
            yield Remark(f"{launch.kernel}, line {access.site.line}", reason)


def _needing_assumptions(launch: Launch, walk: Walk) -> set[Source] | None:
    """The loads beside which something could wrap if they held anything at all; None if that cannot be told."""
    try:
        free = Walk(launch.lower(), launch, Loads(None, walk.memory.loads.written))
    except Unsupported:
        return None
    roots = [(access.address, access.live) for access in free.memory.accesses]
    at_risk = [term for pair in roots if any(term.flags & WRAPS for term in pair) for term in pair]
    if any(term.flags & terms.INEXACT for term in at_risk):
        return None
    return {load.source for _, load in loads_in(*at_risk)}


def distrusted(
    launch: Launch, walk: Walk, used: dict[Source, str], own: dict[str, Finding]
) -> Iterator[Finding | Remark]:
    """`own` holds the wraps that this launch stores, by the name of the tensor."""
    is_large = any(buffer.reach > _INT32_END for buffer in launch.buffers)
    for source in used:
        bound = walk.memory.loads.bounds.get(source)
        target = bound.target if bound and bound.role != "key" else None
        subject, contents = f"{launch.kernel}, {source.name}", source.contents
        if contents.stated and source.name not in walk.memory.loads.written:
            continue
        if wrapped := own.get(source.name) or contents.wrapped:
            if target:
                use = (
                    f"{launch.kernel} loads it at line {source.site.line}, and uses it as an offset into {target.name}"
                )
                kernel = wrapped.kernel or launch.kernel
                yield replace(wrapped, kind="offset-wrap", kernel=kernel, message=f"{wrapped.message}; {use}")
            else:
                yield Remark(subject, f"it holds a value that wrapped at {wrapped.file}:{wrapped.line}")
        elif target and is_suspect(contents):
            yield Remark(subject, f"it holds offsets far below zero, which may have wrapped, and indexes {target.name}")
        elif source.is_float:
            if bound.most > _FLOAT_EXACT if bound and target else is_large:
                yield Remark(subject, "floats are not followed, and here one may be too large to be exact or to fit")
        elif bound and target and bound.role == "index" and source.itemsize == 4 and bound.most > _INT32_END:
            yield Remark(subject, f"its 32 bits cannot reach the end of {target.name}, so it may have wrapped already")
        elif target and contents.may_have_wrapped and bound and bound.most > _INT32_END:
            yield Remark(subject, f"it indexes {target.name}, and comes from 32-bit arithmetic that was not followed")
    yield from _through_loaded_pointers(launch, walk)


def _through_loaded_pointers(launch: Launch, walk: Walk) -> Iterator[Remark]:
    """There, no tensor's size says how large a loaded value can be."""
    for access in walk.memory.accesses:
        if (access.address.flags | access.live.flags) & ASSUMED and not buffer_of(access.address):
            sources = [load.source for _, load in loads_in(access.address, access.live)]
            is_doubtful = any(s.is_float or s.contents.may_have_wrapped or is_suspect(s.contents) for s in sources)
            if is_doubtful or _needing_assumptions(launch, walk) != set():
                reason = "it goes through a loaded pointer, and nothing bounds the other values that are loaded"
                yield Remark(f"{launch.kernel}, line {access.site.line}", reason)
                return
