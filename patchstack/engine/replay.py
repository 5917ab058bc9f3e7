"""Replaying a stack on a pin. Every other operation stands on this one.

A patch is first read as a change between blobs, on the files that it was written against. That change is then merged
into the pin's tree. So a hunk is never placed by searching for its context where a three-way merge is possible.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from patchstack.engine import resolve
from patchstack.errors import Conflict
from patchstack.git.merge import Merger, Pick
from patchstack.git.objects import Change, Objects, Tree, advance, scratch
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant
from patchstack.upstream.sources import Base, Choice, Sources


@dataclass(frozen=True)
class Step:
    """One patch as it falls on a pin."""

    patch: Patch
    variant: Variant
    change: Change

    @property
    def edition(self) -> Variant:
        return self.variant

    @property
    def landed(self) -> bool:
        """Whether the tree held the whole change already."""
        return not self.change and bool(self.variant.diff.files)


class MergeConflict(Conflict):
    def __init__(self, patch: Patch, pin: Pin, conflicts: dict[str, list[int]]) -> None:
        places = ", ".join(f"{path}:{lines[0]}" if lines else path for path, lines in conflicts.items())
        super().__init__(
            f"{patch.name} conflicts with {pin.version} in {places}",
            f"Resolve it in a checkout: patchstack apply --upstream {pin.version} --mend",
        )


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
        self._picks: dict[Variant, Pick] = {}
        self._homes: dict[str, Iterator[Step | Conflict]] = {}
        self._busy: set[str] = set()

    def apply(self, pin: Pin, patches: Sequence[Patch] | None = None) -> Applied:
        """Put the patches, by default all, on `pin`. Raises Conflict at the first that needs a person."""
        return self.applied(pin, list(self.steps(pin, patches)))

    def applied(self, pin: Pin, steps: Sequence[Step]) -> Applied:
        kept, landed = [step for step in steps if not step.landed], [step.patch for step in steps if step.landed]
        return Applied(self.objects, pin, self.sources.base(pin), kept, landed)

    def steps(self, pin: Pin, patches: Sequence[Patch] | None = None) -> Iterator[Step]:
        for step in self.walk(pin, patches):
            if isinstance(step, Conflict):
                raise step
            yield step

    def walk(self, pin: Pin, patches: Sequence[Patch] | None = None) -> Iterator[Step | Conflict]:
        """A step for each patch, or its conflict, after which the walk goes on without that patch."""
        patches = self.stack.patches if patches is None else patches
        todo = [(patch, variant) for patch in patches if (variant := patch.variant(pin))]
        diffs = [variant.diff for _, variant in todo]
        whole = len(patches) == len(self.stack.patches)
        merger = Merger(self.objects, self.sources.base(pin).tree)
        tried = 0
        for at, (patch, variant) in enumerate(todo):
            if variant not in self._picks and at >= tried and (run := resolve.fitting(merger.tree, diffs, at)):
                tried = at + len(run)
                changes = resolve.read_run(self.objects, merger.tree, diffs[at:tried], run) or []
                for (_, read), change in zip(todo[at:tried], changes, strict=False):
                    self._picks.setdefault(read, Pick(change, merger.upstream))
            try:
                if variant not in self._picks and whole and variant.base == pin:
                    self._read(variant, merger)
                pick = self._pick(variant, merger)
            except Conflict as conflict:
                yield conflict
                continue
            resolve.check_links(self.objects, merger.tree, pick.change, variant.path)
            merged = merger.merge(pick)
            if merged.conflicts:
                yield MergeConflict(patch, pin, merged.conflicts)
                continue
            merger.take(merged.change)
            yield Step(patch, variant, merged.change)

    def pick(self, variant: Variant) -> Pick:
        """The variant's change on the files that it was written against."""
        return self._pick(variant, None)

    def _pick(self, variant: Variant, merger: Merger | None) -> Pick:
        homes = [variant.base]
        if variant.base.snapshot and variant not in self._picks:
            # A snapshot needs upstream's git. Where the patch fits the last release as it is, the sdist will do.
            homes[:0] = [pin for pin in self.stack.manifest.pins if pin.sha256 and pin.order < variant.base.order][-1:]
        for home in homes:
            if variant not in self._picks and home.version not in self._busy:
                self._walk_home(home, variant)
        if variant not in self._picks:
            self._read(variant, merger or Merger(self.objects, self.sources.base(variant.base).tree))
        return self._picks[variant]

    def _walk_home(self, home: Pin, variant: Variant) -> None:
        """Replay the whole stack on `home`, from where that last stopped, until the variant has been read."""
        steps = self._homes.setdefault(home.version, self.walk(home))
        self._busy.add(home.version)
        try:
            while variant not in self._picks and next(steps, None):
                pass
        finally:
            self._busy.remove(home.version)

    def _read(self, variant: Variant, merger: Merger) -> None:
        change = resolve.read_one(self.objects, merger.tree, variant.diff, variant.path)
        self._picks[variant] = Pick(change, merger.upstream)


@contextmanager
def replaying(stack: Stack, choice: Choice | None = None) -> Iterator[Replay]:
    """A Replay in a scratch repository that is removed afterwards."""
    with scratch() as objects:
        yield Replay(stack, Sources(objects, stack, choice or Choice()))
