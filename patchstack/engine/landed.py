"""How much of a patch a tree holds already. Every command that asks gets its answer here.

A change has landed only where it is at its own place. When in doubt, the verdict is a conflict.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, cast

from patchstack.engine import places
from patchstack.engine.compare import Comparison, compare, with_only
from patchstack.engine.origin import Origin, Share, bare
from patchstack.engine.outline import code, mostly
from patchstack.engine.overlap import Overlaps
from patchstack.git import blobs
from patchstack.git.blobs import is_file
from patchstack.git.edits import Edit, between, with_edits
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
    """What becomes of a patch in a tree."""

    state: State
    change: Change = field(default_factory=dict)  # what the patch still changes there
    taken: list[Place] = field(default_factory=list)  # what upstream has of a partial patch
    conflicts: list[Place] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # why it conflicts where git alone would have merged it
    blanks: list[Place] = field(default_factory=list)  # hunks beside which upstream changed trailing blanks
    waits_for: list[str] = field(default_factory=list)  # the conflicting patches that it needs
    landed_in: str | None = None  # the upstream commit, named by the patch, that settled the verdict

    def problem(self, pin: str = "") -> str:
        """Why the patch needs a person, as the rest of a sentence that begins with its name."""
        where = f" with {pin}" if pin else ""
        if self.waits_for:
            return f"needs {', '.join(self.waits_for)}, which conflicts{where}"
        places = f" in {', '.join(map(str, self.conflicts))}" if self.conflicts else ""
        return "; ".join([f"conflicts{where}{places}", *self.doubts])


def _places(path: str, edits: Sequence[Edit]) -> list[Place]:
    """A place for each hunk that has one of the edits."""
    firsts = {edit.hunk: edit for edit in sorted(edits, key=lambda edit: -edit.start)}
    return [Place(path, hunk, firsts[hunk].start + 1) for hunk in sorted(firsts)]


class Classifier:
    """A tree that starts as `upstream`, on which patches are classified and taken in their order.

    `picks` are the patches to come. Knowing them lets git work in batches, and shows a patch that has landed under a
    later one.
    """

    def __init__(self, objects: Objects, upstream: Tree, picks: Sequence[Pick] = ()) -> None:
        self.objects = objects
        self.merger = Merger(objects, upstream)
        self._picks = picks
        self._positions = {pick: position for position, pick in enumerate(picks)}
        self._looked_ahead = False  # whether later picks had a part in the last verdict
        self._batch = len(picks)  # how many of them to merge ahead, once a merge is not known

    @cached_property
    def _changes(self) -> list[Change]:
        return [self._moved(pick).change for pick in self._picks]

    @cached_property
    def _overlaps(self) -> Overlaps:
        return Overlaps(self.objects, self._changes)

    def take(self, change: Change) -> None:
        self.merger.take(change)

    def on_top_of(self, pick: Pick) -> list[Pick]:
        """The later picks that work on this one's lines."""
        if (position := self._positions.get(pick)) is None:
            return []
        paths = self._changes[position]
        return [self._picks[one.position] for path in paths for one in self._overlaps.on_top_of(position, path)]

    def classify(self, pick: Pick, origin: Origin | None = None) -> Verdict:
        """Nothing changes until `take`. With an `origin`, upstream is known to have the commit that the patch is."""
        tree = self.merger.tree
        if pick.unread:
            return Verdict("conflict", doubts=[pick.unread])
        if all(old and tree.get(path) == old for path, (old, _) in pick.change.items()):
            self._batch += 2
            return Verdict("clean", pick.change)  # These are the very files that it was made on.
        # What becomes of a change to lines depends on its files alone, which most pins have in common.
        files = [(path, old, new, tree.get(path)) for path, (old, new) in pick.change.items()]
        if origin or not all(is_file(entry) for _, *entries in files for entry in entries):
            return self._merged(pick, origin)
        if not (verdict := self.objects.verdicts.get(key := tuple(files))):
            self._looked_ahead = False
            verdict = self._merged(pick, None)
            if verdict.state != "conflict" and not self._looked_ahead:
                self.objects.verdicts[key] = verdict
        return cast(Verdict, verdict)

    def _merged(self, pick: Pick, origin: Origin | None) -> Verdict:
        tree, position, pick = self.merger.tree, self._positions.get(pick), self._moved(pick)
        found = Verdict("clean")
        rest: Change = {}
        shares = origin.shares(pick.change) if origin else {}
        for path, (old, new) in pick.change.items():
            if not (lines := self._compare(path, old, new, position)):
                gone = not old and path not in tree  # Upstream may have added the file, and moved it since.
                if not (origin and gone and origin.made(shares[path], path, old, new)):
                    rest[path] = (old, new)
                continue
            ours = self.merger.tree[path]
            lines = self._settled_by(origin, shares[path], path, lines) if origin else lines
            found.conflicts.extend(_places(path, lines.conflicting))
            doubted = [edit for edit in lines.conflicting if edit.start in lines.doubts]
            found.doubts.extend(f"{path}:{edit.start + 1}: {lines.doubts[edit.start]}" for edit in doubted)
            found.blanks.extend(_places(path, lines.blanks))
            mode = new.mode if old and new and old.mode != new.mode else ours.mode
            if (result := Entry(mode, lines.merged)) != ours:
                rest[path] = (ours, result)
                found.taken.extend(_places(path, lines.taken))
                if old and new and old.mode != new.mode == ours.mode:
                    found.taken.append(Place(path))
        return self._concluded(pick, rest, found, origin, shares)

    def _concluded(
        self, pick: Pick, rest: Change, found: Verdict, origin: Origin | None, shares: Mapping[str, Share]
    ) -> Verdict:
        """Merge what comparing lines has left: new, deleted, renamed and binary files, and links."""
        merged = self.merger.merge(Pick(rest, pick.origin))
        if origin and merged.conflicts:
            stuck = rest.keys() & merged.conflicts
            settled = {path for path in stuck if origin.made(shares[path], path, *rest[path])}
            rest = {path: rest[path] for path in rest if path not in settled}
            merged = self.merger.merge(Pick(rest, pick.origin))
        conflicts = [*found.conflicts, *map(Place, merged.conflicts)]
        self._batch = 0 if conflicts else self._batch + 2
        if conflicts:
            return Verdict("conflict", conflicts=conflicts, doubts=found.doubts)
        if not merged.change:
            return Verdict("landed" if pick.change else "clean", blanks=found.blanks)
        renamed = merged.change.keys() - rest.keys()
        taken = found.taken + [
            Place(path)
            for path, (_, new) in pick.change.items()
            if path not in merged.change and (not renamed or (new and path in self.merger.tree))
        ]
        taken.sort(key=lambda place: place.file)
        return Verdict("partial" if taken else "clean", merged.change, taken, blanks=found.blanks)

    def part_held(self, pick: Pick) -> Pick:
        """The part of `pick` that the tree holds."""
        moved = self._moved(pick)
        change: Change = {}
        for path, there in zip(pick.change, moved.change, strict=True):
            old, new = pick.change[path]
            if self.classify(Pick({there: (old, new)}, pick.origin)).state == "landed":
                change[path] = (old, new)
            elif old and new and (lines := self._compare(there, old, new, None)) and lines.taken:
                change[path] = (old, Entry(new.mode, with_edits(self.objects, old.blob, lines.taken)))
        return Pick(change, pick.origin)

    def lacking(self, pick: Pick) -> set[tuple[str, int]]:
        """The edits of lines, by path and start, that the tree is plainly without, whether or not they conflict."""
        moved = self._moved(pick)
        found: set[tuple[str, int]] = set()
        for path, there in zip(pick.change, moved.change, strict=True):
            old, new = pick.change[path]
            if old and new and self.merger.tree.get(there) == old and is_file(old) and is_file(new):
                found.update((path, edit.start) for edit in between(self.objects, old.blob, new.blob))
            elif old and (lines := self._compare(there, old, new, None)):
                base, ours = self.objects.lines(lines.base), self.objects.lines(self.merger.tree[there].blob)
                plain = [edit for edit in lines.conflicting if places.plainly_lacks(base, edit, ours)]
                found.update((path, edit.start) for edit in (*lines.open, *plain))
        return found

    def _moved(self, pick: Pick) -> Pick:
        """The pick, with its edits of files that upstream renamed put under their new names."""
        tree = self.merger.upstream
        lost = [path for path, (old, new) in pick.change.items() if old and new and path not in tree]
        if not any(path in pick.origin for path in lost):
            return pick
        renames = self.merger.moves(pick).files
        names = {path: renames[path] for path in lost if path in renames and renames[path] not in pick.change}
        folders = {path.rpartition("/")[0] for path, (old, _) in pick.change.items() if not old} - {""}
        left = [folder for folder in folders if any(path.startswith(f"{folder}/") for path in names)]
        if any(not any(path.startswith(f"{folder}/") for path in tree) for folder in left):
            return pick  # A new file must follow its folder, which takes the whole merge.
        return Pick({names.get(path, path): entries for path, entries in pick.change.items()}, pick.origin)

    def _compare(self, path: str, old: Entry | None, new: Entry | None, position: int | None) -> Comparison | None:
        """None where the file needs no merge, or has no lines to compare."""
        ours = self.merger.tree.get(path)
        if ours in (old, new) or not (new and ours and is_file(new) and is_file(ours)) or (old and not is_file(old)):
            return None
        base = old.blob if old else self.objects.write(b"")
        if position is not None and not blobs.is_known(self.objects, base, ours.blob, new.blob):
            blobs.merge_ahead(self.objects, self.merger.tree, self._changes[position : position + self._batch])
        lines = compare(self.objects, base, ours.blob, new.blob)
        if not lines or not lines.conflicting or position is None:
            return lines
        # A squash hides a patch under the later ones on the same lines. Take those out, and look again.
        unwound, self._looked_ahead = ours.blob, True
        for later in reversed(list(self._overlaps.on_top_of(position, path))):
            if later.old and later.new:
                unwound = blobs.merge(self.objects, later.new, unwound, later.old) or unwound
        beneath = compare(self.objects, base, unwound, new.blob)
        shown = {edit.start for edit in beneath.taken} if beneath else set()
        return _taking(lines, [edit for edit in lines.conflicting if edit.start in shown])

    def _settled_by(self, origin: Origin, share: Share, path: str, lines: Comparison) -> Comparison:
        """Upstream has the origin, so it has itself changed or moved the origin's lines. Other lines are ours."""
        ours = self.merger.tree[path].blob
        now = self.objects.lines(ours)
        there = origin.rewritten | {line.strip() for line in now}
        for edit in lines.taken:
            share.spend(edit)
        base = self.objects.lines(lines.base)
        left = bare(base).keys() - (bare(base) - bare(now)).keys()

        def is_back(edit: Edit) -> bool:
            """Whether the tree has the old lines, although the origin made this edit."""
            return origin.was_undone(edit.added) if code(edit.added) else places.plainly_lacks(base, edit, now)

        taken = [edit for edit in lines.conflicting if share.claim(edit, left) and not is_back(edit)]
        doubted = []
        for edit in lines.open:
            added = [line.strip() for line in code(edit.added)]
            if code(edit.removed) or origin.was_undone(edit.added) or not share.has_most_of(edit):
                continue
            if mostly([line in origin.rewritten for line in added]) and share.claim(edit):
                taken.append(edit)
            elif mostly([line in there for line in added]):
                doubted.append(edit)
        doubt = f"upstream's commit {origin.commit[:12]} has put such lines at another place"
        settled = _taking(lines, taken)
        return replace(
            settled,
            merged=lines.merged
            if settled.open == lines.open
            else with_only(self.objects, lines.base, ours, settled.open),
            conflicting=[*settled.conflicting, *doubted],
            doubts=lines.doubts | {edit.start: doubt for edit in doubted},
        )


def _taking(lines: Comparison, edits: Sequence[Edit]) -> Comparison:
    """The comparison with these edits among the taken ones."""
    return replace(
        lines,
        taken=sorted([*lines.taken, *edits], key=lambda edit: edit.start),
        open=[edit for edit in lines.open if edit not in edits],
        conflicting=[edit for edit in lines.conflicting if edit not in edits],
    )
