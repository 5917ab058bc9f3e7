"""Grows one test's sizes until its kernels' tensors pass 2**31 elements, and shrinks each fault to its smallest shape.

Running the host code is cheap and shows how far the tensors reach, so kernels are analysed only at shapes that are
just past the edge. Far past it would not do: Triton passes a stride of 2**31 or more in 64 bits.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from patchstack.audit import budget
from patchstack.audit.analysis.check import Checker
from patchstack.audit.analysis.one_launch import GRID_LIMITS
from patchstack.audit.launch import Launch
from patchstack.audit.report import Finding, Key, Remark, Report
from patchstack.audit.sampling import thinned
from patchstack.audit.suite.running import Run
from patchstack.audit.suite.sizes import Sizes

Kernel = tuple[str, str]  # Its file and its name.

EDGE = 1 << 31
# Shapes are sought at which a kernel's largest tensor just passes 2 to these powers: the end of int32, beyond that of
# uint32, and about what a GPU holds, where its smaller tensors get their turn.
_TARGETS = (31, 33, 36)
_MOST_DOUBLINGS = 36
_LEAST_SECONDS = 2  # For a kernel at a grown size. It gets a few times what it took at the test's own.
_UNCOMPILED = "does not compile it"


@dataclass(frozen=True)
class Sighting:
    """A finding, and a shape that shows it."""

    finding: Finding
    sizes: Sizes
    launch: Launch


class OutOfTime(Exception):
    pass


def reaches(launches: Sequence[Launch]) -> dict[Kernel, int]:
    """For each kernel, the most elements that one of its tensors spans."""
    found: dict[Kernel, int] = {}
    for launch in launches:
        kernel = launch.file, launch.kernel
        found[kernel] = max(found.get(kernel, 1), launch.reach)
    return found


class Growth:
    def __init__(self, base: Run, run: Callable[[Sizes], Run], seconds: float) -> None:
        self.sightings: dict[Key, Sighting] = {}
        self.analysed: set[Kernel] = set()
        self.past_edge: set[Kernel] = set()  # Analysed with a tensor of more than 2**31 elements.
        self.gaps: dict[Remark, None] = {}
        self.assumptions: dict[str, Remark] = {}
        self.launches: list[Launch] = []
        self._base, self._run, self._seconds = base, run, seconds
        self._deadline, self._kernel_seconds = math.inf, seconds
        self._slow: set[str] = set()  # Kernels that are over their budget at the test's own sizes.
        self._original: Sizes = {}
        self._runs: dict[frozenset[tuple[str, int]], Run | None] = {frozenset(): base}
        self._audited: dict[int, bool] = {}
        self._caps: dict[str, int] = {}  # How often a size can be doubled, where the test has shown a limit.

    def audit_as_written(self) -> None:
        started = time.thread_time()
        self._audit({}, self._base)
        usual = time.thread_time() - started + self._base.seconds
        self._kernel_seconds = min(self._seconds, max(_LEAST_SECONDS, 3 * usual))

    def grow(self, original: Sizes) -> None:
        """Each size alone, then all that matter together, taking turns."""
        self._original, self._deadline = original, time.thread_time() + self._seconds
        verdicts = {name: self._matters([name]) for name in original}
        alone = [name for name, matters in verdicts.items() if matters]
        for name in alone:
            self._follow([name])
        if len(alone) > 1:
            self._follow(alone)
        # A size that fails alone may be tied to another, as heads are to groups, or a mask's length to the input's.
        if tied := [name for name, matters in verdicts.items() if matters is None]:
            for names in ([*alone, *tied], tied, *([tied[0], name] for name in alone)):
                if len(names) > 1 and self._matters(names):
                    self._follow(names, together=True)
                    break

    def shrink(self, wanted: Callable[[Finding], bool]) -> None:
        """Finds the edge of each kernel's first error of each kind, as far as a fifth of the time allows."""
        self._deadline = time.thread_time() + self._seconds / 5
        firsts: dict[tuple[str, str], Sighting] = {}
        for sighting in sorted(self.sightings.values(), key=self._cost):
            if sighting.finding.is_error and sighting.sizes and wanted(sighting.finding):
                firsts.setdefault((sighting.finding.kind, sighting.finding.kernel), sighting)
        for sighting in firsts.values():
            self._shrink(sighting)

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.thread_time()) < 0:
            raise OutOfTime
        return left

    def _at(self, sizes: Sizes) -> Run | None:
        """None if the test does not take these sizes."""
        changed = {name: size for name, size in sizes.items() if size != self._original[name]}
        key = frozenset(changed.items())
        if key not in self._runs:
            self._seconds_left()
            run = self._run(changed)
            run.recorded.launches[:] = thinned(run.recorded.launches)
            self._runs[key] = run if run.failures.keys() <= self._base.failures.keys() else None
        return self._runs[key]

    def _matters(self, names: list[str]) -> bool | None:
        """Whether doubling them makes some kernel's tensors larger; None if the test then fails."""
        if not (run := self._at({name: 2 * self._original[name] for name in names})):
            return None
        return _volume(run) > _volume(self._base)

    def _shapes(self, names: list[str], together: bool) -> Iterator[Sizes]:
        sizes = {name: self._original[name] for name in names}
        yield sizes
        for doublings in range(_MOST_DOUBLINGS):
            free = names if together else [name for name in names if doublings < self._caps.get(name, _MOST_DOUBLINGS)]
            for turn in [free] if together else [[name] for name in free]:
                sizes = sizes | {name: 2 * sizes[name] for name in turn}
                yield sizes

    def _follow(self, names: list[str], together: bool = False) -> None:
        path = list(islice(self._shapes(names, together), 2 * _MOST_DOUBLINGS))
        start = reaches(self._base.recorded.launches)
        pending = {(kernel, target) for kernel in start for target in _TARGETS}
        step, before, good, end = min(3 * len(names), len(path) - 1), start, 0, len(path)
        while pending and good < step:
            run = self._at(path[step])
            now = reaches(run.recorded.launches) if run else {}
            due = {(kernel, target) for kernel, target in pending if now.get(kernel, 0) > 1 << target}
            if not run or (due and not self._audit(path[step], run)):
                end, step = step, (good + step) // 2 if step - good > 2 else good
                continue
            pending -= due
            # A kernel's reach grows by about the same factor at each step, which tells when it will pass.
            pending |= {(k, target) for k in now.keys() - before.keys() for target in _TARGETS if now[k] <= 1 << target}
            rates = {k: math.log2(now[k] / before[k]) / (step - good) if k in before else 1 for k in now}
            ahead = [(t - math.log2(now[k])) / rates[k] for k, t in pending if rates.get(k, 0) > 0.1]
            good, before = step, now
            step = min(step + int(min(ahead, default=3 * len(names) if step < 9 else -1) + 1e-6) + 1, len(path) - 1)
            if step >= end:
                step = (good + end) // 2 if end - good > 2 else good
        if end < len(path) and len(names) == 1:
            self._caps[names[0]] = good
        # As far as it goes.
        if pending and good and (run := self._at(path[good])) and not self._audit(path[good], run) and len(names) == 1:
            self._caps[names[0]] = 1

    def _audit(self, sizes: Sizes, run: Run) -> bool:
        """False if these sizes make a kernel that Triton refuses, or one that it unrolls beyond all reason."""
        if id(run) not in self._audited:
            launches = self._worth_analysing(run)
            checker, report = self._check(launches)
            refused = [gap for gap in report.not_analysed if _UNCOMPILED in gap.reason and gap not in self.gaps]
            self._audited[id(run)] = run is self._base or not (refused or checker.exhausted - self._slow)
            if self._audited[id(run)]:
                self._slow |= checker.exhausted
                self._keep(sizes, run, launches, checker, report)
        return self._audited[id(run)]

    def _check(self, launches: list[Launch]) -> tuple[Checker, Report]:
        checker = Checker()
        with budget.limited(min(self._kernel_seconds, self._seconds_left() + _LEAST_SECONDS)):
            return checker, checker.run(launch for launch in launches if launch.kernel not in self._slow)

    def _worth_analysing(self, run: Run) -> list[Launch]:
        """In a grown run: the kernels with large tensors or grids, and those that may hand them integers."""
        launches = thinned(run.recorded.launches)
        return [
            launch
            for launch in launches
            if run is self._base
            or launch.reach > EDGE >> 7
            or max(launch.grid) > min(GRID_LIMITS)
            or any(buffer.contents.lineage for buffer in launch.buffers)
        ]

    def _keep(self, sizes: Sizes, run: Run, launches: list[Launch], checker: Checker, report: Report) -> None:
        self.gaps |= dict.fromkeys([*report.not_analysed, *run.recorded.gaps])
        self.assumptions |= {remark.subject: remark for remark in (*report.assumptions, *run.recorded.assumptions)}
        self.launches += launches
        for kernel, reach in reaches(launches).items():
            if kernel[1] in report.kernels:
                self.analysed.add(kernel)
                self.past_edge |= {kernel} if reach > EDGE else set()
        for finding in report.findings:
            self._sight(Sighting(finding, sizes, checker.witnesses[finding.key]))

    def _sight(self, sighting: Sighting) -> None:
        key = sighting.finding.key
        self.sightings[key] = min(self.sightings.get(key, sighting), sighting, key=self._cost)

    def _cost(self, sighting: Sighting) -> tuple[int, int]:
        """The least memory first. Among shapes of about the same, the one with no size far from the test's own."""
        growth = max((size // self._original[name] for name, size in sighting.sizes.items()), default=0)
        return sighting.launch.nbytes.bit_length(), growth

    def _shrink(self, best: Sighting) -> None:
        kind, kernel = best.finding.kind, best.finding.kernel

        def fails(sizes: Sizes) -> bool:
            nonlocal best
            launches = run.recorded.launches if (run := self._at(sizes)) else []
            checker, report = self._check([launch for launch in launches if launch.kernel == best.launch.kernel])
            found = [finding for finding in report.errors if (finding.kind, finding.kernel) == (kind, kernel)]
            for finding in found:
                self.sightings[finding.key] = best = Sighting(finding, sizes, checker.witnesses[finding.key])
            return bool(found)

        def least(name: str, unit: int, good: int) -> None:
            """Sets this size to the least multiple of `unit` above `good` that fails."""
            below, bad = good // unit, best.sizes[name] // unit
            middle = below + 1  # With sizes that are powers of two, the edge is often right there.
            while bad - below > 1:
                below, bad = (below, middle) if fails({**best.sizes, name: middle * unit}) else (middle, bad)
                middle = (below + bad) // 2

        def growth(name: str) -> int:
            return best.sizes[name] // self._original[name]

        names = [name for name in best.sizes if growth(name) > 1]
        while names:
            name = max(names, key=growth)
            # Large strides first, since a grid's limit lies far below the shape at which it was seen.
            if not any(
                growth(name) >= n and fails({**best.sizes, name: best.sizes[name] // n})
                for n in (64, 2)[kind != "grid-limit" :]
            ):
                names.remove(name)
        if grown := [name for name in best.sizes if growth(name) > 1]:
            name = max(grown, key=growth)
            unit = self._original[name]
            least(name, unit, best.sizes[name] // 2)
            least(name, 1, best.sizes[name] - unit)


def _volume(run: Run) -> int:
    return sum(buffer.reach for launch in thinned(run.recorded.launches) for buffer in launch.buffers)
