"""Laying a stack out as branches that each stand alone on an upstream tree, and what has to be held back."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from patchstack.engine.landed import Judge, Verdict
from patchstack.engine.replay import Replay
from patchstack.git.merge import Merger, Pick
from patchstack.git.objects import Change, Tree, reverse
from patchstack.pulls import dividing
from patchstack.python.runner import is_test
from patchstack.stack import upstreaming
from patchstack.stack.model import Edition, Patch, Stack

PREFIX = "patchstack/"

By = Literal["file", "series"]
Why = Literal["landed", "fork-only", "waiting", "conflict"]


@dataclass(frozen=True, eq=False)
class Part:
    """A patch or, if `divided`, some of its files. `change` is what it changes in the whole stack's tree."""

    patch: Patch
    edition: Edition
    change: Change
    sources: tuple[str, ...]
    divided: bool


@dataclass(eq=False)
class Branch:
    """`changes` are the parts' as they fall on upstream alone."""

    name: str
    parts: list[Part] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return sorted({path for change in self.changes for path in change})

    @property
    def patches(self) -> list[Patch]:
        return list(dict.fromkeys(part.patch for part in self.parts))


@dataclass(frozen=True)
class Held:
    patch: str
    state: Why
    reason: str
    files: list[str]


@dataclass
class Layout:
    """`parts` holds every part in the stack's order, also those that are held. `whole` is the tree with all of them."""

    onto: Tree
    whole: Tree
    parts: list[Part] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)


def _slug(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text, flags=re.ASCII).strip("-")[:80] or "patch"


def branch_name(stack: Stack, patch: Patch, by: By) -> str:
    """The name of a branch that starts with this patch. Once that has landed, what follows it gets a new name."""
    name = _slug(re.sub(r"\.(patch|diff)$", "", patch.file))
    if by == "series":
        name = "all" if patch is stack.in_series(patch.series)[0] else f"from-{name}"
    return f"{PREFIX}{_slug(patch.series)}/{name}"


class _Sorter:
    """Takes the patches in order, keeping one tree with all of them and one with a single branch."""

    def __init__(self, replay: Replay, judge: Judge, by: By, patches: Iterable[Patch]) -> None:
        self.stack, self.objects, self.judge, self.by = replay.stack, replay.objects, judge, by
        self.layout = Layout(judge.merger.upstream, judge.merger.tree)
        self._alone = Merger(self.objects, self.layout.onto)
        self._laid: Branch | None = None
        self._branches: dict[object, Branch] = {}
        self._names: set[str] = set()
        self._touching: dict[str, list[Part]] = defaultdict(list)
        # For each patch that upstream lacks, the branches that its parts are on. None stands for any other place.
        self._places: dict[Patch, set[Branch | None]] = {patch: {None} for patch in patches}

    def add(self, patch: Patch, edition: Edition, verdict: Verdict) -> None:
        if verdict.state == "conflict":
            self._hold(patch, "conflict", f"conflicts in {', '.join(map(str, verdict.conflicts))}", edition.diff.paths)
        elif verdict.state == "landed":
            self._hold(patch, "landed", "upstream has it", edition.diff.paths)
            del self._places[patch]
        else:
            self._places[patch] = {self._place(part) for part in self._parts(patch, edition, verdict.change)}

    def _parts(self, patch: Patch, edition: Edition, change: Change) -> list[Part]:
        tests = {path for path in change if is_test(self.stack.manifest.test, path)}
        whole = self.by == "series" or upstreaming.fork_only(patch) or patch.main.meta.trailers("Keep-Together")
        changes = [change] if whole else dividing.divide(self.objects, change, tests)
        return [Part(patch, edition, one, tuple(sorted(one.keys() - tests)), len(changes) > 1) for one in changes]

    def _hold(self, patch: Patch, state: Why, reason: str, files: Iterable[str]) -> None:
        self.layout.held.append(Held(patch.name, state, reason, sorted(files)))

    def _place(self, part: Part) -> Branch | None:
        key = self._key(part)
        branch = self._branches.get(key) or Branch(self._name(part))
        needs = [
            p.name
            for p in self.stack.needs(part.patch)
            if p is not part.patch and self._places.get(p, set()) - {branch}
        ]
        if status := upstreaming.fork_only(part.patch):
            self._hold(part.patch, "fork-only", status, part.change)
        elif needs:
            self._hold(part.patch, "waiting", f"needs {', '.join(needs)}", part.change)
        elif (change := self._on_branch(part, branch)) is None:
            self._hold(part.patch, "waiting", f"builds on {self._beneath(part, branch)}", part.change)
        else:
            if not branch.parts:
                self._branches[key] = branch
                self._names.add(branch.name.lower())
                self.layout.branches.append(branch)
            branch.parts.append(part)
            branch.changes.append(change)
            self._alone.take(change)
        self.layout.parts.append(part)
        self.judge.take(part.change)
        for path in part.change:
            self._touching[path].append(part)
        return branch if branch.parts[-1:] == [part] else None

    def _key(self, part: Part) -> object:
        """What the parts of one branch have in common."""
        if self.by == "series":
            return part.patch.series
        if part.sources:
            return part.sources
        for branch in reversed(self.layout.branches):  # A test that comes as a patch of its own joins its fix.
            sources = branch.parts[0].sources
            if any(path in branch.files or dividing.named_by(path, sources) for path in part.change):
                return sources or branch.parts[0]
        return part

    def _name(self, part: Part) -> str:
        name = branch_name(self.stack, part.patch, self.by)
        if part.divided:
            name += f"--{_slug(dividing.stem(part.sources[0]))}"
        if name.lower() in self._names:
            name += f"-{hashlib.sha256(ascii((part.patch.name, part.sources)).encode()).hexdigest()[:6]}"
        return name

    def _on_branch(self, part: Part, branch: Branch) -> Change | None:
        """The part's change at the end of `branch`, unless it would conflict there or mean something else."""
        if self._laid is not branch:
            for change in reversed(self._laid.changes if self._laid else []):
                self._alone.take(reverse(change))
            for change in branch.changes:
                self._alone.take(change)
            self._laid = branch
        alone = self._alone.merge(Pick(part.change, self.layout.onto))
        if alone.conflicts:
            return None
        # A part that undoes lines of an earlier one merges cleanly without that one, but loses those hunks.
        back = self.judge.merger.merge(Pick(alone.change, self.layout.onto))
        return alone.change if not back.conflicts and back.change == part.change else None

    def _beneath(self, part: Part, branch: Branch) -> str:
        earlier = (other for path in part.change for other in self._touching[path] if other not in branch.parts)
        names = list(dict.fromkeys(other.patch.name for other in earlier)) or ["an earlier patch"]
        return names[0] if len(names) == 1 else f"some of {', '.join(names)}"


def lay_out(replay: Replay, onto: Tree, editions: Sequence[tuple[Patch, Edition]], by: By) -> Layout:
    picks = [replay.pick(edition) for _, edition in editions]
    judge = Judge(replay.objects, onto, picks)
    sorter = _Sorter(replay, judge, by, (patch for patch, _ in editions))
    for (patch, edition), pick in zip(editions, picks, strict=True):
        sorter.add(patch, edition, judge.weigh(pick))
    return sorter.layout


def editions_at(stack: Stack, ref: str | None = None, commit: str | None = None) -> list[tuple[Patch, Edition]]:
    """The patches for the pin that `ref` or `commit` is, or else for a tree that is newer than every pin."""
    manifest = stack.manifest
    newest_first = [*reversed(manifest.pins)] or [manifest.pin()]
    pin = manifest.find(ref or "") or next((pin for pin in newest_first if pin.commit == commit), newest_first[0])
    return [(patch, edition) for patch in stack.patches if (edition := patch.edition(pin))]
