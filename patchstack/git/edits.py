"""The edits between two versions of a file."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count

from patchstack.git.objects import Objects

_HUNK = re.compile(rb"(?m)^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_CONTEXT = 3  # lines on each side of a patch's hunk
_BINARY_TEST = 8000  # bytes in which git looks for a NUL


@dataclass(frozen=True)
class Edit:
    """A run of changed lines. `start` counts the old lines before it; `hunk` is its hunk in a patch, from 1."""

    hunk: int
    start: int
    removed: list[bytes]
    added: list[bytes]

    @property
    def end(self) -> int:
        return self.start + len(self.removed)

    def moved(self, start: int) -> "Edit":
        return replace(self, start=start)


def edited(lines: Sequence[bytes], chosen: Sequence[Edit]) -> list[bytes]:
    """The lines with these edits, which are in order."""
    result = list(lines)
    for edit in reversed(chosen):
        result[edit.start : edit.end] = edit.added
    return result


def with_edits(objects: Objects, old: str, chosen: Sequence[Edit]) -> str:
    """The blob with some of its edits made."""
    return objects.write(b"".join(edited(objects.lines(old), chosen)))


def differing_part(before: Sequence[bytes], after: Sequence[bytes]) -> Edit:
    """One edit, from the first line that differs to the last."""
    shorter = min(len(before), len(after))
    start = next(compress(count(), map(operator.ne, before, after)), shorter)
    tail = min(next(compress(count(), map(operator.ne, reversed(before), reversed(after))), shorter), shorter - start)
    return Edit(1, start, list(before[start : len(before) - tail]), list(after[start : len(after) - tail]))


def _obvious(objects: Objects, old: str, new: str) -> list[Edit] | None:
    """The edits, where there is only one way to tell them. That spares a process."""
    before, after = objects.lines(old), objects.lines(new)
    if old == new or any(b"\0" in b"".join(lines)[:_BINARY_TEST] for lines in (before, after)):
        return []
    part = differing_part(before, after)
    if part.removed and part.added:
        return [part] if set(part.removed).isdisjoint(part.added) else None
    return [part] if len(part.removed) + len(part.added) == 1 or not before else None


def _parsed(objects: Objects, old: str, new: str, diff: bytes) -> list[Edit]:
    before, after = objects.lines(old), objects.lines(new)
    found: list[Edit] = []
    for match in _HUNK.finditer(diff):
        line, removed, new_line, added = (int(number or 1) for number in match.groups())
        start = line - 1 if removed else line
        # Git joins edits into one hunk where their context meets.
        joined = found and start - found[-1].end <= 2 * _CONTEXT
        hunk = (found[-1].hunk if found else 0) + (not joined)
        found.append(Edit(hunk, start, before[start : start + removed], after[new_line - 1 : new_line - 1 + added]))
    return found


def diff_ahead(objects: Objects, pairs: Iterable[tuple[str, str]]) -> None:
    """Find the edits between these old and new blobs with one `git diff`, for `between` to give."""
    todo = []
    for pair in dict.fromkeys(pairs):
        if pair not in objects.edits:
            if (found := _obvious(objects, *pair)) is None:
                todo.append(pair)
            else:
                objects.edits[pair] = found
    if len(todo) == 1:
        objects.edits[todo[0]] = _parsed(objects, *todo[0], objects.run("diff", "-U0", *todo[0]))
    elif todo:
        trees = [objects.flat_tree({f"{at:06}": pair[side] for at, pair in enumerate(todo)}) for side in (0, 1)]
        diffs = re.split(rb"(?m)^diff --git ", objects.run("diff-tree", "-p", "-U0", *trees))[1:]
        objects.edits.update((pair, _parsed(objects, *pair, diff)) for pair, diff in zip(todo, diffs, strict=True))


def between(objects: Objects, old: str, new: str) -> list[Edit]:
    """The edits that turn one blob into another. A binary file has none."""
    if (old, new) not in objects.edits:
        diff_ahead(objects, [(old, new)])
    return objects.edits[old, new]
