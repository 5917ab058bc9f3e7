"""`test`: run each patch's tests with its fix and, to prove it, without.

A proof takes four runs, one after the other and each in a fresh copy of the tree:

    1. without the fix, all tests    first, so that nothing left behind by a run with the fix can make them fail
    2. with the fix, all tests
    3. with the fix, one test        the quickest that failed in 1 and passed in 2: it must pass again
    4. without the fix, that test    and it must fail again, so the difference is the fix and not the order of the runs
"""

import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

from patchstack.engine.replay import Applied, replaying
from patchstack.engine.stack_classifier import Step
from patchstack.errors import PatchstackError
from patchstack.git.merge import Merger, Pick
from patchstack.git.objects import GITLINK, Change, Objects, Tree, advance, reverse
from patchstack.progress import log
from patchstack.python import layout
from patchstack.python.runner import PREPARE, Runner, is_test, test_files
from patchstack.stack.model import Stack
from patchstack.state import records
from patchstack.upstream import pins, running
from patchstack.upstream.new_names import Fix
from patchstack.upstream.outcomes import FAILURES, Outcome, all_pass
from patchstack.upstream.sources import Choice, Sources


@dataclass(frozen=True)
class Case:
    id: str
    with_fix: Outcome
    without_fix: Outcome | None


@dataclass(frozen=True)
class PatchReport:
    """docs/fork/proving.md lists the verdicts."""

    name: str
    verdict: str
    ok: bool
    reason: str = ""
    tests: list[Case] = field(default_factory=list)


@dataclass(frozen=True)
class ProofReport:
    version: str
    device: str
    environment: str
    prove: bool
    patches: list[PatchReport]

    @property
    def ok(self) -> bool:
        """Nothing is wrong, and something ran."""
        ran = any(case.with_fix.state == "passed" for patch in self.patches for case in patch.tests)
        return ran and all(patch.ok for patch in self.patches)


@dataclass(frozen=True)
class _Comparison:
    """Two trees that differ by a patch's fix alone."""

    with_fix: Tree
    without_fix: Tree
    fix: Fix
    before: Tree  # the stack up to the patch, without it


def run(
    stack: Stack,
    spec: str | None,
    series: Sequence[str] | None,
    only: Sequence[str] | None,
    choice: Choice,
    runner: Runner,
    prove: bool,
    jobs: int | None,
    quick: bool = False,
) -> ProofReport:
    """With `quick`, the run without a fix ends at its first failure."""
    environment = runner.describe()
    workers = jobs or (1 if runner.device == "cuda" else os.cpu_count())
    with replaying(stack, choice) as replay, ThreadPoolExecutor(workers) as pool:
        pin = pins.select(stack, replay.sources, spec)
        patches = stack.select(series, pin)
        named = stack.chosen(None, only)
        if outside := sorted(patch.name for patch in (named or set()).difference(patches)):
            raise PatchstackError(f"{outside[0]} is not in the series to apply", "Leave out --series.")
        applied = replay.apply(pin, patches)
        trials = _Trials(replay.sources, applied, runner, quick)
        chosen = [step for step in applied.steps if not named or step.patch in named]
        comparisons = [_comparison(stack, applied, step) if prove else None for step in chosen]
        reports = []
        try:
            started = [pool.submit(trials.judge, *pair, prove) for pair in zip(chosen, comparisons, strict=True)]
            for step, future in zip(chosen, started, strict=True):
                reports.append(report := future.result())
                log.info("[%d/%d] %s: %s", len(reports), len(chosen), report.name, report.verdict)
                _record(step, report, pin.version, runner.device, environment, prove)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            runner.stop()
    return ProofReport(pin.version, runner.device, environment, prove, reports)


def _comparison(stack: Stack, applied: Applied, step: Step) -> _Comparison | None:
    """None where there is nothing to compare: the patch has no tests, or nothing else."""
    fix = {path: pair for path, pair in step.change.items() if not is_test(stack.manifest.test, path)}
    if not fix or not test_files(stack.manifest.test, step.change):
        return None
    at, added = applied.steps.index(step), _read_fix(applied.objects, fix)
    merged = Merger(applied.objects, applied.tree).merge(Pick(reverse(fix), applied.tree))
    needed = any(step.patch in stack.needs(later.patch, applied.pin) for later in applied.steps[at + 1 :])
    before = dict(applied.base.tree)
    for earlier in applied.steps[:at]:
        advance(before, earlier.change)
    if not merged.conflicts and not needed:
        return _Comparison(applied.tree, advance(dict(applied.tree), merged.change), added, before)
    # Later patches build on this one and would break without it, which proves nothing. So leave them out of both.
    own = advance(dict(before), step.change)
    return _Comparison(own, advance(dict(own), reverse(fix)), added, before)


def _read_fix(objects: Objects, fix: Change) -> Fix:
    def texts(side: int) -> dict[str, str]:
        entries = {path: entry for path, pair in fix.items() if (entry := pair[side]) and entry.mode != GITLINK}
        return {path: objects.read(entry.blob).decode(errors="replace") for path, entry in entries.items()}

    return Fix.between(texts(0), texts(1))


class _Trials:
    """Judges patches, one a thread."""

    def __init__(self, sources: Sources, applied: Applied, runner: Runner, quick: bool) -> None:
        self.sources, self.runner, self.quick, self.whole = sources, runner, quick, applied.tree
        self.patched = {path for step in applied.steps for path in step.change}
        self.code = {path for path in (*applied.base.tree, *self.patched) if not is_test(runner.settings, path)}
        self.layout = layout.of(self.whole, self.patched & self.code)
        self.git = Lock()

    def judge(self, step: Step, comparison: _Comparison | None, prove: bool) -> PatchReport:
        name = step.patch.name
        if not (files := [file for file in test_files(self.runner.settings, step.change) if file in self.whole]):
            if exempt := step.variant.meta.trailers("Test-Exempt"):
                return PatchReport(name, "exempt", True, exempt[0])
            if step.change and not step.change.keys() & self.code:
                return PatchReport(name, "exempt", True, "it changes only files that tests use")
            return PatchReport(name, "untested", not prove, "it has no test file; add one, or a Test-Exempt: trailer")
        with tempfile.TemporaryDirectory(prefix="patchstack-") as folder:
            copies = _Copies(self, Path(folder), files)
            without = copies.run(comparison.without_fix, first_failure=self.quick) if comparison else []
            cases = _cases(copies.run(self.whole), without)
            outcomes = [case.with_fix for case in cases]
            if not cases:
                return PatchReport(name, "other-device", True, "all its tests are for another device")
            if wrong := next((one for one in outcomes if one.state in (*FAILURES, "error")), None):
                return PatchReport(name, "error" if wrong.state == "error" else "failed", False, wrong.reason, cases)
            if not all_pass(outcomes):
                return PatchReport(name, "skipped", not prove, outcomes[0].reason, cases)
            if not comparison:
                return PatchReport(name, "passed", True, "it adds tests and mends nothing" if prove else "", cases)
            verdict, reason = self._prove(copies, comparison, cases)
            if self.quick and verdict != "proven" and any(case.without_fix is None for case in cases):
                cases = _cases(outcomes, copies.run(comparison.without_fix))  # A later test may yet prove it.
                verdict, reason = self._prove(copies, comparison, cases)
        return PatchReport(name, verdict, verdict != "unproven", reason, cases)

    def _name_missed(self, comparison: _Comparison, outcome: Outcome) -> str | None:
        def code_before(path: str) -> str | None:
            if not (entry := comparison.before.get(path)) or path not in self.code:
                return "" if path in self.code else None
            with self.git:
                return self.sources.objects.read(entry.blob).decode(errors="replace")

        return comparison.fix.name_missed(outcome.detail, code_before) if outcome.state in ("failed", "error") else None

    def _finds_fault(self, comparison: _Comparison, outcome: Outcome | None) -> bool:
        return outcome is not None and outcome.state in FAILURES and not self._name_missed(comparison, outcome)

    def _prove(self, copies: "_Copies", comparison: _Comparison, cases: Sequence[Case]) -> tuple[str, str]:
        """The verdict and its reason, for a patch whose tests pass with it."""
        passed = [(case, case.without_fix) for case in cases if case.with_fix.state == "passed" and case.without_fix]
        if proving := {
            c.id: c.with_fix.seconds + one.seconds for c, one in passed if self._finds_fault(comparison, one)
        }:
            problem = self._repeat(copies, comparison, proving, only=min(proving, key=proving.__getitem__))
            if problem and len(cases) > 1 and not self.runner.settings.command:  # It may need the tests before it.
                problem = self._repeat(copies, comparison, proving, only=None)
            return ("unproven", problem) if problem else ("proven", "")
        if missed := next(filter(None, (self._name_missed(comparison, one) for _, one in passed)), None):
            return "feature", f"without the patch, its tests only miss what it adds, such as {missed}"
        if idle := next((one for _, one in passed if one.state in ("error", "skipped")), None):
            return "unproven", f"without the fix: {idle.state}, which proves nothing ({idle.reason})"
        return "unproven", "its tests pass without the fix" if passed else "its tests do not exist without the fix"

    def _repeat(
        self, copies: "_Copies", comparison: _Comparison, proving: Collection[str], only: str | None
    ) -> str | None:
        """Runs 3 and 4. Says what is wrong, unless one of the `proving` tests gives both of its results again."""
        again = [one for one in copies.run(comparison.with_fix, only) if one.id in proving and one.state == "passed"]
        if not again and comparison.with_fix is not self.whole:
            return "its tests pass only with later patches, or only once"
        cases = _cases(again, copies.run(comparison.without_fix, only)) if again else []
        if any(self._finds_fault(comparison, case.without_fix) for case in cases):
            return None
        return "its tests gave another result when repeated: they depend on chance, or on what an earlier run left"


class _Copies:
    """Runs one patch's tests, each time in a fresh copy of a tree. The stack's `prepare` is run once for a tree."""

    def __init__(self, trials: _Trials, folder: Path, files: Sequence[str]) -> None:
        self.trials, self.folder, self.files = trials, folder, files

    def run(self, tree: Tree, only: str | None = None, first_failure: bool = False) -> list[Outcome]:
        trials, runner = self.trials, self.trials.runner
        # A prepared tree comes back at the same path, since build systems write that down.
        work, kept = self.folder / f"{id(tree):x}", self.folder / f"{id(tree):x}-prepared"
        shutil.rmtree(work, ignore_errors=True)
        if kept.exists():
            shutil.copytree(kept, work, symlinks=True)
        else:
            with trials.git:
                running.write_tree(trials.sources, tree, work, trials.patched)
            if failure := runner.prepare(work, self.files):
                return failure
            if runner.settings.prepare:
                shutil.copytree(work, kept, symlinks=True)
        return runner.run_prepared(work, self.files, trials.layout, only, first_failure)


def _cases(with_fix: Sequence[Outcome], without_fix: Sequence[Outcome]) -> list[Case]:
    """Each test with its two outcomes. Where a whole file or command gave one outcome, that stands for its tests."""
    before = {outcome.id: outcome for outcome in without_fix if outcome.state != "deselected"}
    return [
        Case(one.id, one, before.get(one.id) or before.get(one.id.partition("::")[0]) or before.get(PREPARE))
        for one in with_fix
        if one.state != "deselected"
    ]


def _record(step: Step, report: PatchReport, version: str, device: str, environment: str, prove: bool) -> None:
    tests = [
        {"id": case.id, "with_fix": case.with_fix.state, "without_fix": case.without_fix and case.without_fix.state}
        for case in report.tests
    ]
    record = {"version": version, "device": device, "environment": environment, "verdict": report.verdict}
    records.save("test", step.variant.diff.fingerprint, f"{version} {device} {prove}", record | {"tests": tests})
