"""Carrying a stack's own patches over to a newer state of the stack that it extends.

    before    pin -- inherited, old -- ours
    after     pin -- inherited, new -- ours, merged

It is a rebase in which every pin moves at once. The patches are judged by the same classifier, on each pin in turn.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from patchstack.engine.carry import Carried, meant_for
from patchstack.engine.landed import Classifier, Verdict
from patchstack.engine.refresh import render
from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import StackClassifier, Step, Target
from patchstack.errors import CheckFailed, Conflict
from patchstack.git.merge import Pick
from patchstack.git.objects import Change
from patchstack.progress import log
from patchstack.stack import mail, ordering, series
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant, serving, variant_path


@dataclass(frozen=True)
class OnPin:
    """How the inherited patches fall on a pin, and ours after them. `stuck` says that one of ours needs a person."""

    pin: Pin
    beneath: list[Step]
    ours: dict[Patch, Carried]
    stuck: bool


@dataclass(frozen=True)
class _Draft:
    """A variant to store, with the message of `source`. Without a `pick` it keeps that one's diff too."""

    base: Pin
    source: Variant
    pick: Pick | None


class CarryOver:
    """`beneath` is the new stack without our patches. `answers` are people's resolutions, by patch and pin."""

    def __init__(self, old: Replay, beneath: Stack, answers: Mapping[tuple[str, str], Change]) -> None:
        self.old, self.new, self.answers = old, Replay(beneath, old.sources), answers
        self.base = beneath.manifest.base_pin
        self._resolved: dict[Variant, Pick] = {}  # the latest answer, which may serve the next pins as well
        self._failing_before: dict[str, set[str]] = {}
        self._conflicted_before(old.stack.manifest.base_pin)
        self.pins: list[OnPin] = []
        for pin in (self.base, *(pin for pin in reversed(beneath.manifest.pins) if pin != self.base)):
            log.info("carrying the patches over on %s", pin.version)
            self.pins.append(self._on(pin))
            if self.pins[-1].stuck:
                break

    def _conflicted_before(self, pin: Pin) -> set[str]:
        if pin.version not in self._failing_before:
            steps = self.old.walk(pin) if pin in self.old.stack.manifest.pins else []
            self._failing_before[pin.version] = {step.patch.name for step in steps if step.conflicts}
        return self._failing_before[pin.version]

    def _on(self, pin: Pin) -> OnPin:
        beneath = self.new.walk(pin)
        for step in beneath:
            if step.conflicts and step.patch.name not in self._conflicted_before(pin):
                raise Conflict(
                    f"the inherited {step.patch.name} {step.verdict.problem(pin.version)}; nothing was stored",
                    f"If it builds on a patch that you have switched off: patchstack update --without {step.patch.name}"
                    f"\nIf the pin is your own: patchstack unpin {pin.version}",
                )
        variants = {patch: variant for patch in self.old.stack.own if (variant := patch.variant(pin))}
        picks = self.old.picks(list(variants.values()))
        classifier = StackClassifier(self.old.stack, self.old.objects, Target.of_pin(self.old.sources, pin), picks)
        for step in beneath:
            classifier.content.take(step.change)
        ours = {}
        for (patch, variant), pick in zip(variants.items(), picks, strict=True):
            ours[patch] = one = self._carry(classifier, pin, patch, variant, pick)
            classifier.take(patch, pick, one.verdict)
        failing = {patch.name for patch, one in ours.items() if one.conflicts}
        if failing and pin != self.base and failing <= self._conflicted_before(pin):
            log.warning("warning: %s conflicts with %s, as it did before", min(failing), pin.version)
            failing = set()
        return OnPin(pin, [step for step in beneath if not step.conflicts], ours, bool(failing))

    def _carry(self, classifier: StackClassifier, pin: Pin, patch: Patch, variant: Variant, pick: Pick) -> Carried:
        verdict = classifier.classify(patch, variant, pick)
        if (change := self.answers.get((patch.name, pin.version))) is not None:
            self._resolved[variant] = Pick(change, self.old.sources.base(pin).tree)
        elif verdict.state != "conflict" or variant not in self._resolved:
            return Carried(patch, variant, pick, verdict)
        answer = self._resolved[variant]
        verdict = classifier.content.classify(answer) if answer.change else Verdict("landed")
        return Carried(patch, variant, answer, verdict, mended=True)

    def _draft(self, patch: Patch, on: OnPin) -> _Draft:
        one = on.ours[patch]
        change = one.pick.change if one.conflicts else one.change
        return _Draft(on.pin, one.variant, Pick(change, self.old.sources.base(on.pin).tree))

    def _main(self, patch: Patch) -> _Draft | None:
        """The variant that the series will list. None where no pin needs the patch any more."""
        served = [on for on in self.pins if patch in on.ours]
        needing = [on for on in served if not on.ours[patch].landed or not patch.main.diff.files]
        if not needing and (served or patch.retired):
            return None
        if not needing or not (patch.retired or meant_for(patch, self.base)):
            return _Draft(self.base, patch.main, None)
        home = needing[0] if needing[0].pin == self.base else max(needing, key=lambda on: on.pin.order)
        return _Draft(home.pin, patch.main, self._draft(patch, home).pick)

    def _add_variants(self, drafts: Mapping[Patch, dict[str, _Draft]], last: Mapping[Patch, Pin], on: OnPin) -> bool:
        """Add the variants that a pin needs, and say whether there were any."""
        classifier, added = Classifier(self.old.objects, self.old.sources.base(on.pin).tree), False
        for step in on.beneath:
            classifier.take(step.change)
        for patch, one in on.ours.items():
            is_served = patch in drafts and not (patch in last and on.pin.order > last[patch].order)
            if is_served and not self._serves(serving(drafts[patch].values(), on.pin), classifier, on.pin, one):
                drafts[patch][on.pin.version] = self._draft(patch, on)
                added = True
            classifier.take(one.change)
        return added

    @staticmethod
    def _serves(draft: _Draft, classifier: Classifier, pin: Pin, wanted: Step) -> bool:
        if draft.base == pin or not draft.pick:
            return draft.base == pin
        if draft.base.snapshot and pin.sha256:  # Users of a release must not need upstream's git.
            return draft.pick.change == wanted.change and not wanted.conflicts
        verdict = classifier.classify(draft.pick)
        return (verdict.state == "conflict", verdict.change) == (wanted.conflicts, wanted.change)

    def write(self, successors: Mapping[Patch, str]) -> Stack:
        """The new stack. `successors` has the new name of each inherited patch that moved, or "" where it is gone."""
        old = self.old.stack
        mains = {patch: main for patch in old.own if (main := self._main(patch))}
        last = {patch: main.base for patch, main in mains.items() if main.base != self.base}
        drafts = {patch: {main.base.version: main} for patch, main in mains.items()}
        while [on for on in self.pins if self._add_variants(drafts, last, on)]:
            pass
        gone = {patch: "" for patch in old.own if patch not in mains}
        reworded = ordering.renamed_needs(old, {**successors, **gone})
        own_series = [name for name in old.manifest.series if name not in old.inherited_series]
        replaced = {variant.path for patch in old.own for variant in patch.variants}
        files = {p: data for p, data in old.files.items() if p.partition("/")[0] in own_series and p not in replaced}
        for patch in old.own:
            listing, listed = f"{patch.series}/series", patch.listed
            for draft in drafts.get(patch, {}).values():
                on_base = draft.base == self.base and patch not in last
                path = variant_path(patch.series, patch.file, None if on_base else draft.base)
                files[path] = self._text(draft, reworded.get(draft.source.path) or old.files[draft.source.path])
                listed = path.partition("/")[2] if draft is mains[patch] else listed
            if patch in gone:
                files[listing] = series.cut(files[listing], patch.listed)[0]
            elif listed != patch.listed or patch.main.diff.strip != 1:
                files[listing] = series.renamed(files[listing], {patch.listed: listed})
        new = self.new.stack.edited(files)
        self._check(new)
        return new

    def _text(self, draft: _Draft, text: bytes) -> bytes:
        """A file that makes just that change keeps its bytes."""
        source = draft.source
        if not draft.pick or (source.diff.strip == 1 and draft.pick.change == self.old.pick(source).change):
            return text
        return render(self.old.objects, [(mail.parse(text, source.path).meta, draft.pick.change)])[0]

    def _check(self, new: Stack) -> None:
        """Read the new files as `apply` will."""
        replay = Replay(new, self.old.sources)
        for on in self.pins if self.old.stack.own else ():
            got = {step.patch.name: step for step in replay.walk(on.pin)}
            for patch, wanted in on.ours.items():
                step = got.get(patch.name)
                if ((step.conflicts, step.change) if step else (False, {})) != (wanted.conflicts, wanted.change):
                    raise CheckFailed(
                        f"the rewritten {patch.name} would fall otherwise on {on.pin.version}; nothing was stored",
                        "This is a fault of patchstack's. Please report it, with the stack and the command.",
                    )
