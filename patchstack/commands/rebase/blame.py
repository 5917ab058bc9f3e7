"""Explaining a conflict: the upstream commit behind it, and whether upstream has mended the fault its own way."""

import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from patchstack.engine.carry import Carried
from patchstack.engine.landed import Classifier
from patchstack.errors import PatchstackError
from patchstack.git import history as git_history
from patchstack.git.objects import Commit, advance
from patchstack.progress import log
from patchstack.python import runner
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream.target import History


def first_bad(
    stack: Stack, history: History, target: Pin, carried: Sequence[Carried], conflicts: Sequence[Carried]
) -> dict[str, Commit]:
    """For each conflict, the commit that first broke the patch, if upstream's history is at hand and tells."""
    try:
        good, bad = history.commit(stack.manifest.base_pin), history.commit(target)
    except PatchstackError as error:
        log.warning("warning: the commit behind a conflict is not named: %s", error.problem)
        return {}
    found = {}
    for one in conflicts if bad else []:
        log.info("bisecting for %s", one.patch.name)
        if bad and (commit := _bisect(history, carried, one, good, bad)):
            found[one.patch.name] = history.objects.log("-1", commit)[0]
    return found


def _bisect(history: History, carried: Sequence[Carried], one: Carried, good: str | None, bad: str) -> str | None:
    picks = [other.pick for other in carried if other.pick.change.keys() & one.pick.change.keys()]

    @cache
    def is_bad(commit: str) -> bool:
        judge = Classifier(history.objects, history.objects.tree(commit), picks)
        for pick in picks:
            verdict = judge.classify(pick)
            if pick is one.pick:
                break
            judge.take(verdict.change)
        return verdict.state == "conflict"

    return git_history.first_bad(history.mirror.repo, good, bad, one.pick.change, is_bad) if is_bad(bad) else None


def tests_pass(stack: Stack, history: History, target: Pin, conflicts: Sequence[Carried]) -> dict[str, bool]:
    """For each conflict whose tests could be run, whether they pass on the target without any patch."""
    settings = stack.manifest.test
    tested = [(one, files) for one in conflicts if (files := runner.test_files(settings, one.pick.change))]
    if not tested:
        return {}
    try:
        tests = runner.Runner(settings, "cpu")
    except PatchstackError as error:
        log.warning("warning: the tests of conflicting patches were not tried on upstream: %s", error.problem)
        return {}
    results = {}
    for one, files in tested:
        log.info("trying the tests of %s on plain %s", one.patch.name, target.version)
        own = {path: entries for path, entries in one.pick.change.items() if runner.is_test(settings, path)}
        with tempfile.TemporaryDirectory(prefix="patchstack-") as folder:
            tree = advance(dict(history.base(target).tree), own)
            outcomes = tests.run(history.objects.extract(tree, Path(folder)), files)
        if runner.all_pass(outcomes) or any(outcome.state in runner.FAILURES for outcome in outcomes):
            results[one.patch.name] = runner.all_pass(outcomes)
    return results
