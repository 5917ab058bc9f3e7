"""A rebase that waits for a person: an ordinary checkout, with the rebase's state in its .git folder.

patches/ is not touched while a rebase waits. Going on means running the rebase again, with the resolutions so far.
"""

from pathlib import Path

import msgspec

from patchstack import storage
from patchstack.errors import PatchstackError
from patchstack.git import checkout
from patchstack.git.merge import Pick
from patchstack.git.objects import Objects, Tree, difference, parse_tree
from patchstack.stack.manifest import Pin
from patchstack.state import keep
from patchstack.state.resolution import resolved_tree
from patchstack.state.waiting import Waiting


class Stop(msgspec.Struct):
    """A patch that conflicted on the commit `head`. `resolved` is the tree that a person made of the two.

    `commit` is the checkout's HEAD at that time. Until the checkout has `moved_on`, the resolution can be corrected.
    """

    name: str
    fingerprint: str
    head: str
    resolved: str | None = None
    commit: str | None = None
    moved_on: bool = False


class Explanation(msgspec.Struct):
    """What was found out about the conflict of the patch whose diff has this fingerprint."""

    fingerprint: str
    first_bad: str | None = None
    first_bad_subject: str | None = None
    tests_pass_upstream: bool | None = None


class State(msgspec.Struct):
    format: int
    base: str
    onto: Pin
    git: str | None
    stops: list[Stop] = []
    explain: bool = True
    explanations: dict[str, Explanation] = {}


class WaitingRebase(Waiting[State]):
    command = "rebase"
    how_to_start = "patchstack rebase --onto REF"
    state_type = State

    def check_stack(self, state: State) -> None:
        """Other patches may change while a rebase waits, but not the base or a diff that a person has worked on."""
        if self.stack.manifest.base != state.base:
            raise PatchstackError(
                f"the stack's base is no longer {state.base}, as it was when the rebase began", self.how_to_give_up
            )
        for stop in state.stops:
            patch = self.stack.by_name.get(stop.name)
            if not patch or patch.main.diff.fingerprint != stop.fingerprint:
                raise PatchstackError(f"{stop.name} has changed since the rebase stopped at it", self.how_to_give_up)

    def stop(self, objects: Objects, state: State, upstream: str, stop: Stop, pick: str) -> None:
        """Leave the checkout at a conflict, in a cherry-pick of the commit `pick`."""
        stops = [*(other for other in state.stops if other.name != stop.name), stop]
        if self.waiting:
            self._move(objects, state, stop.head, pick)
            return self._write(msgspec.structs.replace(state, stops=stops))
        if self.folder.exists() and any(self.folder.iterdir()):
            raise PatchstackError(f"{stop.name} conflicts, but {self.folder} is in the way", "Move it away.")
        with storage.staging(self.folder) as stage:
            checkout.write(objects, stage, upstream, stop.head, [pick])
            self._write(msgspec.structs.replace(state, stops=stops), stage)
            stage.rename(self.folder)

    def _move(self, objects: Objects, state: State, head: str, pick: str) -> None:
        """In place, for the shell and the editor that stand in the checkout."""
        for stale in self.checkout.git_dir.rglob("*.lock"):  # left by a killed git
            stale.unlink()
        keep.before_reset(self.folder, self._recorded(state), objects.tree(head) | objects.tree(pick))
        state.stops[-1].moved_on = True
        self._write(state)
        self.checkout.receive(objects, [head, pick])
        self.checkout.run("symbolic-ref", "HEAD", f"refs/heads/{checkout.BRANCH}")
        self.checkout.run("reset", "--quiet", "--hard", head)
        self.checkout.cherry_pick([pick])

    def record(self, objects: Objects, state: State, skip: bool) -> None:
        """Note the person's resolution of the last stop, as it is now."""
        objects.borrow(self.checkout)
        stop = state.stops[-1]
        if stop.moved_on:  # Cut off on the way to the next conflict.
            return
        if skip:
            stop.resolved, stop.commit = self.checkout.text("rev-parse", f"{stop.head}^{{tree}}"), None
        else:
            stop.resolved = resolved_tree(objects, self.checkout, stop.head, stop.name, "rebase")
            stop.commit = self.checkout.resolve("HEAD")
        # Refs keep both from git's garbage collection.
        refs = {f"refs/patchstack/{name}": name for name in ([stop.head] if skip else [stop.head, stop.resolved])}
        for ref in refs:
            (self.checkout.git_dir / f"{ref}.lock").unlink(missing_ok=True)
        self.checkout.set_refs(refs)
        self._write(state)

    def _recorded(self, state: State) -> set[str]:
        """The ids of the commits, trees and blobs that make up the resolutions."""
        ids = {name for stop in state.stops for name in (stop.head, stop.commit, stop.resolved) if name}
        if last := state.stops[-1].resolved:
            ids |= {entry.blob for entry in parse_tree(self.checkout.run("ls-tree", "-rz", last)).values()}
        return ids

    def resolutions(self, objects: Objects, state: State, target: Tree) -> dict[str, Pick]:
        return {
            stop.name: Pick(difference(objects.tree(stop.head), objects.tree(stop.resolved)), target)
            for stop in state.stops
            if stop.resolved
        }

    def end(self, stored: State | None) -> Path | None:
        """Remove the checkout, or return where it is kept. Without `stored`, its resolutions are not in the stack."""
        return self._remove(self._recorded(stored) if stored else ())
