"""Writing a rebase's result as patch files, such that every other pin still gets the tree that it got before.

The main variant of each patch is written against the new base. Then each pin is replayed, and a patch that would now
fall on it differently gets a variant there.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from patchstack.engine import resolve
from patchstack.engine.carry import Carried, meant_for
from patchstack.engine.landed import Classifier
from patchstack.engine.refresh import render
from patchstack.engine.replay import Replay
from patchstack.errors import CheckFailed, Conflict
from patchstack.git import blobs
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, advance, difference
from patchstack.progress import log
from patchstack.stack import manifest, series
from patchstack.stack.mail import Meta
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant, serving, variant_path

Wanted = dict[Patch, Change | None]
"""What each patch that a pin needs must change in it. None where the patch conflicts with that pin anyway."""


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


class _Writer:
    def __init__(self, replay: Replay, target: Pin, carried: Sequence[Carried], base: Pin) -> None:
        self.replay, self.stack, self.target, self.base = replay, replay.stack, target, base
        self.moving = base != self.stack.manifest.base_pin
        self.carried = {one.patch: one for one in carried}
        others = [pin for pin in self.stack.manifest.pins if pin != target]
        self.whole: set[tuple[str, Variant]] = set()  # each variant, with the pins that need all of it, just as it is
        self.wanted = {pin.version: self._wanted(pin) for pin in replay.each(others, "replaying on")}
        self.whole |= {(target.version, c.variant) for c in carried if c.verdict.state == "clean" and not c.mended}
        self.wanted[target.version] = {
            one.patch: None if one.conflicts else one.change for one in carried if not one.landed
        }
        rolling = [pin for pin in others if self.moving and pin.rolling]
        self.dropped = [pin for pin in rolling if not self._last_home(pin) and not self._holds_unmended(pin)]
        pins = [pin for pin in others if pin not in self.dropped]
        self.pins = sorted([*pins, target], key=lambda pin: pin.order, reverse=True)
        self.plans = {patch: self._plan(patch) for patch in self.stack.patches}

    def _wanted(self, pin: Pin) -> Wanted:
        wanted: Wanted = {}
        for step in self.replay.walk(pin):
            patch = step.patch
            if step.conflicts:
                log.warning("warning: %s conflicts with %s, as it did before", patch.name, pin.version)
                wanted[patch] = None
            elif step.change or not patch.main.diff.files:
                wanted[patch] = step.change
                if step.verdict.state == "clean":
                    self.whole.add((pin.version, step.variant))
        return wanted

    def _last_home(self, pin: Pin) -> bool:
        """Whether some patch would have no pin to be written against without this one."""
        others = [wanted for version, wanted in self.wanted.items() if version != pin.version]
        homed = (patch for patch in self.stack.patches if patch.main.base == pin)
        return any(not any(patch in wanted for wanted in others) for patch in homed)

    def _holds_unmended(self, pin: Pin) -> bool:
        """Whether a variant written against this pin conflicts with another pin, and may differ from its successor.

        The other pin would be served by the variant of a later pin, and so lose what upstream has taken there.
        """
        for other in self.stack.manifest.pins:
            for patch, change in self.wanted[other.version].items():
                if change is None and (variant := patch.variant(other)) and variant.base == pin:
                    later = [self.target, *(one for one in self.stack.manifest.pins if one.order > pin.order)]
                    if any((one.version, variant) not in self.whole for one in later):
                        return True
        return False

    def _plan(self, patch: Patch) -> _PatchFiles:
        plan, main = _PatchFiles(), patch.main
        for variant in patch.variants:
            # A variant that differs from the main variant only in its line numbers stays only if it is needed.
            spare = self.moving and not patch.retired and (variant is main or _alike(variant, main))
            if variant.base in self.pins and not spare:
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
            homes = needing[:1] + ([main.base] if main.base in self.pins and (patch.retired or not needing) else [])
            last = plan.retired_at = max(homes, key=lambda pin: pin.order)
            plan.drafts = {version: draft for version, draft in plan.drafts.items() if draft.base.order <= last.order}
            if last.version not in plan.drafts:
                plan.drafts[last.version] = self._draft(patch, last, keep=not needing)
        return plan

    def _draft(self, patch: Patch, pin: Pin, keep: bool = False) -> _Draft:
        """The variant that is written against `pin`. A file that says just that keeps its bytes."""
        one = self.carried.get(patch) if pin == self.target else None
        variant = one.variant if one else patch.variant(pin) or patch.main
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

    def write(self) -> Stack:
        # A variant serves the pins before it, which come later in this loop; after the base, those after it too.
        while [
            pin for pin in self.replay.each(self.pins, "fitting to") if self._serve(pin) and pin.order > self.base.order
        ]:
            pass
        self._render([draft for plan in self.plans.values() for draft in plan.drafts.values() if draft.text is None])
        files: dict[str, bytes | None] = {e.path: None for patch in self.stack.patches for e in patch.variants}
        for patch, plan in self.plans.items():
            for draft in plan.drafts.values():
                is_main = draft.base == self.base and not plan.retired_at
                files[variant_path(patch.series, patch.file, None if is_main else draft.base)] = draft.text
        for name in self.stack.manifest.series:
            files |= self._listing(name, files)
        new = self.stack.edited(files | {manifest.FILE: self._manifest()})
        self._check(new)
        return new

    def _render(self, drafts: Sequence[_Draft]) -> None:
        steps = [(draft.meta, draft.pick.change) for draft in drafts if draft.pick]
        for draft, text in zip(drafts, render(self.replay.objects, steps), strict=True):
            draft.text = text

    def _listing(self, name: str, files: Mapping[str, bytes | None]) -> dict[str, bytes]:
        renamed = {}
        for patch in self.stack.in_series(name):
            last = self.plans[patch].retired_at
            path = f"{last.version}/{patch.file}" if last else patch.file
            rewritten = patch.main.diff.strip != 1 and files[f"{name}/{path}"] != self.stack.files[patch.main.path]
            if path != patch.listed or rewritten:
                renamed[patch.listed] = path
        return {f"{name}/series": series.renamed(self.stack.files[f"{name}/series"], renamed)} if renamed else {}

    def _manifest(self) -> bytes:
        text = self.stack.files[manifest.FILE]
        for pin in self.dropped:
            text = manifest.edit(text, drop_pin=pin)
        added = None if self.target in self.stack.manifest.pins else self.target
        return manifest.edit(text, add_pin=added, base=self.base.version if self.moving else "")

    def _check(self, new: Stack) -> None:
        """Read the new files as `apply` will."""
        replay = Replay(new, self.replay.sources)
        for pin in replay.each(self.pins, "checking"):
            changes = list(self.wanted[pin.version].values())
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
    return _Writer(replay, target, carried, base).write()
