"""Reading a checkout that someone has edited: its commits, and which patch each one is."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

from patchstack.errors import PatchstackError
from patchstack.git.checkout import BRANCH, Checkout
from patchstack.git.objects import Change, Commit, Objects
from patchstack.state import receipt
from patchstack.state.receipt import Line, Receipt

# From the surest sign to the weakest. An amended commit keeps at least its subject or its author's date.
_SIGNS: list[Callable[[Line], Hashable]] = [
    lambda line: line.commit,
    lambda line: (line.subject, line.date, *line.paths),
    lambda line: (line.subject, line.date),
    lambda line: (line.date, *line.paths),
    lambda line: line.subject,
    lambda line: line.date,
]


@dataclass
class Found:
    """A commit of the checkout. `line` is the receipt's for it, and `name` its patch's, unless it is new."""

    commit: Commit
    change: Change
    diff: bytes
    line: Line | None = None
    name: str = ""


def read(objects: Objects, checkout: Checkout, made: Receipt) -> list[Found]:
    commits = _commits(objects, checkout, made.base)
    ids = [commit.id for commit in commits]
    found = [Found(*row) for row in zip(commits, objects.changes(ids), objects.diffs(ids), strict=True)]
    _match(found, made.patches)
    return found


def on_own_branch(objects: Objects, checkout: Checkout, made: Receipt, names: Collection[str]) -> list[str]:
    """Those of these patches that the checkout's own branch holds, where HEAD is somewhere else."""
    tip = checkout.resolve(f"refs/heads/{BRANCH}") if names else None
    if not tip or tip == checkout.resolve("HEAD"):
        return []
    commits = [commit for commit in objects.log(f"{made.base}..{tip}") if len(commit.parents) < 2]
    changes = objects.changes([commit.id for commit in commits])
    found = [Found(commit, change, b"") for commit, change in zip(commits, changes, strict=True)]
    _match(found, made.patches)
    return [one.name for one in found if one.name in names]


def _commits(objects: Objects, checkout: Checkout, base: str) -> list[Commit]:
    if operation := checkout.operation():
        raise PatchstackError(
            f"{checkout.folder} is in the middle of a git {operation}", f"Finish it there: git {operation} --continue"
        )
    if modified := checkout.modified():
        raise PatchstackError(
            f"{checkout.folder} has uncommitted changes, to {modified[0]} for one", "Commit or stash them first."
        )
    head = checkout.resolve("HEAD")
    if not head or not checkout.is_ancestor(base, head):
        raise PatchstackError(
            f"{checkout.folder} no longer stands on upstream's commit {base[:12]}",
            "Put the commits back on it with git rebase. To move the stack, run: patchstack rebase",
        )
    objects.borrow(checkout)
    commits = objects.log(f"{base}..{head}")
    for commit in commits:
        if len(commit.parents) != 1 or commit.meta.subject.startswith(("fixup! ", "squash! ", "amend! ")):
            raise PatchstackError(
                f"commit {commit.id[:12]} ({commit.meta.subject}) is a merge or waits to be squashed",
                f"In {checkout.folder}, run: git rebase -i --autosquash upstream",
            )
    return commits


def _match(found: Sequence[Found], lines: Sequence[Line]) -> None:
    seen = [receipt.line("", "", one.commit.meta, one.change, one.commit.id) for one in found]
    free = {line.name: line for line in lines}
    for sign in _SIGNS:
        waiting: dict[Hashable, list[Line]] = {}
        for line in reversed(free.values()):
            waiting.setdefault(sign(line), []).append(line)
        for one, facts in zip(found, seen, strict=True):
            if not one.line and waiting.get(sign(facts)):
                one.line = free.pop(waiting[sign(facts)].pop().name)
                one.name = one.line.name
