"""Judging every patch of a stack on the target of a rebase."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from patchstack.engine.landed import Classifier, Verdict
from patchstack.engine.replay import Replay
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, reverse
from patchstack.progress import log
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Variant
from patchstack.upstream.target import History


@dataclass(frozen=True)
class Carried:
    """A patch on the target. It is `restored` where upstream had taken some or all of it, and the target lacks that."""

    patch: Patch
    variant: Variant
    pick: Pick
    verdict: Verdict
    waits_for: list[str] = field(default_factory=list)
    restored: bool = False
    mended: bool = False


def meant_for(patch: Patch, pin: Pin) -> bool:
    """Whether `Applies-To:` lets the patch serve the pin, were it not retired."""
    return (replace(patch, file=patch.listed) if patch.retired else patch).variant(pin) is not None


def _changed_lines(variant: Variant) -> list[bytes]:
    hunks = (hunk for file in variant.diff.files for hunk in file.hunks)
    return [line for hunk in hunks for line in hunk.lines if line.startswith((b"+", b"-"))]


def _joined(first: Change, second: Change) -> Change:
    both = first | {path: (first.get(path, (old,))[0], new) for path, (old, new) in second.items()}
    return {path: (old, new) for path, (old, new) in both.items() if old != new}


def _source(patch: Patch, target: Pin) -> Variant:
    """The variant to carry. An empty variant only says that its own pin needs nothing."""
    variant = patch.variant(target)
    return variant if variant and (variant.diff.files or variant.base == target) else patch.main


class _Carrier:
    def __init__(self, replay: Replay, history: History, target: Pin, mended: Mapping[str, Pick]) -> None:
        self.replay, self.history, self.target, self.mended = replay, history, target, mended
        self.base = replay.stack.manifest.base_pin
        self.sources = {patch: _source(patch, target) for patch in replay.stack.patches if meant_for(patch, target)}
        picks = [replay.pick(variant) for variant in self.sources.values()]
        self.judge = Classifier(replay.objects, history.base(target).tree, picks)
        # The old base without the patches that are stuck. It tells which others cannot do without them.
        self.home = Classifier(replay.objects, history.base(self.base).tree, [])
        self.stuck: dict[Patch, Carried] = {}

    def run(self) -> list[Carried]:
        results = []
        for patch in self.replay.stack.patches:
            variant = patch.variant(self.base)
            at_home = self.home.classify(self.replay.pick(variant)) if variant else Verdict("landed")
            if patch in self.sources and (carried := self._carry(patch)):
                if waits := self._waits_for(carried, at_home):
                    carried = replace(carried, verdict=Verdict("conflict"), waits_for=waits)
                results.append(carried)
                if carried.verdict.state == "conflict":
                    self.stuck[patch] = carried
                    continue
                self.judge.take(carried.verdict.change)
            self.home.take(at_home.change)
        return results

    def _carry(self, patch: Patch) -> Carried | None:
        """None for a retired patch that stays so."""
        variant = self.sources[patch]
        pick = self.replay.pick(variant)
        if patch.name in self.mended:
            mend = self.mended[patch.name]
            verdict = self.judge.classify(mend) if mend.change else Verdict("landed")
            return Carried(patch, variant, pick, verdict, mended=True)
        earlier = [other for other in reversed(patch.variants) if other.base.order < variant.base.order]
        if not patch.variant(self.target):
            return self._revive(patch, [variant, *earlier])
        carried = Carried(patch, variant, pick, self.judge.classify(pick))
        if carried.verdict.state == "conflict":
            return self._unmended(carried, earlier)
        for other in earlier:
            if (other.diff.paths, _changed_lines(other)) != (variant.diff.paths, _changed_lines(variant)):
                carried = self._restore(carried, other)
        return carried

    def _unmended(self, carried: Carried, earlier: list[Variant]) -> Carried:
        """A patch that was mended for a snapshot goes to a release cut before that snapshot as it was before."""
        home = carried.variant.base
        if earlier and home.snapshot and not self.history.descends(self.target, home):
            pick = self.replay.pick(earlier[0])
            if (verdict := self.judge.classify(pick)).state != "conflict":
                return Carried(carried.patch, earlier[0], pick, verdict, restored=bool(verdict.change))
        return carried

    def _revive(self, patch: Patch, variants: list[Variant]) -> Carried | None:
        carried = Carried(patch, variants[0], self.replay.pick(variants[0]), Verdict("landed"))
        for variant in variants:
            carried = self._restore(carried, variant)
        if carried.verdict.state != "landed":
            return carried
        if carried.pick.change and self.judge.classify(carried.pick).state == "clean":
            log.warning("warning: %s is retired, but %s does not have it", patch.name, self.target.version)
        return None

    def _restore(self, carried: Carried, variant: Variant) -> Carried:
        """Add what a variant lost to upstream, where the target lacks that: it was reverted, or cut too early."""
        pick = self.replay.pick(variant)
        if carried.verdict.state == "conflict" or (whole := self.judge.classify(pick)).state == "landed":
            return carried
        # A patch that was retired over a conflict has lost everything.
        given_up = carried.patch.retired and pick is carried.pick and self.home.classify(pick).state == "conflict"
        lost = pick if given_up else self.home.part_held(pick)
        self.judge.take(carried.verdict.change)
        missing = self.judge.classify(lost)
        self.judge.take(reverse(carried.verdict.change))
        if missing.state == "conflict":
            if self._has_seen(variant):
                return carried  # Upstream has gone on to rewrite what it took.
            return Carried(carried.patch, variant, pick, missing, restored=True)
        only_adds_files = not any(old for old, _ in missing.change.values())
        if not missing.change or (missing.state == "partial" and only_adds_files and self._has_seen(variant)):
            return carried
        change = _joined(carried.verdict.change, missing.change)
        verdict = Verdict("clean" if whole.state == "clean" else "partial", change, whole.taken)
        return replace(carried, verdict=verdict, restored=True)

    def _has_seen(self, variant: Variant) -> bool:
        """Whether the target comes after the point at which upstream took from this variant."""
        last = min(self.base.order, self.target.order)
        releases = (pin for pin in self.replay.stack.manifest.pins if not pin.snapshot)
        released = any(variant.base.order < pin.order <= last for pin in releases)
        return released or self.history.descends(self.target, self.base)

    def _waits_for(self, carried: Carried, at_home: Verdict) -> list[str]:
        if not self.stuck or carried.verdict.state == "landed":
            return []
        needed = [patch for patch in self.replay.stack.needs(carried.patch) if patch in self.stuck]
        if carried.verdict.state == at_home.state == "conflict":
            paths = {place.file for place in at_home.conflicts} or set(carried.pick.change)
            needed += [patch for patch, other in self.stuck.items() if paths & other.pick.change.keys()][-1:]
        return [patch.name for patch in dict.fromkeys(needed)]


def carry(replay: Replay, history: History, target: Pin, mended: Mapping[str, Pick]) -> list[Carried]:
    """A result for each patch that is meant for `target`. `mended` holds the resolutions that a person has made."""
    return _Carrier(replay, history, target, mended).run()
