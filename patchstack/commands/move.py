"""`move`: another place or another series for a patch, while every pin keeps its tree."""

from collections import defaultdict
from dataclasses import dataclass

from patchstack.engine.refresh import refresh
from patchstack.engine.replay import Replay, replaying
from patchstack.errors import Conflict, PatchstackError
from patchstack.git.objects import difference
from patchstack.stack import ordering, store
from patchstack.stack.guards import check_series_name
from patchstack.stack.model import Patch, Stack
from patchstack.upstream.sources import Choice

_BY_HAND = "Nothing was changed. To reorder patches that share lines, use git rebase -i in a checkout, then export."


@dataclass(frozen=True)
class MoveResult:
    """`position` counts from 1, in the patch's series."""

    old_name: str
    name: str
    position: int
    files: list[str]


def _place(stack: Stack, patch: Patch, to: str | None, before: str | None, after: str | None) -> tuple[str, int]:
    """The series, and how many of its other patches come first."""
    if to is not None:
        check_series_name(to)
    if (beside := before or after) is None:
        assert to
        return to, len([other for other in stack.in_series(to) if other is not patch])
    anchor = stack.patch(beside)
    if anchor is patch or to not in (None, anchor.series):
        problem = "a patch cannot stand beside itself" if anchor is patch else f"{anchor.name} is not in {to}"
        raise PatchstackError(problem, "Name another patch.")
    others = [other for other in stack.in_series(anchor.series) if other is not patch]
    return anchor.series, others.index(anchor) + (before is None)


def _involved(stack: Stack, patch: Patch) -> set[str]:
    """The files of the patch, of the patches that share any of those, and so on. A move cannot change other files."""
    users: dict[str, list[set[str]]] = defaultdict(list)
    for other in stack.patches:
        for path in (paths := other.paths):
            users[path].append(paths)
    involved, waiting = set(), list(patch.paths)
    while waiting:
        involved.add(path := waiting.pop())
        waiting += (one for paths in users.pop(path, ()) for one in paths if one not in involved)
    return involved


def _check_trees(old: Replay, new: Stack, paths: set[str]) -> None:
    replay = Replay(new, old.sources)
    before, after = ([patch for patch in stack.patches if patch.paths & paths] for stack in (old.stack, new))
    for pin in old.each(new.manifest.pins, "checking"):
        try:
            was = old.apply(pin, before).tree
        except Conflict:
            continue  # This pin had no tree to keep.
        try:
            changed = difference(was, replay.apply(pin, after).tree)
        except Conflict as conflict:
            raise Conflict(f"in the new order, {conflict.problem}", _BY_HAND) from None
        if changed:
            raise Conflict(f"the new order would change {', '.join(changed)} on {pin.version}", _BY_HAND)


def move(stack: Stack, name: str, to: str | None, before: str | None, after: str | None, choice: Choice) -> MoveResult:
    """To the end of the series `to`, or `before` or `after` another patch."""
    if not (to or before or after) or (before and after):
        raise PatchstackError("move needs one place", "Give --to SERIES, --before PATCH or --after PATCH.")
    patch = stack.patch(name)
    series, position = _place(stack, patch, to or None, before or None, after or None)
    files = []
    if (series, position) != (patch.series, stack.in_series(patch.series).index(patch)):
        new = ordering.moved(stack, patch, series, position)
        with replaying(stack, choice) as replay:
            _check_trees(replay, new, _involved(stack, patch))
            files = store.save(stack, refresh(replay, new), "move")
    return MoveResult(patch.name, f"{series}/{patch.file}", position + 1, files)
