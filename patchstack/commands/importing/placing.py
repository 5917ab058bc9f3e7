"""Putting incoming patches on a pin, one after another, behind the patches that the stack has there."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from patchstack.commands.importing.incoming import Incoming
from patchstack.engine import resolve
from patchstack.engine.landed import Classifier
from patchstack.engine.origin import Ancestry
from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import Target
from patchstack.errors import Conflict
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, Tree
from patchstack.progress import log
from patchstack.stack import line_ends
from patchstack.stack.diff import Diff
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch


@dataclass(frozen=True)
class Fit:
    """How an incoming patch falls on a pin. With a `problem` it needs a person, and with `held` it adds nothing."""

    change: Change = field(default_factory=dict)
    held: bool = False
    twins: list[Patch] = field(default_factory=list)  # the stack's own patches that make some or all of its change
    problem: str = ""
    pick: Pick | None = None  # with a problem, if the files that it was made on are known


class Placer:
    def __init__(self, replay: Replay, pin: Pin, before: Sequence[Patch]) -> None:
        self.pin, self.objects = pin, replay.objects
        self.applied = replay.apply(pin, before)
        self._classifier = Classifier(self.objects, self.applied.tree)
        self._upstream = Classifier(self.objects, self.applied.base.tree)
        self._ancestry = Ancestry(self.objects, Target.of_pin(replay.sources, pin).locate)
        self._tried: set[Incoming] = set()
        self._read: dict[Incoming, Change] = {}
        self.placed: dict[Incoming, Change] = {}

    @property
    def tree(self) -> Tree:
        return self._classifier.merger.tree

    def commits(self) -> list[str]:
        """A commit for each patch that was placed."""
        return self.objects.commit(self.applied.head, [(one.mail.meta, change) for one, change in self.placed.items()])

    def take(self, one: Incoming, change: Change) -> None:
        self._classifier.take(change)
        self.placed[one] = change

    def read_ahead(self, patches: Sequence[Incoming], start: int) -> None:
        """Read in one git process the patches from `start` on that were each made on what the last one left."""
        if patches[start] in self._tried:
            return
        run = resolve.fitting(self.tree, (patches[at].mail.diff for at in range(start, len(patches))))
        ahead = patches[start : start + len(run)]
        self._tried.update(ahead)
        changes = resolve.read_run(self.objects, self.tree, [one.mail.diff for one in ahead], run) if run else None
        self._read.update(zip(ahead, changes or [], strict=False))

    def fit(self, one: Incoming, resolved: Change | None = None) -> Fit:
        """How the patch, or a person's version of it, falls here."""
        fit = self._by_content(one, self._read.get(one) if resolved is None else resolved)
        return Fit(held=True) if fit.problem and resolved is None and self._is_its_origin(one, fit) else fit

    def _is_its_origin(self, one: Incoming, fit: Fit) -> bool:
        """Whether the pin holds the commits that the patch was taken from, and those made every edit of it."""
        if not (origin := self._ancestry.origin(one.mail.meta)):
            return False
        change = fit.pick.change if fit.pick else resolve.sketch(self.objects, self.tree, one.mail.diff)
        shares = origin.shares(change)
        return all(origin.made(shares[path], path, *entries) for path, entries in change.items())

    def _by_content(self, one: Incoming, change: Change | None) -> Fit:
        diff = one.mail.diff
        if change is None:
            if fitted := line_ends.fitted(diff, resolve.texts(self.objects, self.tree, diff.paths)):
                log.warning("note: %s has other line ends than its files, and is given theirs", one.where)
                diff = fitted
            try:
                change = resolve.read_one(self.objects, self.tree, diff, one.where)
            except Conflict as conflict:
                if not self._holds(self.tree, diff):
                    return Fit(problem=conflict.problem)
                return Fit(held=True, twins=[] if self._holds(self.applied.base.tree, diff) else self._twins(diff))
            by_context = resolve.shifted_in(self.objects, self.tree, diff) - resolve.made_on(self.objects, diff).keys()
            if by_context and self._holds(self.tree, diff):
                return Fit(problem=f"{one.where} fits in one place, and seems to be there already in another")
        resolve.check_links(self.objects, self.tree, change, one.where)
        pick = Pick(change, self._made_on(one))
        verdict = self._classifier.classify(pick)
        if verdict.state == "conflict":
            return Fit(problem=f"{one.where} {verdict.problem()}", pick=pick)
        twins = self._twins(diff) if verdict.state != "clean" and self._owes_to_the_stack(pick) else []
        if verdict.state == "partial":
            holder = twins[0].name if twins else self.pin.version
            log.warning("note: %s has %s of %s already", holder, ", ".join(map(str, verdict.taken)), one.where)
        return Fit(verdict.change, verdict.state == "landed", twins)

    def _owes_to_the_stack(self, pick: Pick) -> bool:
        """Whether the tree has some of the change only through the stack's own patches."""
        plain, patched = (one.part_held(pick).change for one in (self._upstream, self._classifier))
        return any(plain.get(path) != held for path, held in patched.items())

    def _twins(self, diff: Diff) -> list[Patch]:
        """The patches that share lines or whole files with the diff, those with the most first."""

        def parts(of: Diff) -> set[object]:
            return {*of.changed_lines, *(file.new_path or file.old_path for file in of.files if not file.hunks)}

        shared = {step.patch: len(parts(diff) & parts(step.variant.diff)) for step in self.applied.steps}
        return sorted(filter(shared.__getitem__, shared), key=shared.__getitem__, reverse=True)

    def _made_on(self, one: Incoming) -> Tree:
        """The tree that tells a file which has been renamed since from one that is gone."""
        moved = any(file.old_path and file.old_path not in self.tree for file in one.mail.diff.files)
        parent = moved and one.mail.meta.commit and self.objects.resolve(f"{one.mail.meta.commit}^")
        return self.objects.tree(parent) if parent else self.applied.tree

    def _holds(self, tree: Tree, diff: Diff) -> bool:
        files = {path: tree[path] for path in diff.paths if path in tree}
        return self.objects.can_revert(files, diff.text, diff.strip)
