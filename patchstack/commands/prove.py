"""`test`: run each patch's tests with its fix and, to prove it, without."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

from patchstack.engine.replay import Applied, Step, replaying
from patchstack.errors import PatchstackError
from patchstack.git.merge import Merger, Pick
from patchstack.git.objects import Objects, Tree, advance, reverse
from patchstack.progress import log
from patchstack.python.runner import FAILURES, Outcome, Runner, all_pass, is_test, test_files
from patchstack.stack.model import Stack
from patchstack.state import records
from patchstack.upstream.sources import Choice


@dataclass(frozen=True)
class Case:
    id: str
    with_fix: Outcome
    without_fix: Outcome | None

    @property
    def proves(self) -> bool:
        return self.with_fix.state == "passed" and self.without_fix is not None and self.without_fix.state in FAILURES


@dataclass(frozen=True)
class PatchReport:
    """docs/commands.md lists the verdicts."""

    name: str
    verdict: str
    ok: bool
    reason: str = ""
    tests: list[Case] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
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
class _Plan:
    """The trees that a patch's tests run on. `without` differs by the fix alone from `own`, else from the whole."""

    step: Step
    files: list[str]
    without: Tree | None = None
    own: Tree | None = None


def run(
    stack: Stack,
    spec: str | None,
    series: Sequence[str] | None,
    only: Sequence[str] | None,
    choice: Choice,
    runner: Runner,
    prove: bool,
    jobs: int | None,
) -> Report:
    pin, patches = stack.manifest.pin(spec), stack.select(series)
    for name in only or ():
        if stack.by_name.get(name) not in patches:
            raise PatchstackError(f"there is no patch {name!r} among those to apply", "Name it as SERIES/FILE.patch.")
    environment = runner.describe()
    workers = jobs or (1 if runner.device == "cuda" else os.cpu_count())
    with replaying(stack, choice) as replay, ThreadPoolExecutor(workers) as pool:
        applied = replay.apply(pin, patches)
        trial = _Trial(replay.objects, runner, pool)
        chosen = [at for at, step in enumerate(applied.steps) if not only or step.patch.name in only]
        try:
            started = [trial.start(applied.tree, _plan(stack, applied, at, prove)) for at in chosen]
            reports = []
            for plan, runs in started:
                reports.append(report := _judge(plan, prove, *(future.result() for future in runs)))
                log.info("[%d/%d] %s: %s", len(reports), len(started), report.name, report.verdict)
                _record(plan.step, report, pin.version, runner.device, environment, prove)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            runner.stop()
    return Report(pin.version, runner.device, environment, prove, reports)


def _plan(stack: Stack, applied: Applied, at: int, prove: bool) -> _Plan:
    step, settings = applied.steps[at], stack.manifest.test
    files = [file for file in test_files(settings, step.change) if file in applied.tree]
    undo = reverse({path: pair for path, pair in step.change.items() if not is_test(settings, path)})
    if not (prove and files and undo):
        return _Plan(step, files)
    merged = Merger(applied.objects, applied.tree).merge(Pick(undo, applied.tree))
    needed = any(step.patch in stack.needs(later.patch) for later in applied.steps[at + 1 :])
    if not merged.conflicts and not needed:
        return _Plan(step, files, advance(dict(applied.tree), merged.change))
    # Later patches build on this one and would break without it, which proves nothing. So leave them out of both.
    own = dict(applied.base.tree)
    for earlier in applied.steps[: at + 1]:
        advance(own, earlier.change)
    return _Plan(step, files, advance(dict(own), undo), own)


class _Trial:
    """Runs tests in the pool, each time in a fresh copy of the tree."""

    def __init__(self, objects: Objects, runner: Runner, pool: ThreadPoolExecutor) -> None:
        self.objects, self.runner, self.pool = objects, runner, pool
        self._git = Lock()

    def start(self, whole: Tree, plan: _Plan) -> tuple[_Plan, list[Future[list[Outcome]]]]:
        return plan, [self.pool.submit(self._run, tree, plan.files) for tree in (whole, plan.without, plan.own)]

    def _run(self, tree: Tree | None, files: Sequence[str]) -> list[Outcome]:
        if tree is None or not files:
            return []
        with tempfile.TemporaryDirectory(prefix="patchstack-") as folder:
            with self._git:
                self.objects.extract(tree, Path(folder))
            return self.runner.run(Path(folder), files)


def _judge(plan: _Plan, prove: bool, whole: list[Outcome], without: list[Outcome], own: list[Outcome]) -> PatchReport:
    name = plan.step.patch.name
    if not plan.files:
        if exempt := plan.step.edition.meta.trailers("Test-Exempt"):
            return PatchReport(name, "exempt", True, exempt[0])
        return PatchReport(name, "untested", not prove, "it has no test file; add one, or a Test-Exempt: trailer")
    before = {outcome.id: outcome for outcome in without}
    cases = [
        Case(one.id, one, before.get(one.id) or before.get(one.id.partition("::")[0]))
        for one in whole
        if one.state != "deselected"
    ]
    if not cases:
        return PatchReport(name, "other-device", True, "all its tests are for another device")
    if wrong := next((one for one in whole if one.state in (*FAILURES, "error")), None):
        return PatchReport(name, "error" if wrong.state == "error" else "failed", False, wrong.reason, cases)
    if not all_pass(whole):
        return PatchReport(name, "skipped", not prove, cases[0].with_fix.reason, cases)
    if plan.without is None:
        return PatchReport(name, "passed", True, "it adds tests and mends nothing" if prove else "", cases)
    mended = {one.id for one in (whole if plan.own is None else own) if one.state == "passed"}
    if any(case.proves and case.id in mended for case in cases):
        return PatchReport(name, "proven", True, tests=cases)
    if any(case.proves for case in cases):
        reason = "its tests pass only with later patches"
    elif idle := next((one for one in without if one.state in ("error", "skipped")), None):
        reason = f"without the fix: {idle.state}, which proves nothing ({idle.reason})"
    else:
        reason = "its tests pass without the fix"
    return PatchReport(name, "unproven", False, reason, cases)


def _record(step: Step, report: PatchReport, version: str, device: str, environment: str, prove: bool) -> None:
    tests = [
        {"id": case.id, "with_fix": case.with_fix.state, "without_fix": case.without_fix and case.without_fix.state}
        for case in report.tests
    ]
    record = {"version": version, "device": device, "environment": environment, "verdict": report.verdict}
    records.save("test", step.edition.diff.fingerprint, f"{version} {device} {prove}", record | {"tests": tests})
