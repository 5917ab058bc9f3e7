"""Laying a stack out as branches that each stand alone on upstream, and what has to be held back."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from patchstack.engine.classify import classify_stack
from patchstack.engine.landed import Verdict
from patchstack.engine.replay import Replay
from patchstack.errors import PatchstackError
from patchstack.forge.markdown import TITLE_LIMIT
from patchstack.git.merge import Merger, Pick
from patchstack.git.objects import Change, Tree, reverse
from patchstack.pulls import dividing, helpers
from patchstack.pulls.parts import Branch, By, Held, Layout, Part, Why, branch_name, slug, title
from patchstack.python.runner import is_test
from patchstack.stack import upstreaming
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant


class _Sorter:
    """Takes the patches in order, keeping one tree with all of them and one with a single branch."""

    def __init__(self, replay: Replay, onto: Tree, pin: Pin, by: By, chosen: Collection[Patch] | None) -> None:
        self.stack, self.objects, self.by = replay.stack, replay.objects, by
        self.pin = pin
        self.chosen = set(self.stack.own if chosen is None else chosen)
        if foreign := sorted(patch.name for patch in self.chosen.difference(self.stack.own)):
            raise PatchstackError(
                f"{foreign[0]} is inherited, so its own stack sends it", "Choose patches of your own."
            )
        self._whole = Merger(self.objects, onto)
        self.layout = Layout(onto, self._whole.tree)
        self._alone = Merger(self.objects, self.layout.onto)
        self._laid: Branch | None = None
        self._branches: dict[object, list[Branch]] = defaultdict(list)  # by what their parts have in common
        # The patches that decide what may join a branch: its first, and those with a pull request.
        self._deciding: dict[Branch, list[Patch]] = {}
        self._names: set[str] = set()
        self._touching: dict[str, list[Part]] = defaultdict(list)
        self._helpers: dict[Patch, Part] = {}
        # Through one that upstream has already, a test may reach the fixtures of a helper that upstream lacks.
        self._conftests = {
            path: entry for path, entry in self.layout.onto.items() if path.rpartition("/")[2] == helpers.CONFTEST
        }
        # For each patch that upstream lacks, the branches that its parts are on. None stands for any other place.
        self._places: dict[Patch, set[Branch | None]] = {
            patch: {None} for patch in self.stack.patches if patch.variant(pin)
        }

    def add(self, patch: Patch, variant: Variant, verdict: Verdict) -> None:
        paths = variant.diff.paths
        if verdict.waits_for:
            declared = {need.name for need in self.stack.needs(patch, self.pin)}
            how = "needs" if declared.issuperset(verdict.waits_for) else "builds on"
            self._hold(patch, "waiting", f"{how} {', '.join(verdict.waits_for)}", paths)
        elif verdict.state == "conflict":
            places = f"conflicts in {', '.join(map(str, verdict.conflicts))}"
            self._hold(patch, "conflict", "; ".join([places, *verdict.doubts]), paths)
        elif verdict.state == "landed":
            self._hold(patch, "landed", f"upstream has {(verdict.landed_in or 'it')[:12]}", paths)
            self.layout.landed.add(patch)
            del self._places[patch]
        elif upstreaming.is_test_helper(patch) and not upstreaming.fork_only(patch, self.pin):
            self._helpers[patch] = part = Part(patch, variant, verdict.change, (), False)
            self._take(part)
            del self._places[patch]
        else:
            self._places[patch] = {self._place(part) for part in self._parts(patch, variant, verdict.change)}

    def finish(self) -> Layout:
        for branch in self.layout.branches:
            self._gather_helpers(branch)
        sent = {patch for branch in self.layout.branches for patch in branch.patches}
        for patch, part in self._helpers.items():
            if patch not in sent:
                self._hold(patch, "helper", "goes with the patches that need it", part.change)
        return self.layout

    def _parts(self, patch: Patch, variant: Variant, change: Change) -> list[Part]:
        tests = {path for path in change if is_test(self.stack.manifest.test, path)}
        whole = (
            self.by == "series" or upstreaming.fork_only(patch, self.pin) or patch.trailers("Keep-Together", self.pin)
        )
        changes = [change] if whole else dividing.divide(self.objects, change, tests)
        return [Part(patch, variant, one, tuple(sorted(one.keys() - tests)), len(changes) > 1) for one in changes]

    def _hold(self, patch: Patch, state: Why, reason: str, files: Iterable[str]) -> None:
        if patch in self.chosen:
            self.layout.held.append(Held(patch.name, state, reason, sorted(files)))

    def _take(self, part: Part) -> None:
        self.layout.parts.append(part)
        self._whole.take(part.change)
        for path in part.change:
            self._touching[path].append(part)

    def _place(self, part: Part) -> Branch | None:
        branch = self._branch_for(part)
        copies = self._helpers_of(part, branch)
        needed = dict.fromkeys(patch for one in (part, *copies) for patch in self.stack.needs(one.patch, self.pin))
        needs = [p.name for p in needed if p is not part.patch and self._places.get(p, set()) - {branch}]
        if status := upstreaming.fork_only(part.patch, self.pin):
            self._hold(part.patch, "fork-only", status, part.change)
        elif where := upstreaming.forwarded(part.patch):
            self._hold(part.patch, "forwarded", f"Forwarded: {where}", part.change)
        elif needs:
            self._hold(part.patch, "waiting", f"needs {', '.join(needs)}", part.change)
        elif part.patch in self.chosen:
            is_new = not branch.parts
            if misfit := self._extend(branch, [*copies, part]):
                self._hold(part.patch, "waiting", f"builds on {self._beneath(misfit, branch)}", part.change)
            elif not is_new:
                self._deciding[branch] += [part.patch] if upstreaming.links(part.patch) else []
            else:
                self._deciding[branch] = [part.patch]
                self._branches[self._key(part)].append(branch)
                self._names.add(branch.name.lower())
                self.layout.branches.append(branch)
        self._take(part)
        return branch if branch.parts[-1:] == [part] else None

    def _helpers_of(self, part: Part, branch: Branch) -> list[Part]:
        """Of each test helper, the files that the part's tests use and that the branch lacks."""
        if not self._helpers:
            return []
        declared = self.stack.with_needs([part.patch], self.pin)
        files = {path: new for helper in self._helpers.values() for path, (_, new) in helper.change.items()}
        files = self._conftests | files
        wanted = helpers.used(
            {
                path: dividing.text_of(self.objects, new)
                for path, (_, new) in part.change.items()
                if path not in part.sources
            },
            {path: dividing.text_of(self.objects, new) for path, new in files.items()},
            [path for patch in declared if patch in self._helpers for path in self._helpers[patch].change],
        )
        there = {(one.patch, path) for one in branch.parts for path in one.change}
        return [
            replace(helper, change=change)
            for patch, helper in self._helpers.items()
            if (change := {p: one for p, one in helper.change.items() if p in wanted and (patch, p) not in there})
        ]

    def _gather_helpers(self, branch: Branch) -> None:
        """Make one commit of each helper, whose files came as they were needed, and put those commits first."""
        own = [pair for pair in zip(branch.parts, branch.changes, strict=True) if pair[0].patch not in self._helpers]
        files: dict[Patch, Change] = {patch: {} for patch in self._helpers}
        for part in branch.parts:
            files.get(part.patch, {}).update(part.change)
        copies = [(replace(self._helpers[patch], change=change), change) for patch, change in files.items() if change]
        branch.parts, branch.changes = [part for part, _ in copies + own], [change for _, change in copies + own]

    def _key(self, part: Part) -> object:
        return part.patch.series if self.by == "series" else part.sources

    def _branch_for(self, part: Part) -> Branch:
        """A branch that the part can join, if possible one with a patch that it needs. Else a new one."""
        if self.by == "file" and not part.sources:  # A test that comes as a patch of its own joins its fix.
            found = [
                branch
                for branch in reversed(self.layout.branches)
                if any(path in branch.files or dividing.named_by(path, branch.own[0].sources) for path in part.change)
            ]
        else:
            found = [branch for branch in self._branches[self._key(part)] if self._has_room(branch, part)]
        found = [one for one in found if all(upstreaming.go_together(part.patch, p) for p in self._deciding[one])]
        needed = [self._places.get(patch, set()) for patch in self.stack.needs(part.patch, self.pin)]
        return max(found, key=lambda one: sum(one in places for places in needed), default=Branch(self._name(part)))

    def _has_room(self, branch: Branch, part: Part) -> bool:
        """Whether no patch asks to be alone, and the title could still name every change."""
        if any(patch.trailers("Own-Branch", self.pin) for patch in (part.patch, self._deciding[branch][0])):
            return False
        return self.by == "series" or len(title([*branch.own, part])) <= TITLE_LIMIT

    def _name(self, part: Part) -> str:
        name = branch_name(self.stack, part.patch, self.by)
        if part.divided:
            name += f"--{slug(dividing.stem(part.sources[0]))}"
        if name.lower() in self._names:
            name += f"-{hashlib.sha256(ascii((part.patch.name, part.sources)).encode()).hexdigest()[:6]}"
        return name

    def _extend(self, branch: Branch, parts: Sequence[Part]) -> Part | None:
        """Put all of the parts at the end of `branch`. Or put none there, and return the first that does not fit."""
        if self._laid is not branch:
            for change in reversed(self._laid.changes if self._laid else []):
                self._alone.take(reverse(change))
            for change in branch.changes:
                self._alone.take(change)
            self._laid = branch
        changes: list[Change] = []
        for part in parts:
            if (fitted := self._fitted(part)) is None:
                for change in reversed(changes):
                    self._alone.take(reverse(change))
                return part
            self._alone.take(fitted)
            changes.append(fitted)
        branch.parts += parts
        branch.changes += changes
        return None

    def _fitted(self, part: Part) -> Change | None:
        """The part's change at the end of the branch at hand, unless it would conflict there or mean something else."""
        alone = self._alone.merge(Pick(part.change, self.layout.onto))
        if alone.conflicts:
            return None
        if part.patch in self._helpers:
            return alone.change if alone.change == part.change else None
        # A part that undoes lines of an earlier one merges cleanly without that one, but loses those hunks.
        back = self._whole.merge(Pick(alone.change, self.layout.onto))
        return alone.change if not back.conflicts and back.change == part.change else None

    def _beneath(self, part: Part, branch: Branch) -> str:
        earlier = (other for path in part.change for other in self._touching[path] if other.patch not in branch.patches)
        names = list(dict.fromkeys(other.patch.name for other in earlier)) or ["an earlier patch"]
        return names[0] if len(names) == 1 else f"some of {', '.join(names)}"


def lay_out(replay: Replay, commit: str, pin: Pin, by: By, chosen: Collection[Patch] | None = None) -> Layout:
    """The variants that serve `pin`, on upstream's `commit`. Only the `chosen` patches, by default all, are listed."""
    onto = replay.objects.tree(commit)
    variants = [(patch, variant) for patch in replay.stack.patches if (variant := patch.variant(pin))]
    sorter = _Sorter(replay, onto, pin, by, chosen)
    sorter.layout.landed.update(patch for patch in replay.stack.patches if patch.retired and not patch.variant(pin))
    for one in classify_stack(replay, onto, variants, commit):
        sorter.add(one.patch, one.variant, one.verdict)
    return sorter.finish()


def pin_for(stack: Stack, ref: str | None, commit: str) -> Pin:
    """The pin that `ref` or `commit` is. Any other commit is taken to be newer than every pin."""
    manifest = stack.manifest
    newest_first = [*reversed(manifest.pins)] or [manifest.pin()]
    return manifest.find(ref or "") or next((pin for pin in newest_first if pin.commit == commit), newest_first[0])
