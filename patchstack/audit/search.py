"""The audit of one call, and the search for the first size at which a call fails."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from patchstack.audit.analysis.check import check
from patchstack.audit.host.lower import lowering_ahead
from patchstack.audit.host.record import Recording, record
from patchstack.audit.report import Remark, Report
from patchstack.errors import PatchstackError
from patchstack.progress import log


def audit(function: Callable[..., object], /, **sizes: int) -> Report:
    """Call `function(**sizes)` with no GPU, and check every Triton kernel that it launches."""
    return report_on(record(function, sizes))


def find(function: Callable[..., object], name: str, lo: int, hi: int, /, **sizes: int) -> Report:
    """The audit at the first value of `name` in `lo..hi` that has an error, or at `hi` if none has."""
    return find_from(lo, function, name, lo, hi, sizes)


def find_from(
    start: int, function: Callable[..., object], name: str, lo: int, hi: int, sizes: dict[str, int]
) -> Report:
    """Sizes double from `start` until one fails, and the edge is bisected from there.

    Trying `hi` first would not do: Triton passes a stride of 2**31 or more in 64 bits, so a larger size can be right.
    """
    if lo > hi:
        raise PatchstackError(f"the range {lo}:{hi} of {name} is empty", "Give the smaller end first.")
    gaps: dict[Remark, None] = {}

    @cache
    def report(size: int) -> Report:
        log.info("Auditing %s=%d", name, size)
        found = audit(function, **sizes | {name: size})
        gaps.update(dict.fromkeys(found.not_analysed))
        return found

    def fails_in(kernels: set[str], size: int) -> bool:
        launches = record(function, sizes | {name: size}).launches
        return bool(
            check(
                [launch for launch in launches if launch.kernel in kernels], until=("offset-wrap", "grid-limit")
            ).errors
        )

    good, bad = lo - 1, start
    while not report(bad).errors:
        if bad == hi:
            return replace(report(hi), not_analysed=list(gaps))
        good, bad = bad, min(max(2 * bad, bad + 1), hi)
    # Bisecting looks only at the kernels that are known to fail. The size before their edge is then audited in full.
    while bad - good > 1:
        suspects, below = {finding.kernel for finding in report(bad).errors}, good
        while bad - below > 1:
            middle = (below + bad) // 2
            below, bad = (below, middle) if fails_in(suspects, middle) else (middle, bad)
        good, bad = (good, below) if report(below).errors else (below, bad)
    return replace(report(bad), first_bad=bad, not_analysed=list(gaps))


def report_on(recorded: Recording) -> Report:
    with _no_collection(), lowering_ahead(recorded.launches):
        report = check(recorded.launches)
    report.not_analysed += dict.fromkeys(recorded.gaps)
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
