"""A rebase that waits for a person: an ordinary checkout, with the rebase's state in its .git folder.

patches/ is not touched while a rebase waits. Going on means running the rebase again, with the resolutions so far.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from patchstack import storage
from patchstack.engine.carry import Carried
from patchstack.errors import Conflict, PatchstackError
from patchstack.git import checkout
from patchstack.git.blobs import is_file
from patchstack.git.checkout import Checkout
from patchstack.git.merge import Pick, commit_pair
from patchstack.git.objects import Objects, Tree, difference
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream.sources import Base

FORMAT = 1
FILE = ".git/patchstack-rebase.json"
_ABORT = "Copy what you need from the checkout, then run: patchstack rebase --abort"


class Stop(msgspec.Struct):
    """A patch that conflicted on the commit `head`. `resolved` is the tree that a person made of the two."""

    name: str
    fingerprint: str
    head: str
    resolved: str | None = None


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


def _markers(objects: Objects, tree: Tree, path: str) -> int:
    text = objects.read(tree[path].blob) if is_file(tree.get(path)) else b""
    return len(re.findall(rb"(?m)^(?:<{7}|\|{7}|>{7}) ", text))


class Session:
    """The caller holds the lock on `folder`."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.folder = stack.project / "build" / (f"rebase-{stack.name}" if stack.name else "rebase")
        self.checkout = Checkout(self.folder)

    @property
    def waiting(self) -> bool:
        return (self.folder / FILE).is_file()

    def require(self) -> None:
        if not self.waiting:
            raise PatchstackError("no rebase is in progress", "Start one: patchstack rebase --onto REF")

    def read(self) -> State:
        self.require()
        try:
            state = msgspec.json.decode((self.folder / FILE).read_bytes(), type=State)
        except msgspec.DecodeError as error:
            raise PatchstackError(f"{self.folder / FILE} is damaged: {error}", _ABORT) from None
        if state.format != FORMAT:
            raise PatchstackError(f"the rebase in {self.folder} was begun by a newer patchstack", "Upgrade patchstack.")
        return state

    def _write(self, state: State, folder: Path | None = None) -> None:
        storage.write_whole((folder or self.folder) / FILE, msgspec.json.encode(state))

    def check_stack(self, state: State) -> None:
        """Other patches may change while a rebase waits, but not the base or a diff that a person has worked on."""
        if self.stack.manifest.base != state.base:
            raise PatchstackError(
                f"the stack's base is no longer {state.base}, as it was when the rebase began", _ABORT
            )
        for stop in state.stops:
            patch = self.stack.by_name.get(stop.name)
            if not patch or patch.main.diff.fingerprint != stop.fingerprint:
                raise PatchstackError(f"{stop.name} has changed since the rebase stopped at it", _ABORT)

    def stop(self, objects: Objects, state: State, base: Base, carried: Sequence[Carried]) -> None:
        """Leave the checkout at the first conflict, in a cherry-pick."""
        at = next(at for at, one in enumerate(carried) if one.verdict.state == "conflict")
        done = [(one.variant.meta, one.verdict.change) for one in carried[:at] if one.verdict.state != "landed"]
        head = [base.commit, *objects.commit(base.commit, done)][-1]
        pick = commit_pair(objects, carried[at].pick, carried[at].variant.meta)[1]
        patch = carried[at].patch
        stops = [stop for stop in state.stops if stop.name != patch.name]
        state = msgspec.structs.replace(state, stops=[*stops, Stop(patch.name, patch.main.diff.fingerprint, head)])
        if self.waiting:
            self._move(objects, head, pick)
            return self._write(state)
        if self.folder.exists() and any(self.folder.iterdir()):
            raise PatchstackError(f"{patch.name} conflicts, but {self.folder} is in the way", "Move it away.")
        with storage.staging(self.folder) as stage:
            checkout.write(objects, stage, base.commit, head, [pick])
            self._write(state, stage)
            stage.rename(self.folder)

    def _move(self, objects: Objects, head: str, pick: str) -> None:
        """In place, for the shell and the editor that stand in the checkout. What it held is recorded by now."""
        for stale in self.checkout.git_dir.rglob("*.lock"):  # left by a killed git
            stale.unlink()
        objects.send([head, pick], self.checkout)
        self.checkout.run("symbolic-ref", "HEAD", f"refs/heads/{checkout.BRANCH}")
        self.checkout.run("reset", "--quiet", "--hard", head)
        options = ("--keep-redundant-commits", "--allow-empty-message")
        self.checkout.call("-c", "merge.directoryRenames=true", "cherry-pick", *options, pick, ok=(0, 1))

    def record(self, objects: Objects, state: State, skip: bool) -> None:
        """Note the person's resolution of the open stop, if there is one."""
        objects.borrow(self.checkout)
        stop = state.stops[-1]
        if stop.resolved:
            return
        stop.resolved = self.checkout.text("rev-parse", f"{stop.head}^{{tree}}") if skip else self._tree(objects, stop)
        # Refs keep both from git's garbage collection.
        refs = {f"refs/patchstack/{stop.head}": stop.head, f"refs/patchstack/{stop.resolved}": stop.resolved}
        for ref in refs:
            (self.checkout.git_dir / f"{ref}.lock").unlink(missing_ok=True)
        self.checkout.set_refs(refs)
        self._write(state)

    def _tree(self, objects: Objects, stop: Stop) -> str:
        there, folder = self.checkout, self.folder
        again = "then run: patchstack rebase --continue"
        head = there.resolve("HEAD")
        if not head or not there.is_ancestor(stop.head, head):
            raise PatchstackError(
                f"the commits before {stop.name} were changed in {folder}; only that patch can be mended now",
                f"Put your resolution back on {stop.head[:12]}, {again}",
            )
        if unmerged := there.text("diff", "--name-only", "--diff-filter=U").splitlines():
            raise Conflict(f"{unmerged[0]} is not resolved yet", f"In {folder}, resolve it and `git add` it, {again}")
        ignored = ("--exclude-standard", "--exclude=__pycache__", "--exclude=.pytest_cache")
        loose = there.text("--no-optional-locks", "diff", "--name-only") or there.text("ls-files", "--others", *ignored)
        if loose:
            raise PatchstackError(
                f"{loose.splitlines()[0]} has changes that git has not been given",
                f"In {folder}, `git add` or discard them, {again}",
            )
        tree = there.text("write-tree")
        before, after = objects.tree(stop.head), objects.tree(tree)
        if before == after and head == stop.head and there.operation() != "cherry-pick":
            raise PatchstackError(
                f"{folder} holds nothing of {stop.name}",
                f"To drop the patch, run: patchstack rebase --skip\nOr make its change there and `git add` it, {again}",
            )
        for path in difference(before, after):
            if _markers(objects, after, path) > _markers(objects, before, path):
                raise Conflict(f"{path} still has conflict markers", f"In {folder}, resolve and `git add` it, {again}")
        return tree

    def resolutions(self, objects: Objects, state: State, target: Tree) -> dict[str, Pick]:
        return {
            stop.name: Pick(difference(objects.tree(stop.head), objects.tree(stop.resolved)), target)
            for stop in state.stops
            if stop.resolved
        }

    def end(self) -> None:
        with storage.staging(self.folder) as stage:
            self.folder.rename(stage)
        with suppress(OSError):
            self.folder.parent.rmdir()
