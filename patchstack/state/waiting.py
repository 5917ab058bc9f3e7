"""A command that waits for a person: an ordinary checkout under build/, with the command's state in its .git folder.

patches/ is not touched meanwhile. Going on means running the command again, with the resolutions so far.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from patchstack import storage
from patchstack.errors import Conflict, PatchstackError
from patchstack.git import checkout
from patchstack.git.blobs import is_file
from patchstack.git.objects import Change, Entry, Objects, difference
from patchstack.stack.model import Stack
from patchstack.state import keep

FORMAT = 1


class Stop(msgspec.Struct):
    """A patch that did not fit on the commit `head`. `resolved` is the tree that a person made of the two.

    A patch of the stack is known by its `name` and its diff's `fingerprint`, and an incoming one by its `position`.
    `commit` is the checkout's HEAD as it was resolved. Until the checkout has `moved_on`, the answer can be corrected.
    """

    head: str
    name: str = ""
    fingerprint: str = ""
    position: int | None = None
    resolved: str | None = None
    commit: str | None = None
    skipped: bool = False
    moved_on: bool = False

    def change(self, objects: Objects) -> Change:
        """What the person has made of the patch. That is nothing if they skipped it."""
        return difference(objects.tree(self.head), objects.tree(self.resolved or self.head))


class State(msgspec.Struct, kw_only=True):
    """What every command keeps while it waits: the stack's base, the user's --git, and the stops so far."""

    base: str
    git: str | None
    stops: list[Stop] = []
    format: int = FORMAT

    @property
    def answered(self) -> list[Stop]:
        return [stop for stop in self.stops if stop.resolved or stop.skipped]


StateT = TypeVar("StateT", bound=State)


class Waiting(Generic[StateT]):
    """The caller holds a lock that keeps other commands out of `folder`."""

    def __init__(self, stack: Stack, command: str, state_type: type[StateT]) -> None:
        self.stack, self.command, self.state_type = stack, command, state_type
        self.folder = stack.project / "build" / (f"{command}-{stack.name}" if stack.name else command)
        self.checkout = checkout.Checkout(self.folder)
        self.then_go_on = f"then run: patchstack {command} --continue"
        self._give_up = f"Copy what you need from the checkout, then run: patchstack {command} --abort"
        self._file = f".git/patchstack-{command}.json"

    @property
    def in_progress(self) -> bool:
        return (self.folder / self._file).is_file()

    def refuse_another(self) -> None:
        if self.in_progress:
            raise PatchstackError(
                f"another {self.command} is in progress in {self.folder}",
                f"Finish it with `patchstack {self.command} --continue`, or give it up with --abort.",
            )

    def _require(self) -> None:
        if not self.in_progress:
            raise PatchstackError(
                f"no {self.command} is in progress", f"To start one, see: patchstack {self.command} --help"
            )

    def read(self) -> StateT:
        self._require()
        try:
            state = msgspec.json.decode((self.folder / self._file).read_bytes(), type=self.state_type)
        except msgspec.DecodeError as error:
            raise PatchstackError(f"{self.folder / self._file} is damaged: {error}", self._give_up) from None
        if state.format != FORMAT:
            raise PatchstackError(
                f"the {self.command} in {self.folder} was begun by a newer patchstack", "Upgrade patchstack."
            )
        return state

    def _write(self, state: StateT, folder: Path) -> None:
        storage.write_whole(folder / self._file, msgspec.json.encode(state))

    def check_stack(self, state: StateT) -> None:
        """Other patches may change while a command waits, but not the base or a diff that a person has worked on."""
        if self.stack.manifest.base_pin.version != state.base:
            raise PatchstackError(
                f"the stack's base is no longer {state.base}, as it was when the {self.command} began", self._give_up
            )
        for stop in state.stops:
            patch = self.stack.by_name.get(stop.name)
            if stop.fingerprint and (not patch or patch.main.diff.fingerprint != stop.fingerprint):
                raise PatchstackError(f"{stop.name} has changed since the {self.command} stopped at it", self._give_up)

    @contextmanager
    def stopping(
        self, objects: Objects, state: StateT, upstream: str, stop: Stop, paths: Collection[str]
    ) -> Iterator[checkout.Checkout]:
        """The checkout at `stop.head`, for the caller to try the patch in. That will write these `paths`."""
        others = [other for other in state.stops if (other.name, other.position) != (stop.name, stop.position)]
        stopped = msgspec.structs.replace(state, stops=[*others, stop])
        if self.in_progress:
            self._move_on(objects, state, stop.head, {*objects.tree(stop.head), *paths})
            yield self.checkout
            self._write(stopped, self.folder)
        elif self.folder.exists() and any(self.folder.iterdir()):
            raise PatchstackError(f"{stop.name} needs a person, but {self.folder} is in the way", "Move it away.")
        else:
            with storage.staging(self.folder) as stage:
                yield checkout.write(objects, stage, upstream, stop.head)
                self._write(stopped, stage)
                stage.rename(self.folder)

    def _move_on(self, objects: Objects, state: StateT, head: str, coming: Collection[str]) -> None:
        """In place, for the shell and the editor that stand in the checkout."""
        copied = keep.before_reset(self.folder, self._recorded(state), coming)
        state.stops[-1].moved_on = True
        self._write(state, self.folder)
        self.checkout.receive(objects, [head])
        self.checkout.reset(head)
        if untracked := self.checkout.untracked():  # Patchstack's own are what it left of a skipped patch.
            work = {item.name for item in keep.work_in(self.folder)}.difference(coming if copied else ())
            for path in untracked:
                if path not in work and not path.endswith("/"):
                    (self.folder / path).unlink()

    def record(self, objects: Objects, state: StateT, skip: bool) -> None:
        """Note the person's answer to the last stop, as it is now. `objects` can then read all the answers."""
        objects.borrow(self.checkout)
        self.checkout.remove_stale_locks()
        stop = state.stops[-1]
        if stop.moved_on:  # Cut off on the way to the next stop.
            return
        stop.skipped, stop.resolved, stop.commit = skip, None, None
        if not skip:
            stop.commit = self.checkout.resolve("HEAD")
            stop.resolved = self._resolved_tree(objects, stop)
        # Refs keep both from git's garbage collection.
        self.checkout.set_refs({f"refs/patchstack/{name}": name for name in (stop.head, stop.resolved) if name})
        self._write(state, self.folder)

    def _resolved_tree(self, objects: Objects, stop: Stop) -> str:
        """The id of the tree that the person has staged or committed."""
        there, folder, again, patch = self.checkout, self.folder, self.then_go_on, stop.name or "the patch"
        if not stop.commit or not there.is_ancestor(stop.head, stop.commit):
            raise PatchstackError(
                f"the commits before {patch} were changed in {folder}; only that patch can be mended now",
                f"Put your resolution back on {stop.head[:12]}, {again}",
            )
        if unmerged := there.unmerged():
            raise Conflict(f"{unmerged[0]} is not resolved yet", f"In {folder}, resolve it and `git add` it, {again}")
        if loose := there.unstaged():
            raise PatchstackError(
                f"{loose[0]} has changes that git has not been given",
                f"In {folder}, `git add` or discard them, {again}",
            )
        tree = there.staged_tree()
        change = difference(objects.tree(stop.head), objects.tree(tree))
        if not change and stop.commit == stop.head and there.operation() != "cherry-pick":
            raise PatchstackError(
                f"{folder} holds nothing of {patch}",
                f"To go on without it, run: patchstack {self.command} --skip\n"
                f"Or make its change there and `git add` it, {again}",
            )
        for path, (old, new) in change.items():
            if _markers(objects, new) > _markers(objects, old):
                raise Conflict(f"{path} still has conflict markers", f"In {folder}, resolve and `git add` it, {again}")
        return tree

    def _recorded(self, state: StateT) -> set[str]:
        """The ids of the commits, trees and blobs that make up the resolutions."""
        ids = {name for stop in state.stops for name in (stop.head, stop.commit, stop.resolved) if name}
        if last := state.stops[-1].resolved:
            ids |= {entry.blob for entry in self.checkout.tree(last).values()}
        return ids

    def end(self, stored: StateT | None = None) -> Path | None:
        """Remove the checkout, or return where it is kept. Without `stored`, its resolutions are not in the stack."""
        self._require()
        kept = keep.remove(self.folder, self._recorded(stored) if stored else ())
        with suppress(OSError):
            self.folder.parent.rmdir()
        return kept


def _markers(objects: Objects, entry: Entry | None) -> int:
    text = objects.read(entry.blob) if entry and is_file(entry) else b""
    return len(re.findall(rb"(?m)^(?:<{7}|\|{7}|>{7}) ", text))
