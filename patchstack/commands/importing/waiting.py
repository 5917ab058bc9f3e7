"""An import that waits for a person: an ordinary checkout, with the import's state in its .git folder.

patches/ is not touched meanwhile. Going on means running the import again, with the resolutions so far.
"""

from pathlib import Path

import msgspec

from patchstack import storage
from patchstack.commands.importing.incoming import Incoming
from patchstack.commands.importing.placing import Placer, Stuck
from patchstack.errors import Conflict, PatchstackError
from patchstack.git import checkout, inventory
from patchstack.git.checkout import Checkout
from patchstack.git.merge import commit_pair
from patchstack.git.objects import Change, Objects, difference, parse_tree
from patchstack.state import keep
from patchstack.state.resolution import resolved_tree
from patchstack.state.waiting import Waiting

PATCH = ".git/patchstack-stopped.patch"
_AGAIN = "then run: patchstack import --continue"


class Stop(msgspec.Struct):
    """The patch at `position` did not fit on the commit `head`. `resolved` is the tree that a person made of it.

    `commit` is the checkout's HEAD at that time. Until the checkout has `moved_on`, the answer can be corrected.
    """

    position: int
    head: str
    resolved: str | None = None
    commit: str | None = None
    skipped: bool = False
    moved_on: bool = False


class State(msgspec.Struct):
    """`backports`: they are upstream's commits."""

    format: int
    series: str
    base: str
    git: str | None
    patches: list[Incoming]
    closing_comments: list[str] = []
    backports: bool = False
    stops: list[Stop] = []


class WaitingImport(Waiting[State]):
    command = "import"
    how_to_start = "patchstack import SERIES FILE..."
    state_type = State

    def make_way(self) -> None:
        """A new import takes the place of one that nobody has worked on."""
        if not self.waiting:
            return
        if len(self.read().stops) > 1 or keep.work_in(self.folder):
            raise PatchstackError(
                f"an import is in progress in {self.folder}",
                "Finish it with `patchstack import --continue`, or give it up with --abort.",
            )
        self.end(None)

    def stop(self, placer: Placer, state: State, position: int, stuck: Stuck) -> Conflict:
        """Leave the checkout at this patch, and return what to tell the user."""
        objects, one = placer.objects, state.patches[position]
        head = [placer.applied.head, *placer.commits()][-1]
        stops = [*(stop for stop in state.stops if stop.position != position), Stop(position, head)]
        if self.waiting:
            self._clear(objects, state, head)
            self._try(objects, self.checkout, one, stuck)
            self._write(msgspec.structs.replace(state, stops=stops), self.folder)
        elif self.folder.exists() and any(self.folder.iterdir()):
            raise PatchstackError(f"{stuck.problem}, but {self.folder} is in the way", "Move it away.")
        else:
            with storage.staging(self.folder) as stage:
                there = checkout.write(objects, stage, placer.applied.base.commit, head)
                # The later patches may be merged only with the files that they were made on.
                if origins := [commit for p in state.patches if (commit := _origin(objects, p))]:
                    there.receive(objects, origins)
                    there.set_refs({f"refs/patchstack/{commit}": commit for commit in origins})
                self._try(objects, there, one, stuck)
                self._write(msgspec.structs.replace(state, stops=stops), stage)
                stage.rename(self.folder)
        work = "resolve the conflict" if stuck.pick else f"make the changes that are left in *.rej (see {PATCH})"
        return Conflict(
            f"patch {position + 1} of {len(state.patches)}: {stuck.problem}",
            f"Nothing is stored yet. In {self.folder}, {work} and `git add` the result, {_AGAIN}\n"
            "--skip leaves this patch out, and --abort gives up.",
        )

    def _clear(self, objects: Objects, state: State, head: str) -> None:
        """Put the checkout at `head`. In place, for the shell and the editor that stand in it."""
        keep.before_reset(self.folder, self._recorded(state))
        state.stops[-1].moved_on = True
        self._write(state, self.folder)
        self.checkout.receive(objects, [head])
        self.checkout.run("symbolic-ref", "HEAD", f"refs/heads/{checkout.BRANCH}")
        self.checkout.run("reset", "--quiet", "--hard", head)
        others = {item.name for item in keep.work_in(self.folder)}
        for path in set(self.checkout.untracked()) - others:  # what `git apply --reject` left of a skipped patch
            (self.folder / path).unlink()

    @staticmethod
    def _try(objects: Objects, there: Checkout, one: Incoming, stuck: Stuck) -> None:
        (there.folder / PATCH).write_bytes(one.text)
        if stuck.pick:
            commit = commit_pair(objects, stuck.pick, one.mail.meta)[1]
            there.receive(objects, [commit])
            return there.cherry_pick([commit])
        with inventory.writing(there):
            options = ("--whitespace=nowarn", "--reject", f"-p{one.strip}")
            there.call("apply", *options, stdin=one.mail.diff.text, ok=(0, 1, 128))

    def record(self, objects: Objects, state: State, skip: bool) -> None:
        """Note the person's answer to the last stop, as it is now."""
        objects.borrow(self.checkout)
        stop, where = state.stops[-1], state.patches[state.stops[-1].position].where
        if stop.moved_on:  # Cut off on the way to the next stop.
            return
        stop.skipped, stop.resolved, stop.commit = skip, None, None
        if not skip:
            self._check_no_rejects(stop, where)
            stop.resolved = resolved_tree(objects, self.checkout, stop.head, where, "import")
            stop.commit = self.checkout.resolve("HEAD")
            # Refs keep both from git's garbage collection.
            self.checkout.set_refs({f"refs/patchstack/{name}": name for name in (stop.head, stop.resolved)})
        self._write(state, self.folder)

    def _check_no_rejects(self, stop: Stop, where: str) -> None:
        added = self.checkout.text("diff", "--cached", "--name-only", "--diff-filter=A", stop.head).splitlines()
        if left := [path for path in (*self.checkout.untracked(), *added) if path.endswith(".rej")]:
            raise Conflict(
                f"{left[0]} still holds a part of {where}",
                f"In {self.folder}, make that change, delete the file and run `git add -A`, {_AGAIN}",
            )

    def _recorded(self, state: State) -> set[str]:
        """The ids of the commits, trees and blobs that make up the resolutions."""
        ids = {name for stop in state.stops for name in (stop.head, stop.commit, stop.resolved) if name}
        if last := state.stops[-1].resolved:
            ids |= {entry.blob for entry in parse_tree(self.checkout.run("ls-tree", "-rz", last)).values()}
        return ids

    def end(self, stored: State | None) -> Path | None:
        """Remove the checkout, or return where it is kept. Without `stored`, its resolutions are not in the stack."""
        return self._remove(self._recorded(stored) if stored else ())


def _origin(objects: Objects, one: Incoming) -> str | None:
    return objects.resolve(one.mail.meta.commit) if one.mail.meta.commit else None


def resolutions(objects: Objects, state: State) -> dict[int, Change | None]:
    """For each patch that a person has dealt with, by its position: their change, or None if they skipped it."""
    return {
        stop.position: None if stop.skipped else difference(objects.tree(stop.head), objects.tree(stop.resolved or ""))
        for stop in state.stops
        if stop.skipped or stop.resolved
    }
