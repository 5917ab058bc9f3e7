"""`unpin`: drop a pin, while every other pin keeps its tree.

A variant that was written against the pin may serve other pins too. It is then written anew against one of those.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from patchstack.engine.refresh import render
from patchstack.engine.replay import Replay, replaying
from patchstack.errors import Conflict, PatchstackError
from patchstack.git.objects import Change
from patchstack.stack import layers, manifest, ordering, series, store
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack, variant_path
from patchstack.upstream.sources import Choice


@dataclass(frozen=True)
class Unpinned:
    """`removed` names the retired patches that no other pin needs."""

    version: str
    removed: list[str]
    files: list[str]


def unpin(stack: Stack, spec: str, choice: Choice) -> Unpinned:
    pin = stack.manifest.find(spec.strip()) or stack.manifest.pin(spec)
    if re.search(r"\.[xX*]\s*$", spec):
        raise PatchstackError(f"{spec} is a family of pins", f"Name one: patchstack unpin {pin.version}")
    if (copy := layers.inherited(stack.files)) and manifest.read(copy, stack.root).find(pin.version):
        raise PatchstackError(f"the pin {pin.version} is inherited", "It goes when the other stack drops it.")
    if pin == stack.manifest.base_pin and (stack.patches or len(stack.manifest.pins) > 1):
        raise PatchstackError(
            f"{pin.version} is the base, which the patches are written against",
            "Move the base first: patchstack rebase --onto PIN",
        )
    with replaying(stack, choice) as replay:
        new = _without(replay, pin)
    removed = [patch.name for patch in stack.patches if patch.name not in new.by_name]
    return Unpinned(pin.version, removed, store.save(stack, new, "unpin"))


def _changes(replay: Replay, pin: Pin) -> dict[str, Change | None]:
    """What each patch that is meant for the pin changes in it. None for a conflict."""
    return {step.patch.name: None if step.conflicts else step.change for step in replay.walk(pin)}


def _without(old: Replay, gone: Pin) -> Stack:
    stack = old.stack
    orphans = {patch: variant for patch in stack.patches for variant in patch.variants if variant.base == gone}
    others = [pin for pin in reversed(stack.manifest.pins) if pin != gone]
    served = [pin for pin in others if any(patch.variant(pin) is variant for patch, variant in orphans.items())]
    wanted = {pin.version: _changes(old, pin) for pin in served}
    files: dict[str, bytes | None] = {}
    removed = []
    for patch, variant in orphans.items():
        heirs = [pin for pin in served if patch.variant(pin) is variant]
        if stuck := [pin for pin in heirs if wanted[pin.version][patch.name] is None]:
            raise Conflict(
                f"{variant.path} also serves {stuck[0].version}, and conflicts with it",
                f"Unpin that too, or resolve it first: patchstack apply --upstream {stuck[0].version} --mend",
            )
        homes = [other.base for other in reversed(patch.variants) if other.base.order < gone.order]
        if heir := next((pin for pin in heirs if wanted[pin.version][patch.name]), None):
            change = wanted[heir.version][patch.name] or {}
            files[variant_path(patch.series, patch.file, heir)] = render(old.objects, [(variant.meta, change)])[0]
        if variant is not patch.main:
            continue
        if last := heir or next(iter(homes), None):  # A retired patch is listed under the last pin that needs it.
            listing = f"{patch.series}/series"
            new_line = {patch.listed: f"{last.version}/{patch.file}"}
            files[listing] = series.renamed(files.get(listing) or stack.files[listing], new_line)
        else:
            removed.append(patch.name)
    new = stack.edited(files)
    new = ordering.without(new, {new.by_name[name]: "" for name in removed})
    text = manifest.edit(new.files[manifest.FILE], drop_pin=gone)
    new = new.edited({manifest.FILE: text, **dict.fromkeys(variant.path for variant in orphans.values())})
    return _keep_trees(old, new, served, wanted)


def _keep_trees(
    old: Replay, new: Stack, pins: Collection[Pin], wanted: Mapping[str, Mapping[str, Change | None]]
) -> Stack:
    """Add a variant wherever a patch would now fall differently on one of `pins`."""
    replay = Replay(new, old.sources)
    for pin in pins:
        now = _changes(replay, pin)
        for name, change in wanted[pin.version].items():
            if change is None or now.get(name, {}) == change:
                continue
            was = old.stack.by_name[name].variant(pin)
            if not change or not was or any(one.base == pin for one in new.by_name[name].variants):
                raise Conflict(
                    f"without that pin, {name} would change {pin.version} differently; nothing was stored",
                    "Keep the pin, or keep the patch from this one with an Applies-To: trailer.",
                )
            return _keep_trees(
                old, new.with_variants(pin, {name: render(old.objects, [(was.meta, change)])[0]}), pins, wanted
            )
    return new
