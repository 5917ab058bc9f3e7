"""All the checks on a list of launches, gathered in one report."""

import math
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from patchstack.audit.analysis import indices, solver
from patchstack.audit.analysis.loops import MOST_ITERATIONS
from patchstack.audit.analysis.memory import Memory
from patchstack.audit.analysis.narrowing import FP16_MAX, find_narrowings
from patchstack.audit.analysis.terms import ideal
from patchstack.audit.analysis.walk import Walk
from patchstack.audit.analysis.wraps import Doubt, find_wraps
from patchstack.audit.ir import Op, Site
from patchstack.audit.launch import Launch, Rejected, Unsupported
from patchstack.audit.report import Finding, Remark, Report

GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


def check(launches: Iterable[Launch], *, until: Container[str] = ()) -> Report:
    """A line is reported once for each kernel, however many launches and configs show its fault.

    Stops at the first finding of a kind in `until`.
    """
    findings: dict[tuple[str, str, str, int], Finding] = {}
    kernels: dict[str, None] = {}
    gaps: dict[Remark, None] = {}
    rejected: dict[Remark, None] = {}
    assumptions: dict[str, Remark] = {}
    settled: defaultdict[str, set[Site]] = defaultdict(set)
    seen = set()
    for launch in launches:
        try:
            for finding in _grid_limits(launch):
                findings.setdefault((finding.kind, finding.kernel, finding.file, finding.line), finding)
            identity = launch.lower(), launch.arguments, launch.grid
            if identity in seen:
                continue
            seen.add(identity)
            with _deep_recursion():
                walk = _walk(launch)
                for outcome in (*_wraps(launch, walk, settled[launch.kernel]), *_narrowings(launch, walk)):
                    if isinstance(outcome, Remark):
                        gaps[outcome] = None
                    else:
                        findings.setdefault((outcome.kind, outcome.kernel, outcome.file, outcome.line), outcome)
            assumptions |= {remark.subject: remark for remark in _assumptions(launch, walk)}
            kernels[launch.kernel] = None
        except Unsupported as error:
            gap = Remark(launch.kernel, str(error))
            (rejected if isinstance(error, Rejected) and launch.config else gaps)[gap] = None
        except Exception as error:  # One kernel that defeats the analysis must not hide what the others show.
            gaps[Remark(launch.kernel, f"the analysis failed with {error!r}")] = None
        if any(finding.kind in until for finding in findings.values()):
            break
    gaps |= {gap: None for gap in rejected if gap.subject not in kernels}
    order = {kernel: number for number, kernel in enumerate(dict.fromkeys(key[1] for key in findings))}
    ordered = sorted(findings.values(), key=lambda finding: (order[finding.kernel], finding.file, finding.line))
    return Report(ordered, list(kernels), list(gaps), list(assumptions.values()))


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """A lane's term is worked out by recursion over its operations, of which an unrolled loop has thousands."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 6000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _walk(launch: Launch) -> Walk:
    """A first walk shows what each loaded integer indexes; a second uses the bounds that follow."""
    default = indices.longest_axis(launch.arguments)
    walk = Walk(launch.lower(), launch, Memory({}, default))
    bounds = indices.infer_bounds(walk.memory.accesses)
    return Walk(launch.lower(), launch, Memory(bounds, default)) if bounds else walk


def _grid_limits(launch: Launch) -> Iterator[Finding]:
    for axis, (size, limit) in enumerate(zip(launch.grid, GRID_LIMITS, strict=True)):
        if size > limit:
            message = f"the grid {launch.grid} has {size:,} programs on axis {axis}, where CUDA allows {limit:,}"
            site = launch.site
            yield Finding("grid-limit", launch.kernel, *site, message, site.source, value=size, config=launch.config)


def _wraps(launch: Launch, walk: Walk, settled: set[Site]) -> Iterator[Finding | Remark]:
    yield from (Remark(launch.kernel, reason) for reason in sorted(walk.gaps))
    for wrap in find_wraps(walk.memory.accesses, walk.program_id, settled):
        site = wrap.site
        if isinstance(wrap, Doubt):
            yield Remark(f"{launch.kernel}, {site.file}:{site.line}", wrap.reason)
        else:
            x, y, z = wrap.program_id
            yield Finding(
                "offset-wrap",
                launch.kernel,
                *site,
                wrap.message,
                site.source,
                (x, y, z),
                wrap.value,
                None,
                launch.config,
            )


def _narrowings(launch: Launch, walk: Walk) -> Iterator[Finding]:
    @cache
    def trips(loop: Op) -> float:
        most = max(
            (
                solver.greatest(count, ideal(runs) & indices.likely(runs)) + 1
                for count, runs in walk.loops.get(loop, [])
            ),
            default=0,
        )
        return most if most < MOST_ITERATIONS else math.inf

    for narrowing in find_narrowings(launch.lower(), trips, launch.site):
        site, magnitude = narrowing.site, narrowing.magnitude
        message = f"an unnormalised running sum is stored in fp16, which ends at {FP16_MAX:,.0f}"
        if magnitude:
            message += f"; inputs of magnitude {magnitude:,.5g} can reach that"
        yield Finding(
            "narrowing", launch.kernel, *site, message, site.source, magnitude=magnitude, config=launch.config
        )


def _assumptions(launch: Launch, walk: Walk) -> Iterator[Remark]:
    ranges: dict[str, tuple[int, int]] = {}
    roots = [term for access in walk.memory.accesses for term in (access.address, access.live)]
    for load, source in indices.loads_in(*roots):
        if not (source.buffer and source.buffer.stated):
            name = source.buffer.name if source.buffer else f"the integer made at line {source.site.line}"
            ranges[name] = max(ranges.get(name, (load.lo, load.hi)), (load.lo, load.hi))
    for name, (lo, hi) in ranges.items():
        yield Remark(f"{launch.kernel}, {name}", f"its values lie in {lo:,}..{hi:,}")
