"""Which patches of a stack work on the same lines."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchstack.git import edits
from patchstack.git.blobs import is_file
from patchstack.git.edits import Edit
from patchstack.git.objects import Change, Objects

Span = tuple[int, int]
"""A start and an end among a file's lines."""


class FileChange(NamedTuple):
    """What the patch at `position` in the stack does to one file. A blob is None where there is no regular file."""

    position: int
    old: str | None
    new: str | None


def _after(spans: Sequence[Span], made: Sequence[Edit]) -> tuple[list[Span], bool]:
    """The spans once these edits are made, grown by those that touch them; and whether any does."""
    moved, touched = [], False
    for start, end in spans:
        for edit in reversed(made):
            growth = len(edit.added) - len(edit.removed)
            if edit.end < start:
                start, end = start + growth, end + growth
            elif edit.start <= end:
                start, end, touched = min(start, edit.start), max(end, edit.end) + growth, True
        moved.append((start, end))
    return moved, touched


class Overlaps:
    def __init__(self, objects: Objects, changes: Sequence[Change]) -> None:
        self.objects = objects
        self._files: dict[str, list[FileChange]] = defaultdict(list)
        self._diffed: set[str] = set()
        for position, change in enumerate(changes):
            for path, entries in change.items():
                old, new = (entry.blob if entry and is_file(entry) else None for entry in entries)
                self._files[path].append(FileChange(position, old, new))

    def on_top_of(self, position: int, path: str) -> Iterator[FileChange]:
        """The later changes of the file that touch this patch's lines, or the lines of one that does."""
        own, *later = [one for one in self._files[path] if one.position >= position]
        if not later:
            return
        if path not in self._diffed:
            self._diffed.add(path)
            edits.diff_ahead(self.objects, [(one.old, one.new) for one in self._files[path] if one.old and one.new])
        made = edits.between(self.objects, own.old, own.new) if own.old and own.new else []
        spans, _ = _after([(edit.start, edit.end) for edit in made], made)
        last = own.new
        for one in later:
            touched = True  # Where the file comes, goes or has no lines, the whole of it counts.
            if spans and last and one.old and one.new:
                if last != one.old:  # The two were written against different pins.
                    spans, _ = _after(spans, edits.between(self.objects, last, one.old))
                spans, touched = _after(spans, edits.between(self.objects, one.old, one.new))
            last = one.new
            if touched:
                yield one
