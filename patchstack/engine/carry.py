"""What becomes of each patch on the target of a rebase, and what must be restored of those that upstream took."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from patchstack.engine.landed import Place, Verdict
from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import StackClassifier, Step, Target
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, reverse
from patchstack.progress import log
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Variant


@dataclass(frozen=True)
class Carried(Step):
    """A patch on the target. It is `restored` where upstream had taken some or all of it, and the target lacks that."""

    restored: bool = False
    mended: bool = False


def meant_for(patch: Patch, pin: Pin) -> bool:
    """Whether `Applies-To:` lets the patch serve the pin, were it not retired."""
    return (replace(patch, file=patch.listed) if patch.retired else patch).variant(pin) is not None


def _joined(first: Change, second: Change) -> Change:
    both = first | {path: (first.get(path, (old,))[0], new) for path, (old, new) in second.items()}
    return {path: (old, new) for path, (old, new) in both.items() if old != new}


def _source(patch: Patch, target: Pin) -> Variant:
    """The variant that goes onto the target. An empty one only says that its own pin needs nothing."""
    variant = patch.variant(target)
    return variant if variant and (variant.diff.files or variant.base == target) else patch.main


class _Carrier:
    def __init__(self, replay: Replay, target: Pin, mended: Mapping[str, Pick]) -> None:
        self.replay, self.sources, self.target, self.mended = replay, replay.sources, target, mended
        stack = replay.stack
        self.base = stack.manifest.base_pin
        self.variants = {patch: _source(patch, target) for patch in stack.patches if meant_for(patch, target)}
        picks = replay.picks(list(self.variants.values()))
        self.on_target = StackClassifier(stack, replay.objects, Target.of_pin(self.sources, target), picks)
        # The old base shows what upstream had taken by then.
        self.on_base = StackClassifier(stack, replay.objects, Target.of_pin(self.sources, self.base), [])

    def run(self) -> list[Carried]:
        results = []
        may_restore = any(patch.retired or len(patch.variants) > 1 for patch in self.replay.stack.patches)
        for patch in self.replay.stack.patches:
            if patch in self.variants and (carried := self._carry(patch)):
                pick = self.replay.pick(self.variants[patch])
                if not carried.verdict.landed_in:
                    carried = replace(carried, verdict=self.on_target.held_up(patch, pick, carried.verdict))
                self.on_target.take(patch, pick, carried.verdict)
                results.append(carried)
            if may_restore and (variant := patch.variant(self.base)):
                self.on_base.content.take(self.on_base.content.classify(self.replay.pick(variant)).change)
        return results

    def _carry(self, patch: Patch) -> Carried | None:
        """None for a retired patch that stays so."""
        variant = self.variants[patch]
        pick = self.replay.pick(variant)
        if patch.name in self.mended:
            mend = self.mended[patch.name]
            verdict = self.on_target.content.classify(mend) if mend.change else Verdict("landed")
            return Carried(patch, variant, pick, verdict, mended=True)
        earlier = [other for other in reversed(patch.variants) if other.base.order < variant.base.order]
        carried = Carried(patch, variant, pick, self.on_target.classify(patch, variant, pick))
        if not patch.variant(self.target):
            return self._revive(carried, earlier)
        if carried.verdict.landed_in:
            return carried
        if carried.conflicts:
            return self._with_reverted(self._unmended(carried, earlier), earlier)
        for other in earlier:
            if (other.diff.paths, other.diff.changed_lines) != (variant.diff.paths, variant.diff.changed_lines):
                carried = self._restore(carried, other)
        return carried

    def _unmended(self, carried: Carried, earlier: list[Variant]) -> Carried:
        """A release without the change that a patch was mended for gets the patch as it was before."""
        home, target = carried.variant.base, self.on_target.content
        for variant in earlier if self.target.order > home.order else ():  # Upstream has gone back to the very files.
            pick = self.replay.pick(variant)
            same = pick.change and all(target.merger.tree.get(path) == old for path, (old, _) in pick.change.items())
            if same and self._stands_in(pick, verdict := target.classify(pick), carried.pick):
                return Carried(carried.patch, variant, pick, verdict, restored=True)
        if not earlier or not (home.snapshot or self.target.order < home.order):
            return carried
        pick = self.replay.pick(earlier[0])
        if (verdict := target.classify(pick)).state == "conflict":
            return carried
        cut_early = home.snapshot and not self.sources.descends(self.target, home)
        if cut_early or (self.target.order < home.order and self._stands_in(pick, verdict, carried.pick)):
            return Carried(carried.patch, earlier[0], pick, verdict, restored=bool(verdict.change))
        return carried

    def _stands_in(self, earlier: Pick, verdict: Verdict, later: Pick) -> bool:
        """Whether the target lacks nothing of the later variant once it has the earlier, or has its very files."""
        target = self.on_target.content
        tree = target.merger.tree
        same = {path for path, (old, _) in earlier.change.items() if old and tree.get(path) == old}
        rest = {path: entries for path, entries in later.change.items() if path not in same}
        target.take(verdict.change)
        other_files = Pick({path: rest[path] for path in rest.keys() - earlier.change.keys()}, later.origin)
        lacks = target.lacking(Pick(rest, later.origin)) or target.classify(other_files).change
        target.take(reverse(verdict.change))
        return not lacks

    def _with_reverted(self, carried: Carried, earlier: list[Variant]) -> Carried:
        """Where upstream has also reverted what it took of a conflicting patch, a person must resolve that part too.

        They get an earlier variant to resolve, provided that it has all the lines of the later one.
        """
        for variant in earlier if carried.conflicts else ():
            pick = self.replay.pick(variant)
            if self.on_target.content.lacking(pick) - self.on_base.content.lacking(pick):
                if set(variant.diff.changed_lines).issuperset(carried.variant.diff.changed_lines):
                    carried = replace(carried, variant=variant, pick=pick, restored=True)
                elif self.target.order > self.base.order or self.on_base.content.part_held(pick).change:
                    carried = replace(carried, restored=True)
        return carried

    def _revive(self, retired: Carried, earlier: list[Variant]) -> Carried | None:
        """What the target needs of a retired patch, if anything."""
        patch, state = retired.patch, retired.verdict.state
        if state == "landed" and retired.verdict.landed_in:
            return None
        if state != "landed" and self._lacks_its_commit(retired):
            return replace(retired, restored=True)
        carried = replace(retired, verdict=Verdict("landed"))
        for variant in (retired.variant, *earlier):
            carried = self._restore(carried, variant)
        if carried.verdict.state != "landed":
            return carried
        if retired.pick.change and state == "clean":
            log.warning("warning: %s is retired, but %s does not have it", patch.name, self.target.version)
        return None

    def _lacks_its_commit(self, retired: Carried) -> bool:
        """Whether the patch retired for a commit that it names, which the target has reverted or never had."""
        if not self.on_base.classify(retired.patch, retired.variant, retired.pick).landed_in:
            return False
        return not retired.verdict.landed_in and bool(self.on_target.ancestry.tip)

    def _restore(self, carried: Carried, variant: Variant) -> Carried:
        """Add what a variant lost to upstream, where the target lacks that: it was reverted, or cut too early."""
        pick, target, base = self.replay.pick(variant), self.on_target.content, self.on_base.content
        if carried.conflicts or (whole := target.classify(pick)).state == "landed":
            return carried
        # A patch that was retired over a conflict has lost everything.
        given_up = carried.patch.retired and pick is carried.pick and base.classify(pick).state == "conflict"
        lost = pick if given_up else base.part_held(pick)
        target.take(carried.verdict.change)
        missing = target.classify(lost)
        target.take(missing.change)
        reverted = target.lacking(pick) - self._lacking_on_base(carried.patch, pick)
        target.take(reverse(_joined(carried.verdict.change, missing.change)))
        if reverted or (missing.state == "conflict" and not self._has_seen(variant)):
            conflicts = missing.conflicts or whole.conflicts or [Place(path) for path, _ in sorted(reverted)[:1]]
            return Carried(carried.patch, variant, pick, Verdict("conflict", conflicts=conflicts), restored=True)
        if missing.state == "conflict":
            return carried  # Upstream has gone on to rewrite what it took.
        only_adds_files = not any(old for old, _ in missing.change.values())
        if not missing.change or (missing.state == "partial" and only_adds_files and self._has_seen(variant)):
            return carried
        change = _joined(carried.verdict.change, missing.change)
        verdict = Verdict("clean" if whole.state == "clean" else "partial", change, whole.taken)
        return replace(carried, verdict=verdict, restored=True)

    def _lacking_on_base(self, patch: Patch, pick: Pick) -> set[tuple[str, int]]:
        """The edits of `pick` that the old base lacks even with the patch. Upstream may have taken half of an edit."""
        base, own = self.on_base.content, None if patch.retired else patch.variant(self.base)
        change = base.classify(self.replay.pick(own)).change if own else {}
        base.take(change)
        lacking = base.lacking(pick)
        base.take(reverse(change))
        return lacking

    def _has_seen(self, variant: Variant) -> bool:
        """Whether the target comes after the point at which upstream took from this variant."""
        last = min(self.base.order, self.target.order)
        releases = (pin for pin in self.replay.stack.manifest.pins if not pin.snapshot)
        released = any(variant.base.order < pin.order <= last for pin in releases)
        return released or self.sources.descends(self.target, self.base)


def carry(replay: Replay, target: Pin, mended: Mapping[str, Pick]) -> list[Carried]:
    """A result for each patch that is meant for `target`. `mended` holds the resolutions that a person has made."""
    return _Carrier(replay, target, mended).run()
