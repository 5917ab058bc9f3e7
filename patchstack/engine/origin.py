"""Whether upstream's history holds a commit that a patch names, as its origin or as what supersedes it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from patchstack.engine.outline import code, mostly
from patchstack.git import history
from patchstack.git.blobs import is_file
from patchstack.git.edits import Edit, between
from patchstack.git.history import Hunk, Logged
from patchstack.git.objects import Change, Entry, Objects
from patchstack.stack import upstreaming
from patchstack.stack.mail import Meta

_REVERTS = re.compile(r"(?i)\breverts?\s+(?:commit\s+)?([0-9a-f]{7,64})\b")


def bare(lines: Iterable[bytes]) -> Counter[bytes]:
    return Counter(line.strip() for line in lines if line.strip())


def _changed_words(edit: Edit) -> list[tuple[list[bytes], list[bytes]]]:
    """Indentation counts as a word, as far as it goes beyond that of the first old line."""
    margin = edit.removed[0].removesuffix(edit.removed[0].lstrip())
    old, new = (
        [word for line in lines if line.strip() for word in re.findall(rb"\w+|\S|^\s+", line.removeprefix(margin))]
        for lines in (edit.removed, edit.added)
    )
    runs = SequenceMatcher(None, old, new).get_opcodes()
    return [(old[start:end], new[low:high]) for kind, start, end, low, high in runs if kind != "equal"]


class Share:
    """What some of an origin's edits wrote, less what has been matched with a patch's edits.

    A trailer only claims where a patch came from. An edit is the origin's if the origin made it too, and each of the
    origin's lines answers for one line of the patch: the same fix in a second place is the patch's own.
    """

    def __init__(self, edits: Sequence[Edit]) -> None:
        self._edits = list(edits)
        self._added = bare(line for edit in edits for line in edit.added)
        self._removed = bare(line for edit in edits for line in edit.removed)

    def has_most_of(self, edit: Edit) -> bool:
        return mostly([self._added[line.strip()] > 0 for line in code(edit.added)])

    def spend(self, edit: Edit) -> None:
        self._added -= bare(edit.added)
        self._removed -= bare(edit.removed)

    def _wrote(self, lines: Sequence[bytes]) -> bool:
        """Whether the origin added these lines, in this order and at this depth."""
        written = (line.rstrip() for edit in self._edits for line in edit.added)
        return bare(lines) <= self._added and all(line.rstrip() in written for line in lines if line.strip())

    def claim(self, edit: Edit, left: Collection[bytes] = ()) -> bool:
        """Whether the edit is the origin's. The lines that it replaces may have read otherwise in an older release.

        That cannot be said of the lines that upstream has `left` where they were.
        """
        added, removed = bare(edit.added), bare(edit.removed)
        if any(line in left for line in removed - self._removed):
            return False
        replaced = sum(bare(own.removed).total() for own in self._edits if bare(own.added) & added)
        if self._wrote(edit.added) and (removed <= self._removed or removed.total() <= replaced):
            self.spend(edit)
            return True
        words = edit.removed and _changed_words(edit)
        for own in self._edits if words else ():
            if own.removed and bare(own.added) <= self._added and _changed_words(own) == words:
                self.spend(own)
                return True
        return False


@dataclass(frozen=True)
class Origin:
    """What a backport was taken from, and what became of its lines. Those are kept without their indentation."""

    objects: Objects
    commit: str  # the last one, where there are several
    changes: list[Change]  # one for each commit
    rewritten: frozenset[bytes]  # added lines that later commits changed or moved
    undone: frozenset[bytes]  # added lines that later commits only took out again

    def was_undone(self, lines: Sequence[bytes]) -> bool:
        return mostly([line.strip() in self.undone for line in code(lines)])

    def _edits(self, old: Entry | None, new: Entry | None) -> list[Edit]:
        blobs = [entry.blob if entry and is_file(entry) else self.objects.write(b"") for entry in (old, new)]
        return between(self.objects, *blobs)

    def shares(self, paths: Collection[str]) -> dict[str, Share]:
        """For each file of a patch, what the origin did to it. Files that it has under other names share the rest."""
        edits: dict[str, list[Edit]] = defaultdict(list)
        for change in self.changes:
            for path, entries in change.items():
                edits[path if path in paths else ""] += self._edits(*entries)
        rest = Share(edits[""])
        return {path: Share(edits[path]) if path in edits else rest for path in paths}

    def made(self, share: Share, path: str, old: Entry | None, new: Entry | None) -> bool:
        """Whether all of a change to one file is the origin's."""
        if any(path in change and change[path][1] == new for change in self.changes):
            return True
        edits = self._edits(old, new) if is_file(new) else []
        return bool(edits) and all(map(share.claim, edits))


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
    """The history of a tree. `locate` gives the tree's commit, and is called only when a patch names a commit.

    The commits that the `expected` messages name are all looked up at once.
    """

    def __init__(self, objects: Objects, locate: Callable[[], str | None], expected: Sequence[Meta] = ()) -> None:
        self.objects, self._locate, self._expected = objects, locate, expected
        self._ancestors: dict[str, str | None] = {}
        self._held: dict[str, Origin | None] = {}

    @cached_property
    def tip(self) -> str | None:
        return self._locate()

    def _holds(self, name: str) -> Origin | None:
        """The commit of that id, if the tree descends from it and it has not been reverted."""
        if not self.tip:
            return None
        if name not in self._ancestors:
            names = [name, *(one for meta in self._expected for one in upstreaming.origins(meta))]
            found, self._expected = self.objects.find_all("commit", names), ()
            ancestors = self.objects.ancestors_among(found.values(), self.tip) if found else ()
            self._ancestors |= {one: found[one] if found.get(one) in ancestors else None for one in names}
        if (commit := self._ancestors[name]) and commit not in self._held:
            self._held[commit] = self._unreverted(commit, self.tip)
        return self._held[commit] if commit else None

    def _unreverted(self, commit: str, tip: str) -> Origin | None:
        (change,) = self.objects.changes([" ".join([commit, *self.objects.show(commit).parents[:1]])]) or [{}]
        own, *later = history.with_sequel(self.objects, commit, tip, change)
        if _reverted(own, later):
            return None
        removed, undone = _fate(own, later)
        return Origin(self.objects, commit, [change], frozenset(removed - undone), frozenset(undone))

    def superseding(self, names: Sequence[str]) -> str | None:
        """The first of these commits that the tree holds."""
        return next((held.commit for held in map(self._holds, names) if held), None)

    def origin(self, meta: Meta, written_against: str | None = None) -> Origin | None:
        """The patch's origin, if the tree holds all of it and the commit that it was written against did not."""
        names = upstreaming.origins(meta)
        held = [one for one in map(self._holds, names) if one]
        if not held or len(held) < len(names):
            return None
        home = written_against and self.objects.find("commit", written_against)
        if home and all(self.objects.is_ancestor(one.commit, home) for one in held):
            return None
        return Origin(
            self.objects,
            held[-1].commit,
            [change for one in held for change in one.changes],
            frozenset(line for one in held for line in one.rewritten),
            frozenset(line for one in held for line in one.undone),
        )
