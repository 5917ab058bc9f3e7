"""Explaining a conflict: the upstream commit behind it, and whether upstream has mended the fault its own way."""

import tempfile
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

from patchstack.engine.carry import Carried
from patchstack.engine.landed import Classifier
from patchstack.engine.replay import Replay
from patchstack.errors import PatchstackError
from patchstack.git import history
from patchstack.git.merge import Pick
from patchstack.git.objects import Commit, advance
from patchstack.progress import log
from patchstack.python import runner
from patchstack.stack import upstreaming
from patchstack.stack.manifest import Pin
from patchstack.upstream import running
from patchstack.upstream.outcomes import FAILURES, all_pass


def first_bad(
    replay: Replay, target: Pin, carried: Sequence[Carried], conflicts: Sequence[Carried]
) -> dict[str, Commit]:
    """For each conflict, the commit that first broke the patch, if upstream's history is at hand and tells."""
    sources = replay.sources
    try:
        good, bad = sources.commit(replay.stack.manifest.base_pin), sources.commit(target)
    except PatchstackError as error:
        log.warning("warning: the commit behind a conflict is not named: %s", error.problem)
        return {}
    if not bad:
        return {}
    search, found = _Search(replay, carried, good, bad), {}
    for one in conflicts:
        log.info("bisecting for %s", one.patch.name)
        if commit := search.bisect(one):
            found[one.patch.name] = search.describe(commit)
    return found


class _Search:
    """Bisections between two commits. They all start with the same steps, so trees are remembered."""

    def __init__(self, replay: Replay, carried: Sequence[Carried], good: str | None, bad: str) -> None:
        self.objects, self.carried, self.good, self.bad = replay.objects, carried, good, bad
        self.sources = replay.sources
        self.tree = lru_cache(maxsize=32)(self.objects.tree)
        self.describe = cache(self.objects.show)

    def _picks(self, one: Carried) -> list[Pick]:
        """The patch and those around it on its files or, if it applies without them, the patch alone."""
        home = Classifier(self.objects, self.sources.base(one.variant.base).tree)
        if home.classify(one.pick).state == "clean":
            return [one.pick]
        return [other.pick for other in self.carried if other.pick.change.keys() & one.pick.change.keys()]

    def bisect(self, one: Carried) -> str | None:
        picks = self._picks(one)

        @cache
        def is_bad(commit: str) -> bool:
            classifier = Classifier(self.objects, self.tree(commit), picks)
            for pick in picks:
                verdict = classifier.classify(pick)
                if pick is one.pick:
                    break
                classifier.take(verdict.change)
            return verdict.state == "conflict"

        if not is_bad(self.bad):
            return None
        return history.first_bad(self.sources.mirror.repo, self.good, self.bad, one.pick.change, is_bad)


def tests_pass(replay: Replay, target: Pin, conflicts: Sequence[Carried]) -> dict[str, bool]:
    """For each conflict whose tests could be run, whether they pass on the target without any fix."""
    settings = replay.stack.manifest.test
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
        helpers = [other.main for other in replay.stack.patches if upstreaming.is_test_helper(other)]
        tree = dict(replay.sources.base(target).tree)
        for pick in (*replay.picks(helpers), one.pick):
            advance(tree, {path: entries for path, entries in pick.change.items() if runner.is_test(settings, path)})
        with tempfile.TemporaryDirectory(prefix="patchstack-") as folder:
            outcomes = tests.run(running.write_tree(replay.sources, tree, Path(folder)), files)
        if all_pass(outcomes) or any(outcome.state in FAILURES for outcome in outcomes):
            results[one.patch.name] = all_pass(outcomes)
    return results
