"""Giving a patch another place in the stack. This edits the files' names and lists; no diff changes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from patchstack.errors import PatchstackError
from patchstack.stack import mail, series
from patchstack.stack.model import Patch, Stack

_DEPENDS_ON = re.compile(r"(?im)^(Depends-On *:)(.*)\n")


def moved(stack: Stack, patch: Patch, to: str, position: int) -> Stack:
    """The stack with the patch in the series `to`, behind `position` of that series' other patches."""
    files = dict(stack.with_series(to).files)
    files[f"{patch.series}/series"], lines = series.cut(files[f"{patch.series}/series"], patch.listed)
    files[f"{to}/series"] = series.inserted(files[f"{to}/series"], position, lines)
    if to != patch.series:
        files |= renamed_needs(stack, {patch: f"{to}/{patch.file}"})
        for variant in patch.variants:
            path = f"{to}/{variant.path.partition('/')[2]}"
            if path in files or f"{to}/{patch.file}" in stack.by_name:
                raise PatchstackError(f"the series {to} has a {patch.file} already", "Rename one of the two first.")
            files[path] = files.pop(variant.path)
    new = Stack(stack.root, files)
    _check_needs(stack, new, {f"{to}/{patch.file}": patch.name})
    return new


def without(stack: Stack, successors: Mapping[Patch, str]) -> Stack:
    """The stack without these patches. What depended on one then depends on its successor, unless that is ""."""
    files: dict[str, bytes | None] = {**renamed_needs(stack, successors)}
    for patch in successors:
        listing = f"{patch.series}/series"
        files[listing] = series.cut(files.get(listing) or stack.files[listing], patch.listed)[0]
        files |= dict.fromkeys(variant.path for variant in patch.variants)
    return stack.edited(files)


def successors(old: Stack, new: Stack) -> dict[Patch, str]:
    """The new name of each patch that has lost its old one, or "" where the patch is gone.

    A patch is known again by its diff, else by its lines, its file's name or its subject, if only one has them.
    """
    arrived = [patch for patch in new.patches if patch.name not in old.by_name]
    found = {patch: "" for patch in old.patches if patch.name not in new.by_name}
    for mark in map(attrgetter, ("main.diff.fingerprint", "main.diff.changed_lines", "file", "main.meta.subject")):
        left = [patch for patch, name in found.items() if not name]
        marks, heirs = Counter(map(mark, left)), Counter(map(mark, arrived))
        unique = {mark(one): one for one in arrived if mark(one) and marks[mark(one)] == heirs[mark(one)] == 1}
        found |= {patch: unique[mark(patch)].name for patch in left if mark(patch) in unique}
        arrived = [one for one in arrived if mark(one) not in unique]
    return found


def renamed_needs(
    stack: Stack, new_names: Mapping[Patch, str], owners: Sequence[Patch] | None = None
) -> dict[str, bytes]:
    """The files whose `Depends-On:` must change once these patches have these names, or are gone where that is "".

    They are those of `owners`, by default of all the stack's patches.
    """

    def respelled(owner: Patch, name: str) -> list[str]:
        named = stack.named(name, owner.series)
        if name in stack.manifest.series and f"{owner.series}/{name}.patch" not in stack.by_name:
            staying = [one for one in named if new_names.get(one, one.name).startswith(f"{name}/")]
            left = [new_names[one] for one in named if one not in staying and one is not owner]
            return [name, *left] if staying or not named else left
        return [new_names.get(one, one.name if owner in new_names else name) for one in named] or [name]

    def line(owner: Patch, found: re.Match[str]) -> str:
        old = re.findall(r"[^,\s]+", found[2])
        new = [word for name in old for word in respelled(owner, name) if word]
        return found[0] if new == old else f"{found[1]} {', '.join(new)}\n" if new else ""

    files = {}
    for owner in stack.patches if owners is None else owners:
        for variant in owner.variants:
            if (message := _DEPENDS_ON.sub(partial(line, owner), variant.meta.message)) != variant.meta.message:
                files[variant.path] = mail.render(replace(variant.meta, message=mail.tidy(message)), variant.diff.text)
    return files


def _too_early(stack: Stack) -> list[tuple[str, str]]:
    """Each patch that comes before one that it depends on, with that one."""
    place = {patch: at for at, patch in enumerate(stack.patches)}
    return [(one.name, need.name) for one in stack.patches for need in stack.needs(one) if place[need] > place[one]]


def _check_needs(old: Stack, new: Stack, old_names: dict[str, str]) -> None:
    known = set(_too_early(old))
    for name, need in _too_early(new):
        if (old_names.get(name, name), old_names.get(need, need)) not in known:
            raise PatchstackError(
                f"{name} depends on {need}, which would come after it",
                "Nothing was changed. Move that patch too, or take it out of the Depends-On: trailer.",
            )
