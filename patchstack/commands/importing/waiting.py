"""An import that waits for a person: an ordinary checkout, with the import's state in its .git folder.

patches/ is not touched meanwhile. Going on means running the import again, with the resolutions so far.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from patchstack import storage
from patchstack.commands.importing.incoming import Incoming
from patchstack.commands.importing.placing import Placer, Stuck
from patchstack.errors import Conflict, PatchstackError
from patchstack.git import blobs, checkout
from patchstack.git.checkout import Checkout
from patchstack.git.merge import commit_pair
from patchstack.git.objects import Change, Entry, Objects, difference
from patchstack.stack.model import Stack

FORMAT = 1
FILE = ".git/patchstack-import.json"
PATCH = ".git/stopped.patch"
_AGAIN = "then run: patchstack import --continue"
_ABORT = "Copy what you need from the checkout, then run: patchstack import --abort"


class Stop(msgspec.Struct):
    """The patch at `position` did not fit on the commit `head`. `resolved` is the tree that a person made of it."""

    position: int
    head: str
    resolved: str | None = None
    skipped: bool = False


class State(msgspec.Struct):
    """`backports`: they are upstream's commits. `as_left` stands for the checkout as the first stop left it."""

    format: int
    series: str
    base: str
    git: str | None
    patches: list[Incoming]
    closing_comments: list[str] = []
    backports: bool = False
    stops: list[Stop] = []
    as_left: str = ""


def _markers(objects: Objects, entry: Entry | None) -> int:
    text = objects.read(entry.blob) if entry and blobs.is_file(entry) else b""
    return len(re.findall(rb"(?m)^(?:<{7}|\|{7}|>{7}) ", text))


def _fingerprint(there: Checkout) -> str:
    """Changes with any file of the work tree, any ref, and any move of HEAD."""
    files = [path for path in sorted(there.folder.rglob("*")) if ".git" not in path.relative_to(there.folder).parts]
    times = [(str(path.relative_to(there.folder)), path.lstat().st_mtime_ns) for path in files if not path.is_dir()]
    facts = times, there.text("for-each-ref"), there.text("reflog"), there.text("ls-files", "--stage")
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


class Waiting:
    """The caller holds the stack's lock."""

    def __init__(self, stack: Stack) -> None:
        self.folder = stack.project / "build" / (f"import-{stack.name}" if stack.name else "import")
        self.checkout = Checkout(self.folder)

    @property
    def exists(self) -> bool:
        return (self.folder / FILE).is_file()

    def require(self) -> None:
        if not self.exists:
            raise PatchstackError("no import is in progress", "Start one: patchstack import SERIES FILE...")

    def read(self) -> State:
        self.require()
        try:
            state = msgspec.json.decode((self.folder / FILE).read_bytes(), type=State)
        except msgspec.DecodeError as error:
            raise PatchstackError(f"{self.folder / FILE} is damaged: {error}", _ABORT) from None
        if state.format != FORMAT:
            raise PatchstackError(f"the import in {self.folder} was begun by a newer patchstack", "Upgrade patchstack.")
        return state

    def _write(self, state: State, folder: Path) -> None:
        storage.write_whole(folder / FILE, msgspec.json.encode(state))

    def make_way(self) -> None:
        """A new import takes the place of one that nobody has worked on."""
        if not self.exists:
            return
        if self.read().as_left != _fingerprint(self.checkout):
            raise PatchstackError(
                f"an import is in progress in {self.folder}",
                "Finish it with `patchstack import --continue`, or give it up with --abort.",
            )
        self.end()

    def stop(self, placer: Placer, state: State, position: int, stuck: Stuck) -> Conflict:
        """Leave the checkout at this patch, and return what to tell the user."""
        objects, one = placer.objects, state.patches[position]
        head = [placer.applied.head, *placer.commits()][-1]
        state.stops = [*(stop for stop in state.stops if stop.position != position), Stop(position, head)]
        if self.exists:
            state.as_left = ""
            objects.send([head], self.checkout)
            self.checkout.run("checkout", "--quiet", "--force", "-B", checkout.BRANCH, head)
            self._try(objects, self.checkout, one, stuck)
            self._write(state, self.folder)
        elif self.folder.exists() and any(self.folder.iterdir()):
            raise PatchstackError(f"{stuck.problem}, but {self.folder} is in the way", "Move it away.")
        else:
            with storage.staging(self.folder) as stage:
                there = checkout.write(objects, stage, placer.applied.base.commit, head)
                # The later patches may be merged only with the files that they were made on.
                if origins := [commit for p in state.patches if (commit := _origin(objects, p))]:
                    objects.send(origins, there)
                    there.set_refs({f"refs/patchstack/{commit}": commit for commit in origins})
                self._try(objects, there, one, stuck)
                state.as_left = _fingerprint(there)
                self._write(state, stage)
                stage.rename(self.folder)
        work = "resolve the conflict" if stuck.pick else f"make the changes that are left in *.rej (see {PATCH})"
        return Conflict(
            f"patch {position + 1} of {len(state.patches)}: {stuck.problem}",
            f"Nothing is stored yet. In {self.folder}, {work} and `git add` the result, {_AGAIN}\n"
            "--skip leaves this patch out, and --abort gives up.",
        )

    @staticmethod
    def _try(objects: Objects, there: Checkout, one: Incoming, stuck: Stuck) -> None:
        (there.folder / PATCH).write_bytes(one.text)
        if stuck.pick:
            commit = commit_pair(objects, stuck.pick, one.mail.meta)[1]
            objects.send([commit], there)
            options = ("--keep-redundant-commits", "--allow-empty-message")
            there.call("-c", "merge.directoryRenames=true", "cherry-pick", *options, commit, ok=(0, 1))
        else:
            options = ("--reject", f"-p{one.strip}")
            there.call("apply", "--whitespace=nowarn", *options, stdin=one.mail.diff.text, ok=(0, 1, 128))

    def record(self, objects: Objects, state: State, skip: bool) -> None:
        """Note the person's answer to the last stop."""
        objects.borrow(self.checkout)
        stop, where = state.stops[-1], state.patches[state.stops[-1].position].where
        stop.skipped, state.as_left = skip, ""
        if skip:
            for path in self._rejects():
                (self.folder / path).unlink()
        else:
            stop.resolved = self._resolution(objects, stop, where)
            self.checkout.set_refs({f"refs/patchstack/{name}": name for name in (stop.head, stop.resolved)})
        self._write(state, self.folder)

    def _rejects(self) -> list[str]:
        return [path for path in self.checkout.untracked() if path.endswith(".rej")]

    def _resolution(self, objects: Objects, stop: Stop, where: str) -> str:
        there, folder = self.checkout, self.folder
        if not (head := there.resolve("HEAD")) or not there.is_ancestor(stop.head, head):
            raise PatchstackError(
                f"the commits before {where} were changed in {folder}; only that patch can be mended now",
                f"Put your resolution back on {stop.head[:12]}, {_AGAIN}",
            )
        if unmerged := there.text("diff", "--name-only", "--diff-filter=U").splitlines():
            raise Conflict(f"{unmerged[0]} is not resolved yet", f"In {folder}, resolve it and `git add` it, {_AGAIN}")
        tree = there.text("write-tree")
        change = difference(objects.tree(stop.head), objects.tree(tree))
        if left := [
            *self._rejects(),
            *(path for path, (old, _) in change.items() if not old and path.endswith(".rej")),
        ]:
            raise Conflict(
                f"{left[0]} still holds a part of {where}",
                f"In {folder}, make that change, delete the file and run `git add -A`, {_AGAIN}",
            )
        if loose := there.text("diff", "--name-only") or there.text("ls-files", "--others", "--exclude-standard"):
            raise PatchstackError(
                f"{loose.splitlines()[0]} has changes that git has not been given",
                f"In {folder}, `git add` or discard them, {_AGAIN}",
            )
        if not change:
            raise PatchstackError(
                f"{folder} holds nothing of {where}",
                f"To leave it out, run: patchstack import --skip\nOr make its change there and `git add` it, {_AGAIN}",
            )
        for path, (old, new) in change.items():
            if _markers(objects, new) > _markers(objects, old):
                raise Conflict(f"{path} still has conflict markers", f"In {folder}, resolve and `git add` it, {_AGAIN}")
        return tree

    def end(self) -> None:
        with storage.staging(self.folder) as stage:
            self.folder.rename(stage)
        with suppress(OSError):
            self.folder.parent.rmdir()


def _origin(objects: Objects, one: Incoming) -> str | None:
    return objects.resolve(one.mail.meta.commit) if one.mail.meta.commit else None


def resolutions(objects: Objects, state: State) -> dict[int, Change | None]:
    """For each patch that a person has dealt with, by its position: their change, or None if they skipped it."""
    return {
        stop.position: None if stop.skipped else difference(objects.tree(stop.head), objects.tree(stop.resolved or ""))
        for stop in state.stops
        if stop.skipped or stop.resolved
    }
