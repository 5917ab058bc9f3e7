"""Rewriting patch files so that each names the files that it now falls on."""

from collections.abc import Collection, Sequence

from patchstack.engine import resolve
from patchstack.engine.landed import Classifier
from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import Step
from patchstack.errors import Conflict
from patchstack.git.objects import Change, Objects, Tree, advance, difference
from patchstack.progress import log
from patchstack.stack import mail
from patchstack.stack.mail import Meta
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack


def render(objects: Objects, patches: Sequence[tuple[Meta, Change]]) -> list[bytes]:
    """Patch files for changes that need not follow each other. Each diff comes from two commits of its files alone."""
    steps: list[tuple[Meta, Change]] = []
    tree: Tree = {}
    for _, change in patches:
        before = {path: old for path, (old, _) in change.items() if old}
        steps += [(Meta("before\n"), difference(tree, before)), (Meta("after\n"), change)]
        tree = advance(before, change)
    diffs = objects.diffs(objects.commit(None, steps)[1::2]) if patches else []
    for (_, change), diff in zip(patches, diffs, strict=True):
        objects.applied[diff, frozenset(change.items())] = change  # Git's own diff need not be tried.
    return [mail.render(meta, diff) for (meta, _), diff in zip(patches, diffs, strict=True)]


def variant_pins(stack: Stack) -> list[Pin]:
    """The pins, other than the base, that some variant is written against."""
    versions = {variant.base.version for patch in stack.patches for variant in patch.variants}
    return [pin for pin in stack.manifest.pins if pin.version in versions and pin != stack.manifest.base_pin]


def refresh(old: Replay, new: Stack, fresh: Collection[str] = ()) -> Stack:
    """`new` with the `fresh` files in stored form, and those rewritten whose files an edit has changed beneath them.

    The stack must apply to its base. A variant that no longer applies keeps its change, with a warning.
    """
    base = new.manifest.base_pin
    pins = [base, *reversed(variant_pins(new))]
    for pin in old.each(pins, "replaying on"):
        old.walk(pin)  # This leaves the blobs that the unedited files name, for three-way merges.
    replay = Replay(new, old.sources)
    for pin in old.each(pins, "rewriting for"):
        texts: dict[str, bytes] = {}
        walked = replay.walk(pin)
        if reread := _as_read_before(old, pin, walked):
            replay = Replay(replay.stack.with_variants(pin, reread), old.sources)
            walked = replay.walk(pin)
        if conflict := next((replay.conflict(pin, step) for step in walked if step.conflicts), None):
            if pin == base:
                raise conflict
            texts |= _kept_readable(replay, pin, walked)
            log.warning("warning: %s\n%s", conflict.problem, conflict.hint)
        # The variants after a conflict are rewritten too, since the files that they name can no longer be made.
        texts |= _rewritten(replay, pin, [step for step in walked if not step.conflicts], fresh)
        if texts:  # A rewritten file may fall differently on the other pins that it serves.
            replay = Replay(replay.stack.with_variants(pin, texts), old.sources)
    return replay.stack


def _as_read_before(old: Replay, pin: Pin, walked: Sequence[Step]) -> dict[str, bytes]:
    """The variants that only their context placed, which the edit has changed. Now they name the files they were on."""
    texts = {}
    for step in (step for step in walked if step.pick.unread and step.variant.base == pin):
        was = old.stack.by_name[step.patch.name].variant(pin) if step.patch.name in old.stack.by_name else None
        if was and was.diff.text == step.variant.diff.text and not (pick := old.pick(was)).unread:
            texts[step.patch.name] = render(old.objects, [(step.variant.meta, pick.change)])[0]
    return texts


def _kept_readable(replay: Replay, pin: Pin, walked: Sequence[Step]) -> dict[str, bytes]:
    """The pin's conflicting variants that name files which can no longer be made, written against the pin's own.

    `apply --mend` needs the files that a variant names. Where they cannot be had, nothing is stored.
    """
    upstream = replay.sources.base(pin).tree
    plain, at_hand = Classifier(replay.objects, upstream), {None, *upstream.values()}
    texts = {}
    for step in walked:
        variant, pick, change = step.variant, step.pick, step.pick.change
        if not step.conflicts or variant.base != pin or pick.unread:
            at_hand.update(new for _, new in step.change.values())
            continue
        if not at_hand.issuperset(old for old, _ in change.values()):
            if (verdict := plain.classify(pick)).state != "clean":
                raise Conflict(
                    f"the change cannot reach {pin.version}: {replay.conflict(pin, step).problem}; nothing was stored",
                    f"Make it for that pin first, in a checkout from `patchstack apply --upstream {pin.version}"
                    f" --mend --dest DIR`, and export that.\nOr give that pin up: patchstack unpin {pin.version}",
                )
            change = verdict.change
            texts[step.patch.name] = render(replay.objects, [(variant.meta, change)])[0]
        at_hand.update(new for _, new in change.values())
    return texts


def _stale(step: Step) -> bool:
    before = {path: old for path, (old, _) in step.change.items()}
    said = resolve.declared_change(step.variant.diff, before)
    if said is None:
        return any(file.old_blob for file in step.variant.diff.files)
    after = {path: new.blob if new else "" for path, (_, new) in step.change.items()}
    return any(new and not after.get(path, "").startswith(new.blob) for path, (_, new) in said.items())


def _rewritten(replay: Replay, pin: Pin, steps: Sequence[Step], fresh: Collection[str]) -> dict[str, bytes]:
    applied = replay.applied(pin, steps)
    wanted = [
        at
        for at, step in enumerate(applied.steps)
        if step.variant.base == pin and (step.variant.path in fresh or _stale(step))
    ]
    diffs = replay.objects.diffs([applied.commits[at] for at in wanted]) if wanted else []
    chosen = (applied.steps[at] for at in wanted)
    return {step.patch.name: mail.render(step.variant.meta, diff) for step, diff in zip(chosen, diffs, strict=True)}
