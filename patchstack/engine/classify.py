"""What becomes of each patch of a stack in any tree of upstream's."""

from collections.abc import Sequence
from dataclasses import dataclass

from patchstack.engine.landed import Verdict
from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import StackClassifier, Target
from patchstack.git.merge import Pick
from patchstack.git.objects import Tree
from patchstack.stack.model import Patch, Variant


@dataclass(frozen=True)
class Classified:
    patch: Patch
    variant: Variant
    pick: Pick
    verdict: Verdict


def classify_stack(
    replay: Replay, tree: Tree, variants: Sequence[tuple[Patch, Variant]], commit: str | None = None
) -> list[Classified]:
    """Each verdict is for the tree with the earlier patches that do not conflict.

    `commit` is the tree's in upstream's history. Without it, the commits that patches name are not looked for.
    """
    picks = replay.picks([variant for _, variant in variants])
    pin = next((pin for pin in replay.stack.manifest.pins if commit and pin.commit == commit), None)
    classifier = StackClassifier(replay.stack, replay.objects, Target(tree, lambda: commit, True, pin), picks)
    results = []
    for (patch, variant), pick in zip(variants, picks, strict=True):
        verdict = classifier.classify(patch, variant, pick)
        classifier.take(patch, pick, verdict)
        results.append(Classified(patch, variant, pick, verdict))
    return results
