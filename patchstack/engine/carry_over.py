"""Carrying a stack's own patches over to a newer state of the stack that it extends.

    before    pin -- inherited, old -- ours
    after     pin -- inherited, new -- ours, merged

It is a rebase in which every pin moves at once, with the same classifier and the same writer.
"""

from collections.abc import Mapping

from patchstack.engine.carry import Carried
from patchstack.engine.landed import Verdict
from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import StackClassifier, Target
from patchstack.engine.variants import OnPin, Writer
from patchstack.errors import Conflict
from patchstack.git.merge import Pick
from patchstack.git.objects import Change
from patchstack.progress import log
from patchstack.stack import ordering
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant


class CarryOver:
    """`beneath` is the new stack without our patches. `answers` are people's resolutions, by patch and pin.

    It goes through the pins, the base first, until it is `stuck` at a patch that needs a person.
    """

    def __init__(self, old: Replay, beneath: Stack, answers: Mapping[tuple[str, str], Change]) -> None:
        self.old, self.new, self.answers = old, Replay(beneath, old.sources), answers
        self.base = beneath.manifest.base_pin
        self._resolved: dict[Variant, Pick] = {}  # the latest answer, which may serve the next pins as well
        self._failing_before: dict[str, set[str]] = {}
        self._conflicted_before(old.stack.manifest.base_pin)
        self.on_pins: list[OnPin[Carried]] = []
        self.stuck = False
        for pin in (self.base, *(pin for pin in reversed(beneath.manifest.pins) if pin != self.base)):
            log.info("carrying the patches over on %s", pin.version)
            self.on_pins.append(on := self._on(pin))
            if failing := {step.patch.name for step in on.steps if step.conflicts}:
                self.stuck = pin == self.base or not failing <= self._conflicted_before(pin)
                if self.stuck:
                    break
                log.warning("warning: %s conflicts with %s, as it did before", min(failing), pin.version)

    def _conflicted_before(self, pin: Pin) -> set[str]:
        if pin.version not in self._failing_before:
            steps = self.old.walk(pin) if pin in self.old.stack.manifest.pins else []
            self._failing_before[pin.version] = {step.patch.name for step in steps if step.conflicts}
        return self._failing_before[pin.version]

    def _on(self, pin: Pin) -> OnPin[Carried]:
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
        ours = []
        for (patch, variant), pick in zip(variants.items(), picks, strict=True):
            ours.append(one := self._carry(classifier, pin, patch, variant, pick))
            classifier.take(patch, pick, one.verdict)
        return OnPin(pin, ours, beneath)

    def _carry(self, classifier: StackClassifier, pin: Pin, patch: Patch, variant: Variant, pick: Pick) -> Carried:
        verdict = classifier.classify(patch, variant, pick)
        if (change := self.answers.get((patch.name, pin.version))) is not None:
            self._resolved[variant] = Pick(change, self.old.sources.base(pin).tree)
        elif verdict.state != "conflict" or variant not in self._resolved:
            return Carried(patch, variant, pick, verdict)
        answer = self._resolved[variant]
        verdict = classifier.content.classify(answer) if answer.change else Verdict("landed")
        return Carried(patch, variant, answer, verdict, mended=True)

    def write(self, successors: Mapping[Patch, str]) -> Stack:
        """The new stack. `successors` has the new name of each inherited patch that moved, or "" where it is gone."""
        old = self.old.stack
        writer = Writer(self.old, self.on_pins, self.base, renew=True)
        ours = {path: data for path, data in old.files.items() if path.partition("/")[0] in old.own_series}
        new = writer.write({**self.new.stack.files, **ours})
        return new.edited(ordering.renamed_needs(old, {**successors, **dict.fromkeys(writer.needless, "")}, new.own))
