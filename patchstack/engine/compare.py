"""How each edit that a patch makes to one file falls on another version of that file.

The three versions have git's names: the patch turns `base` into `theirs`, and `ours` is the file that it goes onto.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from patchstack import limits
from patchstack.engine import places
from patchstack.engine.outline import Lines
from patchstack.git import blobs, edits
from patchstack.git.edits import Edit, with_edits
from patchstack.git.objects import Objects

_TRAILING_BLANKS = re.compile(rb"(?m)[ \t]+(?=\r?$)")


@dataclass(frozen=True)
class Comparison:
    """Each edit is `taken` by upstream, still `open`, or `conflicting`. `merged` is `ours` with the open ones.

    `doubts` says, by an edit's start, why it conflicts although git would merge it. `blanks` are the edits beside which
    upstream changed trailing blanks, and `base` has those changes.
    """

    base: str
    merged: str
    taken: list[Edit] = field(default_factory=list)
    open: list[Edit] = field(default_factory=list)
    conflicting: list[Edit] = field(default_factory=list)
    doubts: dict[int, str] = field(default_factory=dict)
    blanks: list[Edit] = field(default_factory=list)


@lru_cache(maxsize=2 * limits.PATCHES)
def compare(objects: Objects, base: str, ours: str, theirs: str) -> Comparison | None:
    """None where the patch changes no lines, as in a binary file."""
    if not (own := edits.between(objects, base, theirs)):
        return None
    if not blobs.merge(objects, base, ours, theirs) and (tidied := _with_our_blanks(objects, base, ours)) != base:
        old, new = objects.lines(base), objects.lines(tidied)
        own = [replace(edit, removed=new[edit.start : edit.end]) for edit in own]
        around = [slice(max(edit.start - 1, 0), edit.end + 1) for edit in own]
        blanks = [edit for edit, lines in zip(own, around, strict=True) if old[lines] != new[lines]]
        return replace(_sort(objects, tidied, ours, with_edits(objects, tidied, own), own), blanks=blanks)
    return _sort(objects, base, ours, theirs, own)


def _with_our_blanks(objects: Objects, base: str, ours: str) -> str:
    """`base`, in which each line that differs from ours only in its trailing blanks is ours."""
    texts = [objects.read(blob) for blob in (base, ours)]
    if not any(ending in text for text in texts for ending in (b" \n", b"\t\n", b" \r", b"\t\r")):
        return base
    bare_base, bare_ours = (objects.write(_TRAILING_BLANKS.sub(b"", text)) for text in texts)
    old, new = objects.lines(base), objects.lines(ours)
    # A last line of blanks alone is no line once they are gone.
    if (len(old), len(new)) != (len(objects.lines(bare_base)), len(objects.lines(bare_ours))) or b"\0" in texts[1]:
        return base
    real_changes = edits.between(objects, bare_ours, bare_base)
    shift, undone = 0, []
    for edit in real_changes:
        undone.append(replace(edit, added=old[edit.start + shift : edit.start + shift + len(edit.added)]))
        shift += len(edit.added) - len(edit.removed)
    return with_edits(objects, ours, undone)


def _placed(objects: Objects, base: str, ours: str, theirs: str, own: Sequence[Edit]) -> list[list[Edit] | None]:
    """For each edit, the edits that git's merge makes of it in `ours`: none if it is there, and None on a conflict."""
    if (whole := blobs.merge(objects, base, ours, theirs)) == ours:
        return [[] for _ in own]
    made = edits.between(objects, ours, whole) if whole else None
    if made:  # The next patch on this file starts from these two texts.
        for blob, changes in ((base, own), (ours, made)):
            objects.remember(b"".join(edits.edited(objects.lines(blob), changes)))
    if len(own) == 1:
        return [made]
    if made and [(one.removed, one.added) for one in made] == [(one.removed, one.added) for one in own]:
        return [[one] for one in made]
    triples = [(base, ours, with_edits(objects, base, [edit])) for edit in own]
    blobs.merge_all(objects, triples)
    merges = [blobs.merge(objects, *triple) for triple in triples]
    return [edits.between(objects, ours, merged) if merged else None for merged in merges]


def _held_in_conflict(objects: Objects, base: str, ours: str, edit: Edit) -> bool:
    there = objects.read(ours)
    if not any(line.strip() for line in edit.added) or any(line.strip() not in there for line in edit.added):
        return False
    if not objects.lines(base):  # A new file, to which upstream may have added.
        return b"".join(edit.added) in there
    sides = blobs.conflict_sides(objects, (base, ours, with_edits(objects, base, [edit])))
    return bool(sides) and all(places.held_beside_other_changes(edit, *three) for three in sides)


def _bare(base: Lines, edit: Edit, ours: Lines) -> tuple[Lines, Edit, Lines]:
    old, removed, added, there = ([line.rstrip() for line in one] for one in (base, edit.removed, edit.added, ours))
    return old, replace(edit, removed=removed, added=added), there


def _sort(objects: Objects, base: str, ours: str, theirs: str, own: Sequence[Edit]) -> Comparison:
    old, there = objects.lines(base), objects.lines(ours)
    result = Comparison(base, ours)
    for edit, placed in zip(own, _placed(objects, base, ours, theirs, own), strict=True):
        if placed is None and not _held_in_conflict(objects, base, ours, edit):
            result.conflicting.append(edit)
            continue
        if placed:
            doubt = places.misplaced(old, edit, there, placed[0])
        elif placed is None:  # Upstream may have taken the lines without their trailing blanks.
            doubt = places.not_its_own(old, edit, there) and places.not_its_own(*_bare(old, edit, there))
        else:
            doubt = None if edit.added == edit.removed else places.not_its_own(old, edit, there)
        if doubt:
            result.doubts[edit.start] = doubt
        (result.conflicting if doubt else result.open if placed else result.taken).append(edit)
    if not result.open:
        return result
    rest = theirs if len(result.open) == len(own) else with_edits(objects, base, result.open)
    if not (merged := blobs.merge(objects, base, ours, rest)):
        return replace(result, open=[], conflicting=[*result.conflicting, *result.open])
    for edit in filter(places.could_double, result.open):
        if doubt := places.doubled(old, edit, there, objects.lines(theirs), objects.lines(merged)):
            result.doubts[edit.start] = doubt
            result.conflicting.append(edit)
    still_open = [edit for edit in result.open if edit.start not in result.doubts]
    if still_open != result.open:
        merged = with_only(objects, base, ours, still_open)
    return replace(result, merged=merged, open=still_open)


def with_only(objects: Objects, base: str, ours: str, chosen: Sequence[Edit]) -> str:
    """`ours` with some of the edits that are open in it."""
    merged = blobs.merge(objects, base, ours, with_edits(objects, base, chosen))
    assert merged
    return merged
