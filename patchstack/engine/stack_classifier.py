"""Classifying the patches of a stack one after another, where the commits and patches that they name count too."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from patchstack.engine.landed import Classifier, Verdict
from patchstack.engine.origin import Ancestry
from patchstack.errors import PatchstackError
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, Objects, Tree
from patchstack.progress import log
from patchstack.stack import upstreaming
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant
from patchstack.upstream.sources import Sources


@dataclass(frozen=True)
class Step:
    """One patch as it falls on a tree."""

    patch: Patch
    variant: Variant
    pick: Pick
    verdict: Verdict

    @property
    def change(self) -> Change:
        return self.verdict.change

    @property
    def landed(self) -> bool:
        return self.verdict.state == "landed"

    @property
    def conflicts(self) -> bool:
        return self.verdict.state == "conflict"


@dataclass(frozen=True)
class Target:
    """The tree that patches go onto. `locate` finds its commit, which takes a fetch unless the tree is `from_git`."""

    tree: Tree
    locate: Callable[[], str | None]
    from_git: bool
    pin: Pin | None = None

    @classmethod
    def of_pin(cls, sources: Sources, pin: Pin) -> "Target":
        base = sources.base(pin)

        def locate() -> str | None:
            try:
                return base.commit if base.source == "git" else sources.commit(pin)
            except PatchstackError as error:
                log.warning("warning: commits that patches name are not looked for in %s: %s", pin.version, error)
                return None

        return cls(base.tree, locate, base.source == "git", pin)


class StackClassifier:
    """Goes on past a conflict, which holds up only the patches that need it."""

    def __init__(self, stack: Stack, objects: Objects, target: Target, picks: Sequence[Pick]) -> None:
        self.stack, self.target = stack, target
        self.content = Classifier(objects, target.tree, picks)
        self.ancestry = Ancestry(objects, target.locate, [patch.main.meta for patch in stack.patches])
        self._stuck: set[Patch] = set()
        self._builds_on: dict[Pick, list[Patch]] = defaultdict(list)  # the stuck patches under a pick

    def classify(self, patch: Patch, variant: Variant, pick: Pick) -> Verdict:
        """Nothing changes until `take`."""
        # A patch is needed on the pin that it is written against, and on older ones. So releases take no git.
        newer = not self.target.pin or self.target.pin.order > variant.base.order
        if newer and (commit := self.superseding(patch, variant)):
            return Verdict("landed", landed_in=commit)
        verdict = self.content.classify(pick)
        worth_asking = verdict.state != "landed" and (verdict.state != "clean" or self.target.from_git)
        if newer and worth_asking and (origin := self.ancestry.origin(variant.meta, variant.base.commit)):
            settled = self.content.classify(pick, origin)
            if settled.state in ("landed", "partial"):
                verdict = replace(settled, landed_in=origin.commit)
            elif settled.doubts and verdict.state != "conflict":
                verdict = settled
            if settled.state == "landed":
                return verdict
        return self.held_up(patch, pick, verdict)

    def superseding(self, patch: Patch, variant: Variant) -> str | None:
        """The commit that makes the patch needless, if the target holds one."""
        metas = [patch.main.meta] if variant is patch.main else [patch.main.meta, variant.meta]
        return self.ancestry.superseding([name for meta in metas for name in upstreaming.superseded_by(meta)])

    def held_up(self, patch: Patch, pick: Pick, verdict: Verdict) -> Verdict:
        """The verdict, unless it cannot be given without a patch that conflicts."""
        if not self._stuck:
            return verdict
        declared = self.stack.needs(patch, self.target.pin) if verdict.state != "landed" else []
        # Without the patch beneath it, one that undoes some of its lines would seem to have landed.
        beneath = self._builds_on[pick][-1:] if verdict.state != "clean" else []
        needed = [other.name for other in dict.fromkeys([*declared, *beneath]) if other in self._stuck]
        return Verdict("conflict", waits_for=needed) if needed else verdict

    def step(self, patch: Patch, variant: Variant, pick: Pick) -> Step:
        """Classify the patch, and go on to the next."""
        step = Step(patch, variant, pick, self.classify(patch, variant, pick))
        self.take(patch, pick, step.verdict)
        return step

    def take(self, patch: Patch, pick: Pick, verdict: Verdict) -> None:
        self.content.take(verdict.change)
        if verdict.state == "conflict":
            self._stuck.add(patch)
            for later in self.content.on_top_of(pick):
                self._builds_on[later].append(patch)
