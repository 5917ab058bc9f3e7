"""How much of a patch a tree holds already. Only content counts: not commit ids, messages or history."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from patchstack.git import blobs, history
from patchstack.git.blobs import Edit, is_file
from patchstack.git.merge import Merger, Pick
from patchstack.git.objects import Change, Entry, Objects, Tree

State = Literal["clean", "landed", "partial", "conflict"]


@dataclass(frozen=True)
class Place:
    """A hunk of a patch, by its number in the file and the line that it changes; without those, the whole file."""

    file: str
    hunk: int | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line} (hunk {self.hunk})" if self.hunk else self.file


@dataclass(frozen=True)
class Verdict:
    """`change` is what the patch still changes in the tree, and `taken` what upstream has of a partial patch."""

    state: State
    change: Change = field(default_factory=dict)
    taken: list[Place] = field(default_factory=list)
    conflicts: list[Place] = field(default_factory=list)


@dataclass
class _Sorted:
    """The edits of one file, by how each of them falls on the tree."""

    taken: list[Edit] = field(default_factory=list)
    open: list[Edit] = field(default_factory=list)
    conflicting: list[Edit] = field(default_factory=list)


def _places(path: str, edits: Sequence[Edit]) -> list[Place]:
    return [Place(path, edit.hunk, edit.start + 1) for edit in edits]


def _runs(lines: Sequence[bytes], run: Sequence[bytes]) -> int:
    return sum(lines[at : at + len(run)] == run for at in range(len(lines)))


class Classifier:
    """A tree that starts as `upstream`, on which `picks` are weighed and taken in their order."""

    def __init__(self, objects: Objects, upstream: Tree, picks: Sequence[Pick]) -> None:
        self.objects = objects
        self.merger = Merger(objects, upstream)
        self._renames: dict[int, tuple[Tree, dict[str, str]]] = {}
        self._order = {id(pick): at for at, pick in enumerate(picks)}
        self._versions: dict[str, list[tuple[int, Entry, Entry]]] = defaultdict(list)
        changes = [self._moved(pick).change for pick in picks]
        for at, change in enumerate(changes):
            for path, (old, new) in change.items():
                if old and new and is_file(old) and is_file(new):
                    self._versions[path].append((at, old, new))
        blobs.merge_ahead(objects, upstream, changes, back=True)

    def take(self, change: Change) -> None:
        self.merger.take(change)

    def classify(self, pick: Pick) -> Verdict:
        """Nothing changes until `take`."""
        at, pick = self._order.get(id(pick), -1), self._moved(pick)
        merged = self.merger.merge(pick)
        rest, taken, conflicts = dict(pick.change), [], []
        for path in merged.conflicts:
            if not (edits := self._sort(pick, path, at)):
                conflicts.append(Place(path))
            elif edits.conflicting or not edits.taken:
                firsts = {edit.hunk: edit for edit in reversed(edits.conflicting or edits.open)}
                conflicts += _places(path, [firsts[hunk] for hunk in sorted(firsts)])
            elif edits.open:
                rest[path] = self._only(pick, path, edits.open)
                taken += _places(path, edits.taken)
            else:
                del rest[path]
                taken.append(Place(path))
        if merged.conflicts and not conflicts:
            pick = Pick(rest, pick.origin)
            merged = self.merger.merge(pick)
            conflicts = [Place(path) for path in merged.conflicts]
        if conflicts:
            return Verdict("conflict", conflicts=conflicts)
        if not merged.change:
            return Verdict("landed" if pick.change or taken else "clean")
        taken += self._taken(pick, merged.change, {place.file for place in taken})
        return Verdict("partial" if taken else "clean", merged.change, taken)

    weigh = classify

    def part_held(self, pick: Pick) -> Pick:
        """The part of `pick` that the tree holds."""
        moved = self._moved(pick)
        change: Change = {}
        for path, there in zip(pick.change, moved.change, strict=True):
            merged = self.merger.merge(Pick({there: moved.change[there]}, pick.origin))
            if not merged.change and not merged.conflicts:
                change[path] = pick.change[path]
            elif (edits := self._sort(moved, there, -1)) and edits.taken:
                change[path] = self._only(pick, path, edits.taken)
        return Pick(change, pick.origin)

    def _moved(self, pick: Pick) -> Pick:
        """The pick, with its edits of files that upstream renamed put under their new names."""
        tree = self.merger.upstream
        lost = [path for path, (old, new) in pick.change.items() if old and new and path not in tree]
        if not any(path in pick.origin for path in lost):
            return pick
        if id(pick.origin) not in self._renames:
            self._renames[id(pick.origin)] = pick.origin, history.renames(self.objects, pick.origin, tree)
        renames = self._renames[id(pick.origin)][1]
        names = {path: renames[path] for path in lost if path in renames and renames[path] not in pick.change}
        folders = {path.rpartition("/")[0] for path, (old, _) in pick.change.items() if not old} - {""}
        left = [folder for folder in folders if any(path.startswith(f"{folder}/") for path in names)]
        if any(not any(path.startswith(f"{folder}/") for path in tree) for folder in left):
            return pick  # A new file must follow its folder, which takes the whole merge.
        return Pick({names.get(path, path): entries for path, entries in pick.change.items()}, pick.origin)

    def _old_blob(self, pick: Pick, path: str) -> str:
        old = pick.change[path][0]
        return old.blob if old else self.objects.write(b"")

    def _only(self, pick: Pick, path: str, edits: Sequence[Edit]) -> tuple[Entry | None, Entry]:
        old, new = pick.change[path]
        assert new
        return old, Entry(new.mode, blobs.with_edits(self.objects, self._old_blob(pick, path), edits))

    def _sort(self, pick: Pick, path: str, at: int) -> _Sorted | None:
        """None where there are no lines to compare: a link, a binary file, or one that is gone."""
        old, new = pick.change.get(path, (None, None))
        ours = self.merger.tree.get(path)
        if not (new and ours and is_file(new) and is_file(ours)) or (old and not is_file(old)):
            return None
        if ours.mode != new.mode and old and old.mode != new.mode:
            return None
        base = self._old_blob(pick, path)
        if not (edits := blobs.edits(self.objects, base, new.blob)):
            return None
        candidates = dict.fromkeys([ours.blob, self._unwound(path, ours.blob, at)])
        result = _Sorted()
        for edit in edits:
            theirs = blobs.with_edits(self.objects, base, [edit])
            merged = blobs.merge(self.objects, base, ours.blob, theirs)
            if merged and merged != ours.blob:
                result.open.append(edit)
            elif merged or any(self._holds(edit, base, blob, theirs) for blob in candidates):
                result.taken.append(edit)
            else:
                result.conflicting.append(edit)
        return result

    def _unwound(self, path: str, blob: str, at: int) -> str:
        """The file without the later patches that it holds. A squash hides a patch under those on the same lines."""
        for later, old, new in reversed(self._versions[path]):
            if later > at:
                blob = blobs.merge(self.objects, new.blob, blob, old.blob) or blob
        return blob

    def _holds(self, edit: Edit, base: str, ours: str, theirs: str) -> bool:
        """Whether `ours` has the edit, though perhaps next to other changes, which git calls a conflict."""
        if merged := blobs.merge(self.objects, base, ours, theirs):
            return merged == ours
        if not any(line.strip() for line in edit.added):
            return False  # Lines that are gone may as well have been rewritten.
        if b"".join(edit.added) not in self.objects.read(ours):
            return False
        gone = Counter(edit.removed) - Counter(edit.added)
        disputes = blobs.disputes(self.objects, (base, ours, theirs))
        return bool(disputes) and all(
            _runs(there, edit.added) > _runs(before, edit.added)
            and all(there.count(line) <= before.count(line) - times for line, times in gone.items())
            for there, before in disputes
        )

    def _taken(self, pick: Pick, change: Change, known: Collection[str]) -> list[Place]:
        """What a merge without conflicts left out, because the tree had it."""
        moved = change.keys() - pick.change.keys()
        taken: list[Place] = []
        for path, (old, new) in pick.change.items():
            if path not in change:
                if not moved or (new and path in self.merger.tree):
                    taken.append(Place(path))
                continue
            ours, merged = change[path]
            if path in known or not (old and new and ours and merged) or ours == old:
                continue
            if old.mode != new.mode and ours.mode == new.mode:
                taken.append(Place(path))
            # What is left of the patch, carried back to the file that it was made on, is all of it or is not.
            if is_file(old) and blobs.merge(self.objects, ours.blob, old.blob, merged.blob) != new.blob:
                edits = self._sort(pick, path, len(self._order))
                taken += _places(path, edits.taken if edits else [])
        return taken


Judge = Classifier
