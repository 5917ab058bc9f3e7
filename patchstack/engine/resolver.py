"""Resolving each variant of a stack on its home: the pin that it was written against, with the patches before it."""

from collections.abc import Iterable, Sequence

from patchstack.engine import resolve
from patchstack.engine.landed import Classifier
from patchstack.errors import Conflict
from patchstack.git.merge import Pick
from patchstack.git.objects import Tree
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack, Variant
from patchstack.upstream.sources import Sources


class Resolver:
    """Loads no more pins than it must. `index` lines often show that a variant fits a pin which is at hand anyway."""

    def __init__(self, stack: Stack, sources: Sources) -> None:
        self.stack, self.sources, self.objects = stack, sources, sources.objects
        self._picks: dict[Variant, Pick] = {}
        self._sketches: dict[Variant, Pick] = {}
        self._tried: set[tuple[Variant, str]] = set()  # with the version of a pin on which it could not be resolved

    def known(self, variant: Variant) -> Pick | None:
        return self._picks.get(variant)

    def at_home(self, variants: Sequence[Variant], at_hand: Pin | None = None) -> dict[Variant, Pick]:
        """The variants that can be resolved on their homes, in the given order."""
        wanted = dict.fromkeys(variant for variant in variants if variant not in self._picks)
        if at_hand and wanted:
            tree = self.sources.base(at_hand).tree
            self._resolve_run(variants, 0, tree, tree)
        # Each round settles at least the first of the wanted variants, or finds an earlier one that it stands on.
        while homes := {home.version: home for one in wanted if (home := self._next_home(one, at_hand))}:
            for home in homes.values():
                wanted |= dict.fromkeys(self._resolve_on(home, wanted, at_hand))
        return {variant: self._picks[variant] for variant in variants if variant in self._picks}

    def by_context(self, variant: Variant, tree: Tree, upstream: Tree) -> Pick:
        """Resolve the variant on the files that it names or, where those are unknown, on `tree`."""
        try:
            self._picks[variant] = Pick(resolve.read_one(self.objects, tree, variant.diff, variant.path), upstream)
        except Conflict as conflict:  # It is tried again on each pin that it serves.
            sketch = Pick(resolve.sketch(self.objects, tree, variant.diff), upstream, conflict.problem)
            return self._sketches.setdefault(variant, sketch)
        return self._picks[variant]

    def _next_home(self, variant: Variant, at_hand: Pin | None) -> Pin | None:
        """Where to try the variant next. None once it is resolved, or has been tried everywhere."""
        if variant in self._picks:
            return None
        homes = [variant.base]
        if variant.base.snapshot:  # That takes upstream's git. Where the variant fits a release, the sdist will do.
            releases = [pin for pin in self.stack.manifest.pins if pin.sha256 and pin.order < variant.base.order]
            homes[:0] = [*([at_hand] if at_hand else []), *releases[-1:]]
        return next((home for home in homes if (variant, home.version) not in self._tried), None)

    def _resolve_run(self, variants: Sequence[Variant], start: int, tree: Tree, upstream: Tree) -> int:
        """Resolve, in one process, the variants from `start` on that fit `tree` in turn. Returns where they end."""
        run = resolve.fitting(tree, (variants[at].diff for at in range(start, len(variants))))
        fitting = variants[start : start + len(run)]
        if any(variant not in self._picks for variant in fitting):
            changes = resolve.read_run(self.objects, tree, [variant.diff for variant in fitting], run) or []
            for variant, change in zip(fitting, changes, strict=False):
                self._picks.setdefault(variant, Pick(change, upstream))
        return start + len(run)

    def _resolve_on(self, pin: Pin, wanted: Iterable[Variant], at_hand: Pin | None) -> list[Variant]:
        """Go through the stack on `pin`, up to the last variant that is wanted there.

        Returns the variants of other homes that must be resolved first, because wanted ones change the same files.
        """
        todo = {variant for variant in wanted if self._next_home(variant, at_hand) == pin}
        variants = [variant for patch in self.stack.patches if (variant := patch.variant(pin))]
        self._tried.update((variant, pin.version) for variant in todo.difference(variants))
        todo.intersection_update(variants)
        upstream = self.sources.base(pin).tree
        classifier = Classifier(self.objects, upstream, [self._picks[one] for one in variants if one in self._picks])
        left_out: dict[str, list[Variant]] = {}  # by path, the variants that the tree lacks for now
        needed: list[Variant] = []
        run_end = 0
        for at, variant in enumerate(variants):
            if variant not in self._picks and at >= run_end:
                run_end = self._resolve_run(variants, at, classifier.merger.tree, upstream)
                todo = {one for one in todo if one not in self._picks} if run_end > at else todo
            if not todo:
                break
            beneath = [other for path in variant.diff.paths for other in left_out.get(path, [])] if left_out else []
            if variant not in self._picks and not beneath:
                self._try(variant, pin, classifier.merger.tree, upstream)
            if variant in self._picks and not beneath:
                classifier.take(classifier.classify(self._picks[variant]).change)
            elif beneath or self._next_home(variant, at_hand):
                waiting = [*beneath, *([] if variant in self._picks else [variant])]
                left_out |= {path: list(dict.fromkeys(waiting)) for path in variant.diff.paths}
            if variant in todo and variant not in self._picks:
                needed += beneath
            todo.discard(variant)
        return needed

    def _try(self, variant: Variant, pin: Pin, tree: Tree, upstream: Tree) -> None:
        self._tried.add((variant, pin.version))
        if variant.base == pin:
            self.by_context(variant, tree, upstream)
