"""Putting incoming patches on a pin, one after another, behind the patches that the stack has there."""

from collections.abc import Sequence
from dataclasses import dataclass

from patchstack.commands.importing.incoming import Incoming
from patchstack.engine import resolve
from patchstack.engine.landed import Classifier
from patchstack.engine.origin import Ancestry
from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import Target
from patchstack.errors import Conflict
from patchstack.git import blobs, history
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, Tree
from patchstack.progress import log
from patchstack.stack import line_ends, upstreaming
from patchstack.stack.diff import Diff
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch


@dataclass(frozen=True)
class Stuck:
    """A patch that needs a person. It has a `pick` if the files that it was made on are known."""

    problem: str
    pick: Pick | None = None


class Placer:
    def __init__(self, replay: Replay, pin: Pin, before: Sequence[Patch]) -> None:
        self.pin, self.objects = pin, replay.objects
        self.applied = replay.apply(pin, before)
        self._classifier = Classifier(self.objects, self.applied.tree, [])
        self._ancestry = Ancestry(self.objects, Target.of_pin(replay.sources, pin).locate)
        self._tried: set[Incoming] = set()
        self._read: dict[Incoming, Change] = {}
        self.placed: list[tuple[Incoming, Change]] = []

    @property
    def tree(self) -> Tree:
        return self._classifier.merger.tree

    def commits(self) -> list[str]:
        """A commit for each patch that was placed."""
        return self.objects.commit(self.applied.head, [(one.mail.meta, change) for one, change in self.placed])

    def take(self, one: Incoming, change: Change) -> None:
        self._classifier.take(change)
        self.placed.append((one, change))

    def read_ahead(self, patches: Sequence[Incoming], start: int) -> None:
        """Read in one git process the patches from `start` on that were each made on what the last one left."""
        if patches[start] in self._tried:
            return
        run = resolve.fitting(self.tree, (patches[at].mail.diff for at in range(start, len(patches))))
        ahead = patches[start : start + len(run)]
        self._tried.update(ahead)
        changes = resolve.read_run(self.objects, self.tree, [one.mail.diff for one in ahead], run) if run else None
        self._read.update(zip(ahead, changes or [], strict=False))

    def fit(self, one: Incoming, resolved: Change | None = None) -> Change | Stuck | None:
        """What the patch, or a person's version of it, would change here. None where it has landed."""
        fit = self._by_content(one, self._read.get(one) if resolved is None else resolved)
        return None if isinstance(fit, Stuck) and resolved is None and self._has_origin(one) else fit

    def _has_origin(self, one: Incoming) -> bool:
        """Whether the pin holds the commits that the patch was taken from, and they changed all of its files."""
        held = [self._ancestry.superseding([name]) for name in upstreaming.origins(one.mail.meta)]
        paths = {path for commit in held if commit for path in history.changed_paths(self.objects, commit)}
        return bool(held) and all(held) and paths.issuperset(one.mail.diff.paths)

    def _by_content(self, one: Incoming, resolved: Change | None) -> Change | Stuck | None:
        diff = one.mail.diff
        if resolved is None:
            if fitted := line_ends.fitted(diff, self._texts(diff)):
                log.warning("note: %s has other line ends than its files, and is given theirs", one.where)
                diff = fitted
            try:
                resolved = resolve.read_one(self.objects, self.tree, diff, one.where)
            except Conflict as conflict:
                return None if self._holds(diff) else Stuck(conflict.problem)
            if not resolve.preimage(self.objects, self.tree, diff) and self._has_moved(diff) and self._holds(diff):
                return Stuck(f"{one.where} fits in one place, and seems to be there already in another")
        resolve.check_links(self.objects, self.tree, resolved, one.where)
        pick = Pick(resolved, self._made_on(one))
        verdict = self._classifier.classify(pick)
        if verdict.state == "conflict":
            return Stuck(f"{one.where} {verdict.problem()}", pick)
        if verdict.state == "partial":
            log.warning(
                "note: %s has %s of %s already", self.pin.version, ", ".join(map(str, verdict.taken)), one.where
            )
        return None if verdict.state == "landed" else verdict.change

    def _made_on(self, one: Incoming) -> Tree:
        """The tree that tells a file which has been renamed since from one that is gone."""
        moved = any(file.old_path and file.old_path not in self.tree for file in one.mail.diff.files)
        parent = moved and one.mail.meta.commit and self.objects.resolve(f"{one.mail.meta.commit}^")
        return self.objects.tree(parent) if parent else self.applied.tree

    def _texts(self, diff: Diff) -> dict[str, bytes]:
        entries = {path: self.tree[path] for path in diff.paths if blobs.is_file(self.tree.get(path))}
        return {path: self.objects.read(entry.blob) for path, entry in entries.items()}

    def _has_moved(self, diff: Diff) -> bool:
        """Whether a hunk is not at the line that it names."""
        texts = self._texts(diff)
        return any(
            texts.get(file.old_path or "", b"").split(b"\n")[hunk.start - 1 :][: len(hunk.before)] != hunk.before
            for file in diff.files
            for hunk in file.hunks
        )

    def _holds(self, diff: Diff) -> bool:
        files = {path: self.tree[path] for path in diff.paths if path in self.tree}
        return self.objects.can_revert(files, diff.text, diff.strip)
