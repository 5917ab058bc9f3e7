"""Whether upstream's history holds a commit that a patch names, as its origin or as what supersedes it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from patchstack.engine.outline import code
from patchstack.git import history
from patchstack.git.history import Logged
from patchstack.git.objects import Objects
from patchstack.stack import upstreaming
from patchstack.stack.model import Variant

_REVERTS = re.compile(r"(?i)\breverts?\s+(?:commit\s+)?([0-9a-f]{7,64})\b")


@dataclass(frozen=True)
class Origin:
    """What a backport was taken from: the last commit's id, and the paths that the commits changed.

    `rewritten` holds the lines that they added and later commits removed, without their indentation.
    """

    commit: str
    paths: frozenset[str]
    rewritten: frozenset[bytes]

    def rewrote(self, lines: Sequence[bytes]) -> bool:
        return any(line.strip() in self.rewritten for line in code(lines))


def _names(message: str, commits: Sequence[str]) -> bool:
    return any(commit.startswith(prefix.lower()) for prefix in _REVERTS.findall(message) for commit in commits)


def _reverted(origin: Logged, later: Sequence[Logged]) -> bool:
    """Whether the last word on the commit is a revert: one that says so, or that undoes all it did to some file."""
    done = {file: hunks for file, hunks in origin.hunks.items() if hunks}
    inverse = {file: {(added, removed) for removed, added in hunks} for file, hunks in done.items()}
    doers, reverted = [origin.id], False
    undoers: list[str] = []
    for commit in later:
        redoes = any(hunks <= commit.hunks.get(file, set()) for file, hunks in done.items())
        undoes = not redoes and any(hunks <= commit.hunks.get(file, set()) for file, hunks in inverse.items())
        if reverted and (redoes or _names(commit.message, undoers)):
            doers.append(commit.id)
            reverted = False
        elif undoes or _names(commit.message, doers):
            undoers.append(commit.id)
            reverted = True
    return reverted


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
            commit = self.tip and self.objects.find_commit(name)
            self._held[name] = self._unreverted(commit, self.tip) if commit and self.tip else None
        return self._held[name]

    def _unreverted(self, commit: str, tip: str) -> Origin | None:
        if not self.objects.is_ancestor(commit, tip):
            return None
        paths = history.changed_paths(self.objects, commit)
        own = history.log_hunks(self.objects, ["-1", "-m", "--first-parent", commit], [])[0]
        later = history.log_hunks(self.objects, [f"{commit}..{tip}"], paths) if paths else []
        if _reverted(own, later):
            return None
        added = {line for hunks in own.hunks.values() for _, lines in hunks for line in lines}
        removed = {line for one in later for hunks in one.hunks.values() for lines, _ in hunks for line in lines}
        return Origin(commit, frozenset(paths), frozenset(added & removed))

    def superseding(self, names: Sequence[str]) -> str | None:
        """The first of these commits that the tree holds."""
        return next((held.commit for held in map(self._holds, names) if held), None)

    def origin(self, variant: Variant) -> Origin | None:
        """The patch's origin, if the tree holds all of it and the pin that the variant was written against did not."""
        names = upstreaming.origins(variant.meta)
        held = [one for one in map(self._holds, names) if one]
        if not held or len(held) < len(names):
            return None
        home = variant.base.commit and self.objects.find_commit(variant.base.commit)
        if home and all(self.objects.is_ancestor(one.commit, home) for one in held):
            return None
        paths, lines = (path for one in held for path in one.paths), (line for one in held for line in one.rewritten)
        return Origin(held[-1].commit, frozenset(paths), frozenset(lines))
