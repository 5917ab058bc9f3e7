"""Replaying a stack on a pin. Every other operation stands on this one.

A patch is first resolved to a change between blobs, on the pin that it was written against. That change is then merged
into this pin's tree. So a hunk is never placed by searching for its context where a three-way merge is possible.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from patchstack.engine import resolve
from patchstack.engine.resolver import Resolver
from patchstack.engine.stack_classifier import StackClassifier, Step, Target
from patchstack.errors import Conflict
from patchstack.git.merge import Pick
from patchstack.git.objects import Objects, Tree, advance, scratch
from patchstack.progress import log
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant
from patchstack.upstream.sources import Base, Choice, Sources

_LONG = 1000  # patches times pins


@dataclass(frozen=True)
class Applied:
    """A pin with patches on it. `steps` leaves out the patches that are not meant for it or that it holds already."""

    objects: Objects
    pin: Pin
    base: Base
    steps: list[Step]
    landed: list[Patch]

    @cached_property
    def tree(self) -> Tree:
        tree = dict(self.base.tree)
        for step in self.steps:
            advance(tree, step.change)
        return tree

    @cached_property
    def commits(self) -> list[str]:
        return self.objects.commit(self.base.commit, [(step.variant.meta, step.change) for step in self.steps])

    @property
    def head(self) -> str:
        return self.commits[-1] if self.steps else self.base.commit


class Replay:
    def __init__(self, stack: Stack, sources: Sources) -> None:
        self.stack = stack
        self.sources = sources
        self.objects = sources.objects
        self._resolver = Resolver(stack, sources)

    def each(self, pins: Sequence[Pin], doing: str) -> Iterator[Pin]:
        """The pins, with a word on each where going through them takes a while."""
        for number, pin in enumerate(pins, 1):
            if len(pins) > 1 and len(pins) * len(self.stack.patches) >= _LONG:
                log.info("[%d/%d] %s %s", number, len(pins), doing, pin.version)
            yield pin

    def apply(self, pin: Pin, patches: Sequence[Patch] | None = None) -> Applied:
        """Put the patches, by default all, on `pin`. Raises Conflict at the first that needs a person."""
        steps = self.walk(pin, patches)
        for step in steps:
            if step.conflicts:
                raise self._lacks_a_patch(pin, step, steps) or self.conflict(pin, step)
            for place in step.verdict.blanks:
                log.info("%s: merged with %s's change of trailing blanks at %s", step.patch.name, pin.version, place)
        return self.applied(pin, steps)

    def _lacks_a_patch(self, pin: Pin, stuck: Step, steps: Sequence[Step]) -> Conflict | None:
        """The error for a patch that conflicts only because an earlier one was not chosen."""
        chosen, files = {step.patch for step in steps}, {place.file for place in stuck.verdict.conflicts}
        earlier = self.stack.patches[: self.stack.patches.index(stuck.patch)]
        left_out = [one.name for one in earlier if one not in chosen and one.variant(pin) and one.paths & files]
        if not left_out or self.walk(pin, [*earlier, stuck.patch])[-1].conflicts:
            return None
        return Conflict(
            f"{stuck.patch.name} builds on a patch that is left out; its files are changed by {', '.join(left_out)}",
            "Name the one that it needs in its Depends-On: trailer, or choose that one's series too.",
        )

    def applied(self, pin: Pin, steps: Sequence[Step]) -> Applied:
        kept, landed = [step for step in steps if not step.landed], [step.patch for step in steps if step.landed]
        return Applied(self.objects, pin, self.sources.base(pin), kept, landed)

    def conflict(self, pin: Pin, step: Step) -> Conflict:
        """What to tell the user of a step that conflicts."""
        hint = f"Resolve it in a checkout: patchstack apply --upstream {pin.version} --mend"
        if pin not in self.stack.manifest.pins:
            hint = f"Move the stack there, and resolve it: patchstack rebase --onto {pin.commit}"
        return Conflict(f"{step.patch.name} {step.verdict.problem(pin.version)}", hint)

    def walk(self, pin: Pin, patches: Sequence[Patch] | None = None) -> list[Step]:
        """A step for each patch that is meant for the pin. A conflict holds up only the patches that need it."""
        if any(patch.switched_off for patch in self.stack.patches):
            self._with_every_patch.walk(pin)  # This leaves the files that later patches name, for three-way merges.
        patches = self.stack.patches if patches is None else patches
        todo = [(patch, variant) for patch in patches if (variant := patch.variant(pin))]
        picks = self._resolver.at_home([variant for _, variant in todo], pin)
        classifier = StackClassifier(self.stack, self.objects, Target.of_pin(self.sources, pin), list(picks.values()))
        merger, steps = classifier.content.merger, []
        for patch, variant in todo:
            pick = picks.get(variant) or self._resolver.by_context(variant, merger.tree, merger.upstream)
            resolve.check_links(self.objects, merger.tree, pick.change, variant.path)
            steps.append(classifier.step(patch, variant, pick))
        return steps

    @cached_property
    def _with_every_patch(self) -> "Replay":
        return Replay(Stack(self.stack.root, self.stack.files, switch_off=False), self.sources)

    def picks(self, variants: Sequence[Variant]) -> list[Pick]:
        """Each variant's change on the files that it was written against."""
        picks = self._resolver.at_home(variants)
        for variant in variants:
            if variant not in picks:
                home = self.sources.base(variant.base).tree
                picks[variant] = self._resolver.by_context(variant, home, home)
        return [picks[variant] for variant in variants]

    def pick(self, variant: Variant) -> Pick:
        """As `picks`. The other variants of its home are resolved with it, since git is quicker in batches."""
        if pick := self._resolver.known(variant):
            return pick
        if not variant.base.snapshot:
            self._resolver.at_home([one for p in self.stack.patches for one in p.variants if one.base == variant.base])
        return self.picks([variant])[0]


@contextmanager
def replaying(stack: Stack, choice: Choice | None = None) -> Iterator[Replay]:
    """A Replay in a scratch repository that is removed afterwards."""
    with scratch() as objects:
        yield Replay(stack, Sources(objects, stack, choice or Choice()))
