"""Whether upstream's history holds a commit that a patch names, as its origin or as what supersedes it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from patchstack.engine.outline import code, mostly
from patchstack.git import history
from patchstack.git.history import Hunk, Logged
from patchstack.git.objects import Objects
from patchstack.stack import upstreaming
from patchstack.stack.model import Variant

_REVERTS = re.compile(r"(?i)\breverts?\s+(?:commit\s+)?([0-9a-f]{7,64})\b")


@dataclass(frozen=True)
class Origin:
    """What a backport was taken from, and what became of its lines. Lines are kept without their indentation."""

    commit: str  # the last one, where there are several
    paths: frozenset[str]
    added: frozenset[bytes]
    rewritten: frozenset[bytes]  # added lines that later commits changed or moved
    undone: frozenset[bytes]  # added lines that later commits only took out again

    def wrote(self, lines: Sequence[bytes]) -> bool:
        """Whether most of these lines are the origin's. A backport is often adapted a little."""
        return mostly([line.strip() in self.added for line in code(lines)])

    def was_undone(self, lines: Sequence[bytes]) -> bool:
        return mostly([line.strip() in self.undone for line in code(lines)])


def _names(message: str, commits: Sequence[str]) -> bool:
    return any(commit.startswith(prefix.lower()) for prefix in _REVERTS.findall(message) for commit in commits)


def _hunks(commit: Logged) -> set[tuple[bytes, Hunk]]:
    return {(file, hunk) for file, hunks in commit.hunks.items() for hunk in hunks}


def _added(commit: Logged) -> set[bytes]:
    return {line for _, (_, added) in _hunks(commit) for line in added}


def _reverted(origin: Logged, later: Sequence[Logged]) -> bool:
    """Whether the last word on the commit is a revert: one that says so, or that undoes each of its hunks."""
    done = _hunks(origin)
    inverse = {(file, (added, removed)) for file, (removed, added) in done}
    doers, reverted = [origin.id], False
    undoers: list[str] = []
    for commit in later:
        redoes = bool(done) and done <= _hunks(commit)
        undoes = bool(done) and not redoes and inverse <= _hunks(commit)
        if reverted and (redoes or _names(commit.message, undoers)):
            doers.append(commit.id)
            reverted = False
        elif undoes or _names(commit.message, doers):
            undoers.append(commit.id)
            reverted = True
    return reverted


def _fate(origin: Logged, later: Sequence[Logged]) -> tuple[set[bytes], set[bytes]]:
    """The origin's added lines that later commits removed; and of those, the ones that went back to what they were."""
    own = _hunks(origin)
    removed_since: set[bytes] = set()
    undone: set[bytes] = set()
    for commit in later:
        for file, (removed, added) in _hunks(commit):
            removed_since.update(removed)
            undone.update(removed if (file, (added, removed)) in own else ())
        undone -= _added(commit)
    return removed_since & _added(origin), undone


class Ancestry:
    """The history of a tree. `locate` gives the tree's commit, and is called only when a patch names a commit."""

    def __init__(self, objects: Objects, locate: Callable[[], str | None]) -> None:
        self.objects, self._locate = objects, locate
        self._held: dict[str, Origin | None] = {}

    @cached_property
    def tip(self) -> str | None:
        return self._locate()

    def _holds(self, name: str) -> Origin | None:
        """The commit of that id, if the tree descends from it and it has not been reverted."""
        if name not in self._held:
            commit = self.tip and self.objects.find("commit", name)
            self._held[name] = self._unreverted(commit, self.tip) if commit and self.tip else None
        return self._held[name]

    def _unreverted(self, commit: str, tip: str) -> Origin | None:
        if not self.objects.is_ancestor(commit, tip):
            return None
        paths = history.changed_paths(self.objects, commit)
        own, *later = history.with_sequel(self.objects, commit, tip, paths)
        if _reverted(own, later):
            return None
        removed, undone = _fate(own, later)
        return Origin(commit, frozenset(paths), frozenset(_added(own)), frozenset(removed - undone), frozenset(undone))

    def superseding(self, names: Sequence[str]) -> str | None:
        """The first of these commits that the tree holds."""
        return next((held.commit for held in map(self._holds, names) if held), None)

    def origin(self, variant: Variant) -> Origin | None:
        """The patch's origin, if the tree holds all of it and the pin that the variant was written against did not."""
        names = upstreaming.origins(variant.meta)
        held = [one for one in map(self._holds, names) if one]
        if not held or len(held) < len(names):
            return None
        home = variant.base.commit and self.objects.find("commit", variant.base.commit)
        if home and all(self.objects.is_ancestor(one.commit, home) for one in held):
            return None
        return Origin(
            held[-1].commit,
            frozenset(path for one in held for path in one.paths),
            frozenset(line for one in held for line in one.added),
            frozenset(line for one in held for line in one.rewritten),
            frozenset(line for one in held for line in one.undone),
        )
