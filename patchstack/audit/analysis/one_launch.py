"""All the checks on one launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache

from patchstack.audit.analysis import indices, outputs, solver, trust
from patchstack.audit.analysis.loaded import Loads, likely
from patchstack.audit.analysis.loops import MOST_ITERATIONS
from patchstack.audit.analysis.narrowing import FP16_MAX, find_narrowings
from patchstack.audit.analysis.stepwise import Stepwise
from patchstack.audit.analysis.terms import ideal
from patchstack.audit.analysis.walk import Walk
from patchstack.audit.analysis.wraps import NOT_FOLLOWED, Doubt, ReliesOnValidData, Wrap, find_wraps
from patchstack.audit.analysis.writes import written_parameters
from patchstack.audit.ir import Op, Site
from patchstack.audit.launch import Buffer, Contents, Launch
from patchstack.audit.report import Finding, Kind, Remark

GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_VALID_DATA = "the values that it loads take no access outside a tensor"


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    gaps: list[Remark] = field(default_factory=list)
    assumptions: list[Remark] = field(default_factory=list)
    stored: dict[str, Contents] = field(default_factory=dict)  # By the name of the tensor.
    indices: dict[str, int] = field(default_factory=dict)  # The most that a tensor's values were taken to be.


def grid_limits(launch: Launch) -> Iterator[Finding]:
    for axis, (size, limit) in enumerate(zip(launch.grid, GRID_LIMITS, strict=True)):
        if size > limit:
            message = f"the grid {launch.grid} has {size:,} programs on axis {axis}, where CUDA allows {limit:,}"
            site = launch.site
            yield Finding("grid-limit", launch.kernel, *site, message, site.source, value=size, config=launch.config)


def walk_through(launch: Launch, kind: type[Walk] = Walk) -> Walk:
    """A first walk shows what each loaded integer is used for; a second uses the bounds that follow."""
    module, length, written = launch.lower(), indices.length_bound(launch.buffers), _written(launch)
    walk = kind(module, launch, Loads(length, written, choices=kind.TABLE_CHOICES))
    if not walk.memory.loads.used:
        return walk
    bounds, tallies = indices.infer_bounds(walk.memory.accesses), outputs.tallies(walk.memory.outputs)
    return kind(module, launch, Loads(length, written, bounds, tallies, kind.TABLE_CHOICES))


def _wraps(launch: Launch, walk: Walk, settled: set[Site]) -> Iterator[Wrap | Doubt | Remark]:
    """Where mere bounds on a scan or a loop leave a doubt, a slower walk takes them step by step."""
    doubts = []
    for found in find_wraps(walk.memory.accesses, walk.program_id, settled):
        if isinstance(found, Doubt):
            doubts.append(found)
        else:
            yield found if isinstance(found, Wrap) else Remark(launch.kernel, _VALID_DATA)
    if walk.has_summaries and any(doubt.reason == NOT_FOLLOWED for doubt in doubts):
        steps = walk_through(launch, Stepwise)
        used = dict(steps.memory.loads.used)
        again = list(find_wraps(steps.memory.accesses, steps.program_id, settled))
        yield from (found for found in again if isinstance(found, Wrap))
        if isinstance(steps, Stepwise) and steps.is_complete:
            doubts = [found for found in again if isinstance(found, Doubt)]
            yield from trust.assumptions(launch, steps, used)
            yield from (Remark(launch.kernel, _VALID_DATA) for found in again if isinstance(found, ReliesOnValidData))
    yield from (doubt for doubt in doubts if doubt.site not in settled)


def examine(launch: Launch, settled: set[Site], outcome: Outcome) -> None:
    """Fills `outcome` as it goes, so that what was found stays if the budget runs out."""
    walk = walk_through(launch)
    used, compares_floats = dict(walk.memory.loads.used), walk.compares_floats
    outcome.gaps += [Remark(launch.kernel, reason) for reason in sorted(walk.gaps)]
    for wrap in _wraps(launch, walk, settled):
        if isinstance(wrap, Wrap):
            outcome.findings.append(_finding("offset-wrap", launch, wrap))
        elif isinstance(wrap, Doubt):
            outcome.gaps.append(Remark(f"{launch.kernel}, {wrap.site.file}:{wrap.site.line}", wrap.reason))
        else:
            outcome.assumptions.append(wrap)
    for source, bound in walk.memory.loads.bounds.items():
        if source.buffer and bound.role == "index":
            outcome.indices[source.name] = max(bound.most, outcome.indices.get(source.name, 0))
    for output in walk.memory.outputs:
        wraps = [_finding("data-wrap", launch, wrap) for wrap in outputs.find_data_wraps(output, walk.program_id)]
        outcome.findings += wraps
        for buffer in outputs.targets(output):
            contents = outputs.combined(outputs.stored_contents(output), Contents(wrapped=wraps[0] if wraps else None))
            earlier = outcome.stored.get(buffer.name, contents)
            most = outputs.greater(earlier.most, contents.most)
            outcome.stored[buffer.name] = replace(outputs.combined(earlier, contents), most=most)
        if wraps and not output.access and (compares_floats or any(source.is_float for source in used)):
            reason = f"the value that wraps at line {wraps[0].line} becomes a float, and floats decide an access"
            outcome.gaps.append(Remark(launch.kernel, reason))
    own = {name: contents.wrapped for name, contents in outcome.stored.items() if contents.wrapped}
    for doubt in trust.distrusted(launch, walk, used, own):
        if isinstance(doubt, Finding):
            outcome.findings.append(doubt)
        else:
            outcome.gaps.append(doubt)
    outcome.assumptions += trust.assumptions(launch, walk, used)
    outcome.findings += _narrowings(launch, walk)


def _written(launch: Launch) -> frozenset[str]:
    """The names of the integer tensors that it may write to, and of those that share their storage."""
    if not any(buffer.contents.lineage for buffer in launch.buffers):
        return frozenset()
    arguments = (launch.arguments[number] for number in written_parameters(launch.lower()))
    storages = {buffer.contents.lineage[:1] for buffer in arguments if isinstance(buffer, Buffer)} - {()}
    return frozenset(buffer.name for buffer in launch.buffers if buffer.contents.lineage[:1] in storages)


def _finding(kind: Kind, launch: Launch, wrap: Wrap) -> Finding:
    x, y, z = wrap.program_id
    return Finding(
        kind, launch.kernel, *wrap.site, wrap.message, wrap.site.source, (x, y, z), wrap.value, config=launch.config
    )


def _narrowings(launch: Launch, walk: Walk) -> Iterator[Finding]:
    @cache
    def trips(loop: Op) -> float:
        counts = (solver.greatest(count, ideal(runs) & likely(runs)) + 1 for count, runs in walk.loops.get(loop, []))
        most = max(counts, default=0)
        return most if most < MOST_ITERATIONS else math.inf

    for narrowing in find_narrowings(launch.lower(), trips, launch.site):
        site, magnitude = narrowing.site, narrowing.magnitude
        message = f"an unnormalised running sum is stored in fp16, which ends at {FP16_MAX:,.0f}"
        if magnitude:
            message += f"; inputs of magnitude {magnitude:,.5g} can reach that"
        yield Finding(
            "narrowing", launch.kernel, *site, message, site.source, magnitude=magnitude, config=launch.config
        )
