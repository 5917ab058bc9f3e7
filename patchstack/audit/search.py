"""The audit of one call, and the search for the first size at which a call fails."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

from patchstack.audit.analysis.check import Checker, check
from patchstack.audit.analysis.families import Families
from patchstack.audit.canary import doubts_about_triton
from patchstack.audit.host.lower import lowering_ahead
from patchstack.audit.host.record import Recording, record
from patchstack.audit.launch import Launch
from patchstack.audit.report import Finding, Remark, Report
from patchstack.errors import PatchstackError
from patchstack.progress import log

_AHEAD = 10  # How many sizes of a search are recorded at once, so that one walk can clear a kernel at all of them.
_ERRORS = ("offset-wrap", "grid-limit")


def audit(function: Callable[..., object], /, **sizes: int) -> Report:
    """Call `function(**sizes)` with no GPU, and check every Triton kernel that it launches."""
    return report_on(record(function, sizes))


def find(function: Callable[..., object], name: str, lo: int, hi: int, /, **sizes: int) -> Report:
    """The audit at the first value of `name` in `lo..hi` that has an error, or at `hi` if none has."""
    return Search(function, name, sizes).first_failure(lo, lo, hi)


def doublings(start: int, hi: int) -> list[int]:
    sizes = [start]
    while sizes[-1] < hi:
        sizes.append(min(max(2 * sizes[-1], sizes[-1] + 1), hi))
    return sizes


class Search:
    """Audits of one function at several values of one argument. Unless `every_config`, autotune configs are sampled."""

    def __init__(
        self, function: Callable[..., object], name: str, sizes: dict[str, int], every_config: bool = True
    ) -> None:
        self._function, self._name, self._sizes, self._every_config = function, name, sizes, every_config
        self._families = Families()
        self._gaps: dict[Remark, None] = {}
        self._assumptions: dict[str, Remark] = {}
        self.recording = cache(self._record)
        self.report = cache(self._report)

    def first_failure(self, lo: int, start: int, hi: int) -> Report:
        """Sizes double from `start` until one fails, and the edge is bisected from there.

        Trying `hi` first would not do: Triton passes a stride of 2**31 or more in 64 bits, so a larger size can be
        right again.
        """
        if lo > hi:
            raise PatchstackError(f"the range {lo}:{hi} of {self._name} is empty", "Give the smaller end first.")
        sizes, good = doublings(start, hi), lo - 1
        for number, size in enumerate(sizes):
            if number % _AHEAD == 0:
                self._families = Families(self.launches(sizes[number : number + _AHEAD]))
            if self.report(size).errors:
                bad = self._edge(good, size)
                return replace(self.report(bad), first_bad=bad, not_analysed=list(self._gaps))
            good = size
        return replace(self.report(hi), not_analysed=list(self._gaps), assumptions=list(self._assumptions.values()))

    def launches(self, sizes: list[int]) -> list[Launch]:
        """At each size in turn, for as long as the function takes them."""
        launches: list[Launch] = []
        with suppress(PatchstackError):
            for size in sizes:
                launches += self.recording(size).launches
        return launches

    def _edge(self, good: int, bad: int) -> int:
        """Bisecting looks only at the launches that are known to fail. The size before their edge is then audited."""
        while bad - good > 1:
            suspects, below = self.report(bad).errors, good
            while bad - below > 1:
                middle = (below + bad) // 2
                if failing := self._failing(suspects, middle):
                    suspects, bad = failing, middle
                else:
                    below = middle
            good, bad = (good, below) if below > good and self.report(below).errors else (below, bad)
        return bad

    def _failing(self, suspects: list[Finding], size: int) -> list[Finding]:
        """The first error among the suspects' kernels. Others may have made the integers that one of them loads."""
        known = [(finding.kernel, finding.config) for finding in suspects]
        launches = self.recording(size).launches
        errors = check((each for each in launches if (each.kernel, each.config) in known), until=_ERRORS).errors
        return errors or check((each for each in launches if _has_integers(each)), until=_ERRORS).errors

    def _record(self, size: int) -> Recording:
        return record(self._function, self._sizes | {self._name: size}, self._every_config)

    def _report(self, size: int) -> Report:
        log.info("Auditing %s=%d", self._name, size)
        report = report_on(self.recording(size), self._families)
        self._gaps |= dict.fromkeys(report.not_analysed)
        self._assumptions |= {remark.subject: remark for remark in report.assumptions}
        return report


def _has_integers(launch: Launch) -> bool:
    return any(buffer.contents.lineage for buffer in launch.buffers)


def report_on(recorded: Recording, families: Families | None = None) -> Report:
    with _no_collection(), lowering_ahead(recorded.launches):
        report = Checker(families).run(recorded.launches)
    report.not_analysed += [*dict.fromkeys(recorded.gaps), *doubts_about_triton()]
    report.assumptions += dict.fromkeys(recorded.assumptions)
    if not recorded.launches:
        report.not_analysed.append(Remark("everything", "no Triton kernel was launched"))
    return report


@contextmanager
def _no_collection() -> Iterator[None]:
    """Analysis makes millions of small objects, and each full collection would walk all of torch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
