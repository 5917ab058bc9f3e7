"""Checks launches in their order, each kernel within its budget, and gathers one report."""

import gc
import sys
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from patchstack.audit import budget
from patchstack.audit.analysis import outputs
from patchstack.audit.analysis.families import Families
from patchstack.audit.analysis.one_launch import Outcome, examine, grid_limits
from patchstack.audit.ir import Site
from patchstack.audit.launch import Buffer, Contents, Launch, Rejected, Unsupported
from patchstack.audit.report import Finding, Key, Remark, Report
from patchstack.progress import log

_QUIET_SECONDS = 5  # Progress is shown no more often than this.


def check(launches: Iterable[Launch], *, until: Container[str] = ()) -> Report:
    return Checker().run(launches, until)


class Checker:
    def __init__(self, families: Families | None = None) -> None:
        self._families = families or Families()
        self.findings: dict[Key, Finding] = {}
        self.witnesses: dict[Key, Launch] = {}  # For each finding, the launch that showed it.
        self.positions: dict[Key, int] = {}  # And that launch's place among all.
        self.exhausted: set[str] = set()  # The kernels that ran out of their budget.
        self._kernels: dict[str, None] = {}
        self._gaps: dict[Remark, None] = {}
        self._rejected: dict[Remark, None] = {}
        self._assumptions: dict[Remark, None] = {}
        self._settled: defaultdict[str, set[Site]] = defaultdict(set)
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._stored: dict[int, Contents] = {}  # What kernels have written, by the number of the storage.
        self._most: dict[int, int | None] = {}  # `Contents.most`, by the number of the values.
        self._outcomes: dict[object, Outcome] = {}

    def run(self, launches: Iterable[Launch], until: Container[str] = ()) -> Report:
        """A line is reported once for each kernel, however many launches and configs show its fault.

        Stops at the first finding of a kind in `until`.
        """
        launches = list(launches)
        shown = time.monotonic()
        for number, launch in enumerate(launches, 1):
            if time.monotonic() > shown + _QUIET_SECONDS:
                log.info("Checking %s (launch %d of %d)", launch.kernel, number, len(launches))
                shown = time.monotonic()
            self._add(launch, number - 1)
            if any(finding.kind in until for finding in self.findings.values()):
                break
        return self._report()

    def _add(self, launch: Launch, position: int) -> None:
        informed = replace(launch, arguments=tuple(map(self._informed, launch.arguments)))
        outcome = self._outcome(informed) if launch.kernel not in self.exhausted else Outcome()
        for finding in (*grid_limits(launch), *outcome.findings):
            self.findings.setdefault(finding.key, finding)
            self.witnesses.setdefault(finding.key, informed)
            self.positions.setdefault(finding.key, position)
        self._gaps |= dict.fromkeys(outcome.gaps)
        self._assumptions |= dict.fromkeys(outcome.assumptions)
        for buffer in informed.buffers:
            if buffer.name in outcome.indices:
                self._most.setdefault(buffer.contents.values, outcome.indices[buffer.name])
            if buffer.name in outcome.stored:
                most, earlier = outcome.stored[buffer.name].most, self._most.get(buffer.contents.values, 0)
                self._most[buffer.contents.values] = outputs.greater(most, earlier)
                for storage in buffer.contents.lineage[:1]:
                    self._stored[storage] = outputs.combined(
                        outcome.stored[buffer.name], self._stored.get(storage, _NEW)
                    )

    def _informed(self, argument: Buffer | int | None) -> Buffer | int | None:
        """With what earlier kernels stored in it, or in a tensor that it was computed from."""
        if not isinstance(argument, Buffer):
            return argument
        contents = argument.contents
        for storage in contents.lineage:
            contents = outputs.combined(contents, self._stored.get(storage, _NEW))
        contents = replace(contents, most=self._most.get(contents.values) if contents.values else None)
        return argument if contents == argument.contents else replace(argument, contents=contents)

    def _outcome(self, launch: Launch) -> Outcome:
        outcome, started = Outcome(), time.thread_time()
        try:
            with budget.watched(self._spent[launch.kernel]), deep_recursion():
                identity = launch.lower(), launch.grid, _anonymous(launch)
                if identity in self._outcomes:
                    return self._outcomes[identity]
                if not self._families.clears(launch):
                    examine(launch, self._settled[launch.kernel], outcome)
                self._outcomes[identity] = outcome
                self._kernels[launch.kernel] = None
        except (budget.OverBudget, MemoryError) as error:
            outcome.gaps.append(Remark(launch.kernel, str(error) or "it ran out of memory"))
            self.exhausted.add(launch.kernel)
            self._kernels.pop(launch.kernel, None)
            log.info("%s is not analysed: %s", launch.kernel, outcome.gaps[-1].reason)
        except Unsupported as error:
            if isinstance(error, Rejected) and launch.config:
                self._rejected[Remark(launch.kernel, str(error))] = None
            else:
                outcome.gaps.append(Remark(launch.kernel, str(error)))
        except Exception as error:  # One kernel that defeats the analysis must not hide what the others show.
            outcome.gaps.append(Remark(launch.kernel, f"the analysis failed with {error!r}"))
        finally:
            self._spent[launch.kernel] += time.thread_time() - started
        if launch.kernel in self.exhausted:
            gc.collect()
        return outcome

    def _report(self) -> Report:
        gaps = [*self._gaps, *(gap for gap in self._rejected if gap.subject not in self._kernels)]
        order = {kernel: n for n, kernel in enumerate(dict.fromkeys(f.kernel for f in self.findings.values()))}
        findings = [
            finding
            for finding in self.findings.values()
            if finding.kind != "data-wrap" or replace(finding, kind="offset-wrap").key not in self.findings
        ]
        findings.sort(key=lambda finding: (order[finding.kernel], finding.file, finding.line))
        return Report(findings, list(self._kernels), gaps, list(self._assumptions))


_NEW = Contents()


def _anonymous(launch: Launch) -> tuple[object, ...]:
    """Its arguments, with storages numbered afresh, so that the same launch on other tensors is examined once."""
    numbers: dict[tuple[int, ...], int] = {}
    return tuple(
        replace(each, contents=replace(each.contents, values=0, lineage=(numbers.setdefault(own, len(numbers)),)))
        if isinstance(each, Buffer) and (own := each.contents.lineage[:1])
        else each
        for each in launch.arguments
    )


@contextmanager
def deep_recursion() -> Iterator[None]:
    """A lane's term is worked out by recursion over its operations, of which an unrolled loop has thousands."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 12_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
