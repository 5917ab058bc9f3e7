"""The edits between two versions of a file."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, count

from patchstack.git.batches import in_batches
from patchstack.git.objects import Objects

_HUNK = re.compile(rb"(?m)^@@ -(\d+)(?:,\d+)? .*\n")
_CONTEXT = 3  # lines on each side of a patch's hunk
_FEW = 6  # diffs that cost less one by one than the processes of a batch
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


def _parsed(diff: bytes) -> list[Edit]:
    """The edits of one file's diff without context."""
    fields = _HUNK.split(diff)[1:]
    found: list[Edit] = []
    for line, text in zip(fields[::2], fields[1::2], strict=True):
        rows = re.findall(rb"(?m)^([-+])(.*)(\n\\.*)?\n", text)  # The last group says that the line has no end.
        removed, added = ([row + b"\n" * (not cut) for sign, row, cut in rows if sign == side] for side in (b"-", b"+"))
        start = int(line) - 1 if removed else int(line)
        # Git joins edits into one hunk where their context meets.
        joined = found and start - found[-1].end <= 2 * _CONTEXT
        found.append(Edit((found[-1].hunk if found else 0) + (not joined), start, removed, added))
    return found


def _batch(objects: Objects, pairs: Sequence[tuple[str, str]]) -> dict[tuple[str, str], list[Edit]]:
    trees = [objects.flat_tree({f"{at:06}": pair[side] for at, pair in enumerate(pairs)}) for side in (0, 1)]
    diffs = re.split(rb"(?m)^diff --git ", objects.run("diff-tree", "-p", "-U0", *trees))[1:]
    return dict(zip(pairs, map(_parsed, diffs), strict=True))


def diff_ahead(objects: Objects, pairs: Iterable[tuple[str, str]]) -> None:
    """Find the edits between these old and new blobs in batches, for `between` to give."""
    todo = [pair for pair in dict.fromkeys(pairs) if pair[0] != pair[1] and pair not in objects.edits]
    if len(todo) > _FEW:
        objects.edits.update(in_batches(partial(_batch, objects), todo))


def between(objects: Objects, old: str, new: str) -> list[Edit]:
    """The edits that turn one blob into another. A binary file has none."""
    if (old, new) not in objects.edits:
        found = _obvious(objects, old, new)
        objects.edits[old, new] = _parsed(objects.run("diff", "-U0", old, new)) if found is None else found
    return objects.edits[old, new]
