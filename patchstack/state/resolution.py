"""Reading how a person has resolved a conflict in a checkout."""

import re

from patchstack.errors import Conflict, PatchstackError
from patchstack.git.blobs import is_file
from patchstack.git.checkout import Checkout
from patchstack.git.objects import Entry, Objects, difference


def _markers(objects: Objects, entry: Entry | None) -> int:
    text = objects.read(entry.blob) if entry and is_file(entry) else b""
    return len(re.findall(rb"(?m)^(?:<{7}|\|{7}|>{7}) ", text))


def resolved_tree(objects: Objects, there: Checkout, stopped_on: str, patch: str, command: str) -> str:
    """The id of the tree that the person has staged or committed. `objects` must have borrowed the checkout's."""
    folder, again = there.folder, f"then run: patchstack {command} --continue"
    head = there.resolve("HEAD")
    if not head or not there.is_ancestor(stopped_on, head):
        raise PatchstackError(
            f"the commits before {patch} were changed in {folder}; only that patch can be mended now",
            f"Put your resolution back on {stopped_on[:12]}, {again}",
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
    change = difference(objects.tree(stopped_on), objects.tree(tree))
    if not change and head == stopped_on and there.operation() != "cherry-pick":
        raise PatchstackError(
            f"{folder} holds nothing of {patch}",
            f"To go on without it, run: patchstack {command} --skip\n"
            f"Or make its change there and `git add` it, {again}",
        )
    for path, (old, new) in change.items():
        if _markers(objects, new) > _markers(objects, old):
            raise Conflict(f"{path} still has conflict markers", f"In {folder}, resolve and `git add` it, {again}")
    return tree
