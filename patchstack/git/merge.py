"""Carrying a change from the tree it was made on to another, by git's three-way merges."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from patchstack.errors import PatchstackError
from patchstack.git import blobs
from patchstack.git.history import renames
from patchstack.git.objects import Change, Entry, Objects, Tree, advance, difference, parents, reverse
from patchstack.git.repo import GitError
from patchstack.stack.mail import Meta


@dataclass(frozen=True, eq=False)
class Pick:
    """A change, and the upstream tree that it was made on, which tells a renamed file from a deleted one.

    `unread` says why the patch could not be read. The change is then a sketch of it, which only a person may merge.
    """

    change: Change
    origin: Tree
    unread: str = ""


@dataclass
class Merged:
    """The change as it falls on the other tree, and the paths that conflict."""

    change: Change = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)


def _folders(paths: Iterable[str]) -> set[str]:
    return {folder for path in paths for folder in parents(path)}


@dataclass
class _Moves:
    """What has moved between the tree that a pick was made on and another."""

    objects: Objects
    origin: Tree
    upstream: Tree

    @cached_property
    def files(self) -> dict[str, str]:
        return renames(self.objects, self.origin, self.upstream)

    @cached_property
    def folders(self) -> set[str]:
        absent = _folders(self.origin) - _folders(self.upstream)
        return absent and absent & _folders(self.files)


class Merger:
    """A tree that starts as `upstream` and takes one change after another."""

    def __init__(self, objects: Objects, upstream: Tree) -> None:
        self.objects = objects
        self.upstream = upstream
        self.tree = dict(upstream)
        self._folders = _folders(upstream)
        self._moves: list[_Moves] = []

    def take(self, change: Change) -> None:
        advance(self.tree, change)
        self._folders.update(
            folder for path, (old, new) in change.items() if new and not old for folder in parents(path)
        )

    def moves(self, pick: Pick) -> _Moves:
        if not (known := next((one for one in self._moves if one.origin is pick.origin), None)):
            self._moves.append(known := _Moves(self.objects, pick.origin, self.upstream))
        return known

    def merge(self, pick: Pick) -> Merged:
        """What `pick` would change here. Nothing changes until `take`."""
        merged = Merged()
        for path, (old, new) in pick.change.items():
            ours = self.tree.get(path)
            if ours == old:
                if not old and self._displaced(path, pick):
                    return self.merge_trees(pick)
                merged.change[path] = (old, new)
            elif ours == new and new:
                continue
            elif not (old and new and ours and self._merge_file(path, old, ours, new, merged)):
                return self.merge_trees(pick)
        return merged

    def _displaced(self, path: str, pick: Pick) -> bool:
        """Whether a new file's folder has moved, or a file and a folder want the same name."""
        if path.rpartition("/")[0] in self.moves(pick).folders:
            return True
        inner = [other for other in self.tree if other.startswith(f"{path}/")] if path in self._folders else []
        return any(other in self.tree and other not in pick.change for other in (*parents(path), *inner))

    def _merge_file(self, path: str, old: Entry, ours: Entry, new: Entry, merged: Merged) -> bool:
        if not all(map(blobs.is_file, (old, ours, new))):
            return False
        if not (blob := blobs.merge(self.objects, old.blob, ours.blob, new.blob)):
            merged.conflicts.append(path)
        elif (result := Entry(ours.mode if new.mode == old.mode else new.mode, blob)) != ours:
            merged.change[path] = (ours, result)
        return True

    def merge_trees(self, pick: Pick) -> Merged:
        """The whole merge, for renames, deletions and all else that one file's three versions cannot settle."""
        before = advance(dict(pick.origin), reverse(pick.change))
        base, theirs = commit_pair(self.objects, pick, Meta("theirs\n"))
        (ours,) = self.objects.commit(base, [(Meta("ours\n"), difference(before, self.tree))])
        command = ("-c", "merge.directoryRenames=true", "merge-tree", "--write-tree", "-z", "--name-only")
        try:
            code, output = self.objects.call(*command, "--no-messages", ours, theirs, ok=(0, 1))
        except GitError as error:
            if "usage:" not in error.detail:
                raise
            raise PatchstackError(
                f"merging {', '.join(pick.change)} across a rename or a deletion needs git 2.38", "Upgrade git."
            ) from None
        tree_id, *paths = os.fsdecode(output).rstrip("\0").split("\0")
        if code:
            return Merged(conflicts=paths or list(pick.change))
        return Merged(difference(self.tree, self.objects.tree(tree_id)))


def commit_pair(objects: Objects, pick: Pick, meta: Meta) -> tuple[str, str]:
    """A parent and a child commit that differ by `pick`, for git's own merge commands."""
    before = advance(dict(pick.origin), reverse(pick.change))
    parent, child = objects.commit(None, [(Meta("before\n"), difference({}, before)), (meta, pick.change)])
    return parent, child
