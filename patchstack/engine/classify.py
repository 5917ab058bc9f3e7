"""What becomes of each patch of a stack in any tree of upstream's."""

from collections.abc import Sequence

from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import StackClassifier, Step, Target
from patchstack.git.objects import Tree
from patchstack.stack.model import Patch, Variant


def classify_stack(
    replay: Replay, tree: Tree, variants: Sequence[tuple[Patch, Variant]], commit: str | None = None
) -> list[Step]:
    """Each verdict is for the tree with the earlier patches that do not conflict.

    `commit` is the tree's in upstream's history. Without it, the commits that patches name are not looked for.
    """
    picks = replay.picks([variant for _, variant in variants])
    pin = next((pin for pin in replay.stack.manifest.pins if commit and pin.commit == commit), None)
    classifier = StackClassifier(replay.stack, replay.objects, Target(tree, lambda: commit, True, pin), picks)
    return [classifier.step(patch, variant, pick) for (patch, variant), pick in zip(variants, picks, strict=True)]
