"""Writing the result of a rebase or an update as patch files, such that each pin gets the tree that it should.

The main variant of each patch is written against the new base. Then each pin is replayed, and a patch that would now
fall on it differently gets a variant there.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from patchstack.engine import resolve
from patchstack.engine.carry import Carried, meant_for
from patchstack.engine.landed import Classifier
from patchstack.engine.refresh import render
from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import Step
from patchstack.errors import CheckFailed, Conflict
from patchstack.git import blobs
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, advance, difference
from patchstack.progress import log
from patchstack.stack import manifest, series
from patchstack.stack.mail import Meta
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant, serving, variant_path

_StepT = TypeVar("_StepT", bound=Step, covariant=True)

Wanted = dict[Patch, Change | None]
"""What each patch that a pin needs must change in it. None where the patch conflicts with that pin anyway."""


@dataclass(frozen=True)
class OnPin(Generic[_StepT]):
    """How the patches to write must fall on a pin, behind the inherited patches `beneath` them."""

    pin: Pin
    steps: Sequence[_StepT]
    beneath: Sequence[Step] = ()


@dataclass
class _Draft:
    """A variant to store. It has a `text` where a file that exists will do, and no `pick` if it cannot be read."""

    base: Pin
    meta: Meta
    pick: Pick | None
    text: bytes | None = None


@dataclass
class _PatchFiles:
    """The variants that one patch will have, by their pins' versions."""

    drafts: dict[str, _Draft] = field(default_factory=dict)
    retired_at: Pin | None = None

    def draft_for(self, pin: Pin) -> _Draft | None:
        if self.retired_at and pin.order > self.retired_at.order:
            return None
        return serving(self.drafts.values(), pin)


class Writer:
    """With `renew`, it writes only the stack's own patches, and the files under all of their variants have changed."""

    def __init__(self, replay: Replay, on_pins: Sequence[OnPin[Step]], base: Pin, renew: bool = False) -> None:
        self.replay, self.stack, self.base, self.renew = replay, replay.stack, base, renew
        self.moving = renew or base != self.stack.manifest.base_pin
        self.pins = sorted((on.pin for on in on_pins), key=lambda pin: pin.order, reverse=True)
        self.beneath = {on.pin.version: on.beneath for on in on_pins}
        self.steps = {on.pin.version: {step.patch: step for step in on.steps} for on in on_pins}
        self.whole: set[tuple[str, Variant]] = set()  # each variant, with the pins that need all of it, just as it is
        self.wanted = {on.pin.version: self._wanted(on) for on in on_pins}
        self.patches = self.stack.own if renew else self.stack.patches
        self.needless = [patch for patch in self.patches if renew and self._is_needless(patch)]
        self.plans: dict[Patch, _PatchFiles] = {}

    def _wanted(self, on: OnPin[Step]) -> Wanted:
        wanted: Wanted = {}
        for step in on.steps:
            if step.conflicts:
                wanted[step.patch] = None
            elif not step.landed if isinstance(step, Carried) else step.change or not step.patch.main.diff.files:
                wanted[step.patch] = step.change
                if step.verdict.state == "clean" and not (isinstance(step, Carried) and step.mended):
                    self.whole.add((on.pin.version, step.variant))
        return wanted

    def _is_needless(self, patch: Patch) -> bool:
        """A patch that `Applies-To:` keeps from every pin may yet be needed."""
        judged = patch.retired or any(patch in steps for steps in self.steps.values())
        return judged and not any(patch in wanted for wanted in self.wanted.values())

    def can_drop(self, pin: Pin, target: Pin) -> bool:
        return not self._last_home(pin) and not self._holds_unmended(pin, target)

    def _last_home(self, pin: Pin) -> bool:
        """Whether some patch would have no pin to be written against without this one."""
        others = [wanted for version, wanted in self.wanted.items() if version != pin.version]
        homed = (patch for patch in self.stack.patches if patch.main.base == pin)
        return any(not any(patch in wanted for wanted in others) for patch in homed)

    def _holds_unmended(self, pin: Pin, target: Pin) -> bool:
        """Whether a variant written against this pin conflicts with another pin, and may differ from its successor.

        The other pin would be served by the variant of a later pin, and so lose what upstream has taken there.
        """
        for other in self.stack.manifest.pins:
            for patch, change in self.wanted[other.version].items():
                if change is None and (variant := patch.variant(other)) and variant.base == pin:
                    later = [target, *(one for one in self.stack.manifest.pins if one.order > pin.order)]
                    if any((one.version, variant) not in self.whole for one in later):
                        return True
        return False

    def _plan(self, patch: Patch) -> _PatchFiles:
        plan, main = _PatchFiles(), patch.main
        for variant in patch.variants:
            # A variant that differs from the main variant only in its line numbers stays only if it is needed.
            spare = self.moving and not patch.retired and (variant is main or _alike(variant, main))
            if variant.base not in self.pins or spare:
                continue
            if self.renew and patch in self.steps[variant.base.version]:
                plan.drafts[variant.base.version] = self._draft(patch, variant.base)
            else:
                text = self.stack.files[variant.path]
                plan.drafts[variant.base.version] = _Draft(variant.base, variant.meta, self.replay.pick(variant), text)
        needing = [pin for pin in self.pins if patch in self.wanted[pin.version]]
        if not patch.retired and not self.moving:
            return plan
        if not patch.retired and not meant_for(patch, self.base):
            plan.drafts[self.base.version] = _Draft(self.base, main.meta, None, self.stack.files[main.path])
        elif self.moving and self.base in needing and not (patch.retired and self.base.order < main.base.order):
            plan.drafts[self.base.version] = self._draft(patch, self.base)
        else:
            stays = main.base in self.pins and not self.renew and (patch.retired or not needing)
            homes = needing[:1] + ([main.base] if stays else [])
            last = plan.retired_at = max(homes, key=lambda pin: pin.order)
            plan.drafts = {version: draft for version, draft in plan.drafts.items() if draft.base.order <= last.order}
            if last.version not in plan.drafts:
                plan.drafts[last.version] = self._draft(patch, last, keep=not needing)
        return plan

    def _draft(self, patch: Patch, pin: Pin, keep: bool = False) -> _Draft:
        """The variant that is written against `pin`. A file that says just that keeps its bytes."""
        step = self.steps[pin.version].get(patch)
        variant = step.variant if step else patch.variant(pin) or patch.main
        pick, text = self.replay.pick(variant), self.stack.files[variant.path]
        change = self.wanted[pin.version].get(patch, {})
        if keep or change is None:
            return _Draft(pin, variant.meta, pick, text)
        # Users of releases read a variant for a snapshot by its index lines, if it is to take no git.
        before = {path: old for path, (old, _) in change.items()}
        declared = resolve.declared_change(variant.diff, before) is not None
        readable = variant.diff.strip == 1 and (declared or not pin.snapshot)
        pick, same = Pick(change, self.replay.sources.base(pin).tree), change == pick.change and readable
        return _Draft(pin, variant.meta, pick, text if same else None)

    def _needs_git(self, patch: Patch, draft: _Draft, pin: Pin) -> bool:
        """Whether this release could read the draft only on a snapshot, which has no sdist."""
        if not (pin.sha256 and draft.base.snapshot and draft.pick):
            return False
        homes = [pin, *[other for other in self.pins if other.sha256 and other.order < draft.base.order][:1]]
        return all(self.wanted[home.version].get(patch) != draft.pick.change for home in homes)

    def _check_not_cut_off(self, pin: Pin, patch: Patch, draft: _Draft) -> None:
        """A draft that comes between `pin` and the variant that conflicts with it must hold all of that variant."""
        variant = patch.variant(pin) or patch.main
        if pin.order < draft.base.order < variant.base.order and (draft.base.version, variant) not in self.whole:
            raise Conflict(
                f"{patch.name} conflicts with {pin.version}, which would get it as it is for {draft.base.version}"
                " and may need more than that; nothing was stored",
                f"Resolve that first, with `patchstack apply --upstream {pin.version} --mend --dest DIR` and"
                f" `patchstack export`, then run this again.\nOr give that pin up: patchstack unpin {pin.version}",
            )

    def _serve(self, pin: Pin) -> bool:
        """Add the variants that `pin` needs, and say whether there were any."""
        tree, wanted = self.replay.sources.base(pin).tree, self.wanted[pin.version]
        todo = [(p, draft) for p, plan in self.plans.items() if meant_for(p, pin) and (draft := plan.draft_for(pin))]
        pairs = ((draft.pick.change, wanted.get(patch) or {}) for patch, draft in todo if draft.pick)
        blobs.merge_all(self.replay.objects, (triple for pair in pairs for triple in _merges(*pair)))
        classifier, added = Classifier(self.replay.objects, tree), False
        for step in self.beneath[pin.version]:
            classifier.take(step.change)
        for patch, draft in todo:
            if (change := wanted.get(patch, {})) is None:
                self._check_not_cut_off(pin, patch, draft)
                continue
            verdict = draft.pick and not self._needs_git(patch, draft, pin) and classifier.classify(draft.pick)
            if not verdict or verdict.state == "conflict" or verdict.change != change:
                self.plans[patch].drafts[pin.version] = self._draft(patch, pin)
                added = True
            classifier.take(change)
        return added

    def write(self, others: Mapping[str, bytes], dropped: Collection[Pin] = ()) -> Stack:
        """The new stack. `others` are its files but for the patches and their series' lists, and lack `dropped`."""
        self.pins = [pin for pin in self.pins if pin not in dropped]
        self.plans = {patch: self._plan(patch) for patch in self.patches if patch not in self.needless}
        # A variant serves the pins before it, which come later in this loop; after the base, those after it too.
        while [
            pin for pin in self.replay.each(self.pins, "fitting to") if self._serve(pin) and pin.order > self.base.order
        ]:
            pass
        self._render([draft for plan in self.plans.values() for draft in plan.drafts.values() if draft.text is None])
        replaced = {variant.path for patch in self.patches for variant in patch.variants}
        files = {path: data for path, data in others.items() if path not in replaced}
        for patch, plan in self.plans.items():
            for draft in plan.drafts.values():
                is_main = draft.base == self.base and not plan.retired_at
                files[variant_path(patch.series, patch.file, None if is_main else draft.base)] = draft.text or b""
        for name in {patch.series for patch in self.patches}:
            files[f"{name}/series"] = self._listing(name, files)
        new = Stack(self.stack.root, files)
        self._check(new)
        return new

    def _render(self, drafts: Sequence[_Draft]) -> None:
        steps = [(draft.meta, draft.pick.change) for draft in drafts if draft.pick]
        for draft, text in zip(drafts, render(self.replay.objects, steps), strict=True):
            draft.text = text

    def _listing(self, name: str, files: Mapping[str, bytes]) -> bytes:
        text, renamed = self.stack.files[f"{name}/series"], {}
        for patch in self.stack.in_series(name):
            if patch not in self.plans:
                text = series.cut(text, patch.listed)[0]
                continue
            last = self.plans[patch].retired_at
            path = f"{last.version}/{patch.file}" if last else patch.file
            rewritten = patch.main.diff.strip != 1 and files[f"{name}/{path}"] != self.stack.files[patch.main.path]
            if path != patch.listed or rewritten:
                renamed[patch.listed] = path
        return series.renamed(text, renamed) if renamed else text

    def _check(self, new: Stack) -> None:
        """Read the new files as `apply` will."""
        replay = Replay(new, self.replay.sources)
        for pin in replay.each(self.pins, "checking"):
            changes = [None if step.conflicts else step.change for step in self.beneath[pin.version]]
            changes += self.wanted[pin.version].values()
            if None in changes:
                continue
            tree = dict(replay.sources.base(pin).tree)
            for change in filter(None, changes):
                advance(tree, change)
            try:
                problem = ", ".join(difference(tree, replay.apply(pin).tree))
            except Conflict as conflict:
                problem = conflict.problem
            if problem:
                raise CheckFailed(
                    f"the rewritten patches would give {pin.version} another tree ({problem}); nothing was stored",
                    "This is a fault of patchstack's. Please report it, with the stack and the command.",
                )


def _merges(change: Change, wanted: Change) -> Iterator[blobs.Triple]:
    """The merges that bring `change` onto the files that `wanted` starts from."""
    for path, (old, new) in change.items():
        ours = wanted.get(path, (None, None))[0]
        if old and new and ours and all(map(blobs.is_file, (old, ours, new))):
            yield old.blob, ours.blob, new.blob


def _alike(one: Variant, other: Variant) -> bool:
    return one.meta == other.meta and one.diff.fingerprint == other.diff.fingerprint


def rewrite(replay: Replay, target: Pin, carried: Sequence[Carried], base: Pin) -> Stack:
    """The stack with `target` pinned and served as `carried` says, and written against `base`."""
    stack = replay.stack
    others = [pin for pin in stack.manifest.pins if pin != target]
    as_before = [OnPin(pin, replay.walk(pin)) for pin in replay.each(others, "replaying on")]
    for on in as_before:
        for step in (step for step in on.steps if step.conflicts):
            log.warning("warning: %s conflicts with %s, as it did before", step.patch.name, on.pin.version)
    writer = Writer(replay, [*as_before, OnPin(target, carried)], base)
    dropped = [pin for pin in others if writer.moving and pin.rolling and writer.can_drop(pin, target)]
    text = stack.files[manifest.FILE]
    for pin in dropped:
        text = manifest.edit(text, drop_pin=pin)
    added = None if target in stack.manifest.pins else target
    text = manifest.edit(text, add_pin=added, base=base.version if writer.moving else "")
    return writer.write({**stack.files, manifest.FILE: text}, dropped)
