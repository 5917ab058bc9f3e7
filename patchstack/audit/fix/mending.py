"""Chooses the casts. For each kernel, candidates are added until nothing wraps, and then each is taken out again
unless a wrap comes back without it. Every choice is made by auditing the edited source.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from patchstack.audit.analysis.check import Checker
from patchstack.audit.budget import OverBudget
from patchstack.audit.fix import patch
from patchstack.audit.fix.casts import Cast, Rank
from patchstack.audit.fix.trial import Trials, conversions, lowering_of
from patchstack.audit.host.lower import lowering_ahead
from patchstack.audit.ir import Site
from patchstack.audit.launch import Launch, Unsupported
from patchstack.audit.packages import short_path
from patchstack.audit.report import Finding, Remark, Report
from patchstack.progress import log

_WRAPS = ("offset-wrap", "data-wrap")
_ROUNDS = 4  # Mending one wrap can bring another to light, in a launch that was not yet looked at.
_WHY_LEFT = {
    "grid-limit": "the host must fold that axis into the grid's first",
    "narrowing": "the sum needs a wider float, or a scale",
}

Problems = set[Site | Remark]


@dataclass
class Fix:
    """`left` and `not_analysed` are what an audit of the patched source says."""

    patch: Path | None = None
    casts: int = 0
    mended: list[Finding] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)
    not_analysed: list[Remark] = field(default_factory=list)

    def __str__(self) -> str:
        lines = ["No patch was written: there is no wrap that a cast mends."]
        if self.patch:
            lines = [
                f"Wrote {self.patch}. Values widened: {self.casts}; wraps gone in a second audit: {len(self.mended)}."
            ]
        for finding in self.left:
            why = _WHY_LEFT.get(finding.kind, "no cast removes it that is sure to compile in every branch")
            lines.append(f"Not mended: {finding.file}:{finding.line}: {finding.kind} in {finding.kernel}; {why}")
        return "\n".join([*lines, *(f"Not analysed: {gap}" for gap in self.not_analysed)])


def mend(launches: list[Launch], file: Path, any_layout: bool = False, top: Path | None = None) -> Fix:
    """Writes the patch, if there is a wrap that it mends. With `any_layout`, it widens every base offset too.

    Its paths start at `top`, or else at the folder that holds each file's package.
    """
    trials = Trials()
    casts: list[Cast] = []
    before, checker = _audit(trials, casts, launches)
    after = before
    witnesses: dict[tuple[str, str], list[Launch]] = {}
    layouts = _one_of_each_variant(launches) if any_layout and _wraps(before) else {}
    for number in range(_ROUNDS):
        fresh: dict[tuple[str, str], list[Launch]] = {kernel: [] for kernel in layouts if number == 0}
        fresh |= _witnesses(checker, launches)
        fresh = {k: seen for k, seen in fresh.items() if k not in witnesses or any(s not in witnesses[k] for s in seen)}
        if not fresh:
            break
        for kernel, seen in fresh.items():
            log.info("Mending %s", kernel[1])
            witnesses[kernel] = [*witnesses.get(kernel, []), *seen]
            casts = _Kernel(trials, witnesses[kernel], layouts.get(kernel, []), casts).mended()
        log.info("Auditing the patched source")
        after, checker = _audit(trials, casts, launches)
    doubtful = {gap.subject.partition(",")[0] for gap in after.not_analysed if gap not in before.not_analysed}
    remaining = {(finding.kernel, finding.file, finding.line) for finding in _wraps(after)}
    mended = [f for f in _wraps(before) if (f.kernel, f.file, f.line) not in remaining and f.kernel not in doubtful]
    if not mended:
        return Fix(left=before.findings, not_analysed=before.not_analysed)
    modules = {f.fn.__code__.co_filename: f.fn.__module__ for launch in launches for f in trials.functions(launch)}
    changes = []
    for source in map(trials.source, sorted({cast.file for cast in casts})):
        is_inside = top and Path(source.file).is_relative_to(top)
        path = (
            Path(source.file).relative_to(top or "")
            if is_inside
            else Path(short_path(source.file, modules[source.file]))
        )
        changes.append(patch.Change(path, source.text, b"".join(source.edited(casts))))
    file.write_bytes(patch.as_mail(changes, mended, any_layout))
    return Fix(file, len(casts), mended, after.findings, after.not_analysed)


def _wraps(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.kind in _WRAPS]


def _audit(trials: Trials, casts: list[Cast], launches: list[Launch]) -> tuple[Report, Checker]:
    checker = Checker()
    with trials.applied(casts, launches) as edited, lowering_ahead(edited):
        return checker.run(edited), checker


def _witnesses(checker: Checker, launches: list[Launch]) -> dict[tuple[str, str], list[Launch]]:
    """For each kernel, the launches that showed its own wraps."""
    found: dict[tuple[str, str], dict[int, Launch]] = {}
    for key, finding in checker.findings.items():
        seen, number = checker.witnesses[key], checker.positions[key]
        if finding.kind in _WRAPS and finding.kernel == seen.kernel:
            found.setdefault((seen.file, seen.kernel), {})[number] = launches[number]
    return {kernel: list(each.values()) for kernel, each in found.items()}


def _one_of_each_variant(launches: Iterable[Launch]) -> dict[tuple[str, str], list[Launch]]:
    """For each kernel, one launch for each setting of its switches: the first, whose strides are the smallest."""
    found: dict[tuple[str, str], dict[str, Launch]] = {}
    for launch in launches:
        switches = [pair for pair in lowering_of(launch).inputs[2].items() if isinstance(pair[1], bool | None)]
        found.setdefault((launch.file, launch.kernel), {}).setdefault(repr(switches), launch)
    return {kernel: list(each.values()) for kernel, each in found.items()}


class _Kernel:
    def __init__(self, trials: Trials, witnesses: list[Launch], variants: list[Launch], fixed: list[Cast]) -> None:
        self._trials, self._witnesses, self._fixed = trials, witnesses, fixed
        self._variants = [launch for launch in variants if _conversions(launch) is not None]
        self._launches = [*witnesses, *self._variants]
        self._conversions = [_conversions(launch) for launch in self._launches]
        self._spread = trials.spread(self._launches)
        self._risks = self._spread.risks(fixed)

    def mended(self) -> list[Cast]:
        """The casts that were there, and those that this kernel needs."""
        chosen: list[Cast] = []
        problems = at_first = self._problems(chosen) or set()
        for rank in (Rank.INDEX, Rank.FACTOR, Rank.TERM, Rank.TILE, Rank.TILE):
            fresh = [
                cast for cast in self._candidates(problems) if cast.rank <= rank and cast not in chosen + self._fixed
            ]
            if fresh:
                chosen, problems = self._with_those_that_compile(chosen, problems, fresh)
        if len(problems) >= len(at_first):
            return self._fixed
        # Values that a loop carries from one to another compile only if all of them are wide, or none.
        carried = [cast for cast in chosen if cast.rank == Rank.DEFINITION]
        least_wanted = sorted(chosen, key=lambda cast: (cast in carried, cast.rank, -len(cast.insertions)))[::-1]
        singles = [[cast] for cast in least_wanted]
        for spare in (*singles, *map(list, combinations(carried, 2)), carried):
            without = [cast for cast in chosen if cast not in spare]
            if len(chosen) - len(without) == len(spare) > 0 and self._problems(without, allowed=problems) is not None:
                chosen = without
        if self._variants:  # Any layout is asked for, so branches that were not launched need the same casts.
            wider = [self._trials.source(cast.file).in_every_address(cast) for cast in chosen]
            chosen = wider if wider != chosen and self._problems(wider, allowed=problems) is not None else chosen
        return [*self._fixed, *chosen]

    def _candidates(self, problems: Problems) -> list[Cast]:
        sites = [site for site in problems if isinstance(site, Site)]
        sites = [site for site in sites if any(self._trials.owns(launch, site) for launch in self._launches)]
        return [
            cast
            for file in sorted({site.file for site in sites})
            for cast in self._trials.source(file).candidates(site.line for site in sites if site.file == file)
        ]

    def _with_those_that_compile(
        self, chosen: list[Cast], problems: Problems, fresh: list[Cast]
    ) -> tuple[list[Cast], Problems]:
        """A block pointer takes only 32-bit offsets, and a value that a loop carries must keep its type."""
        if (found := self._problems([*chosen, *fresh])) is not None:
            return [*chosen, *fresh], found
        if len(fresh) > 1:
            for half in (fresh[: len(fresh) // 2], fresh[len(fresh) // 2 :]):
                chosen, problems = self._with_those_that_compile(chosen, problems, half)
        return chosen, problems

    def _problems(self, casts: list[Cast], allowed: Problems | None = None) -> Problems | None:
        """None if the casts might break the kernel, or leave a problem that is not allowed."""
        if self._spread.risks([*self._fixed, *casts]) - self._risks:
            return None
        found: Problems = set()
        with self._trials.applied([*self._fixed, *casts], self._launches) as launches:
            for number, launch in enumerate(launches):
                if _conversions(launch) != self._conversions[number]:
                    return None
                if number < len(self._witnesses):
                    report = Checker().run([launch])
                    found |= {Site(finding.file, finding.line) for finding in _wraps(report)} | {*report.not_analysed}
                else:
                    found |= self._trials.narrow_base_offsets(launch)
                if allowed is not None and not found <= allowed:
                    return None
        return found


def _conversions(launch: Launch) -> int | None:
    """None if it does not compile."""
    try:
        return conversions(launch)
    except (Unsupported, OverBudget):
        return None
