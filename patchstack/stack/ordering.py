"""Giving a patch another place in the stack. This edits the files' names and lists; no diff changes."""

import re
from dataclasses import replace

from patchstack.errors import PatchstackError
from patchstack.stack import mail, series
from patchstack.stack.model import Patch, Stack, Variant

_DEPENDS_ON = re.compile(r"(?im)^(Depends-On *:)(.*)")


def moved(stack: Stack, patch: Patch, to: str, position: int) -> Stack:
    """The stack with the patch in the series `to`, behind `position` of that series' other patches."""
    files = dict(stack.with_series(to).files)
    files[f"{patch.series}/series"], lines = series.cut(files[f"{patch.series}/series"], patch.listed)
    files[f"{to}/series"] = series.inserted(files[f"{to}/series"], position, lines)
    if to != patch.series:
        for other in stack.patches:
            for variant in other.variants:
                if (text := _with_new_name(stack, other, variant, patch, to)) is not None:
                    files[variant.path] = text
        for variant in patch.variants:
            path = f"{to}/{variant.path.partition('/')[2]}"
            if path in files or f"{to}/{patch.file}" in stack.by_name:
                raise PatchstackError(f"the series {to} has a {patch.file} already", "Rename one of the two first.")
            files[path] = files.pop(variant.path)
    new = Stack(stack.root, files)
    _check_needs(stack, new, {f"{to}/{patch.file}": patch.name})
    return new


def _with_new_name(stack: Stack, owner: Patch, variant: Variant, patch: Patch, to: str) -> bytes | None:
    """The variant's file with a `Depends-On:` that means the same once `patch` is in `to`. None if it does as it is."""

    def respelled(word: re.Match[str]) -> str:
        name = word[0]
        spellings = (name, f"{name}.patch", f"{owner.series}/{name}", f"{owner.series}/{name}.patch")
        named = next((stack.by_name[one] for one in spellings if one in stack.by_name), None)
        if named is patch:
            return f"{to}/{patch.file}"
        if named:
            return named.name if owner is patch else name
        return f"{name}, {to}/{patch.file}" if name == patch.series and owner is not patch else name

    message = _DEPENDS_ON.sub(lambda line: line[1] + re.sub(r"[^,\s]+", respelled, line[2]), variant.meta.message)
    return (
        None
        if message == variant.meta.message
        else mail.render(replace(variant.meta, message=message), variant.diff.text)
    )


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
