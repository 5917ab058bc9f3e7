"""Questions about a repository's past: which files moved, what commits did, and which commit broke something."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from patchstack.errors import PatchstackError
from patchstack.git.objects import GITLINK, Objects, Tree, difference
from patchstack.git.repo import Repo
from patchstack.stack.mail import Meta


def renames(objects: Objects, old: Tree, new: Tree) -> dict[str, str]:
    """The new path of each file that moved between two trees."""
    gone = {path: entry for path, entry in old.items() if path not in new}
    come = {path: entry for path, entry in new.items() if path not in old}
    if not gone or not come:
        return {}
    steps = [(Meta("old\n"), difference({}, gone)), (Meta("new\n"), difference(gone, come))]
    options = ("-r", "-z", "-M", "-l0", "--name-status", "--diff-filter=R")
    fields = os.fsdecode(objects.run("diff-tree", *options, *objects.commit(None, steps))).split("\0")
    return dict(zip(fields[1::3], fields[2::3], strict=True))


Hunk = tuple[tuple[bytes, ...], tuple[bytes, ...]]
"""The lines that a run of changes removes and adds, without blank lines and indentation."""


@dataclass(frozen=True)
class Logged:
    """A commit, with its hunks by the diff header of their file. Files that it adds or deletes are left out."""

    id: str
    message: str
    hunks: dict[bytes, set[Hunk]]


def files_at(folder: Path, revision: str) -> dict[str, bytes]:
    """The files that a folder of some git work tree had at a revision, by their paths within it."""
    if not (top := next((one for one in (folder, *folder.parents) if (one / ".git").exists()), None)):
        raise PatchstackError(f"{folder} is not in a git repository", "Leave out the revision.")
    with closing(Objects(top / ".git", top)) as objects:
        if not (commit := objects.resolve(revision)):
            raise PatchstackError(f"{top} has no commit {revision!r}", "Name one that `git log` shows there.")
        prefix = "".join(f"{part}/" for part in folder.relative_to(top).parts)
        inside = {path: entry for path, entry in objects.tree(commit).items() if path.startswith(prefix)}
        return {path[len(prefix) :]: objects.read(one.blob) for path, one in inside.items() if one.mode != GITLINK}


def _hunk(text: bytes) -> Hunk:
    rows = [row for row in text.split(b"\n") if row[1:].strip()]
    removed, added = (tuple(row[1:].strip() for row in rows if row.startswith(sign)) for sign in (b"-", b"+"))
    return removed, added


def has_own_changes(repo: Repo, merge: str) -> bool:
    """Whether a merge commit holds lines that come from none of its parents."""
    return bool(repo.run("diff-tree", "--cc", "--no-commit-id", merge))


def with_sequel(repo: Repo, commit: str, tip: str, paths: Collection[str]) -> list[Logged]:
    """The commit, then the later ones up to `tip` that change these paths, oldest first."""
    own = _logged(repo, ["-1", "-m", "--first-parent", commit], [])[0]
    return [own, *(_logged(repo, [f"{commit}..{tip}"], paths) if paths else [])]


def _logged(repo: Repo, revisions: Collection[str], paths: Collection[str]) -> list[Logged]:
    options = ("--reverse", "--topo-order", "-p", "-U0", "--no-renames", "--format=%x00%H%x00%B%x00")
    output = repo.run("--literal-pathspecs", "log", *options, *revisions, "--", *paths)
    fields = re.split(rb"\0([0-9a-f]{40,64})\0([^\0]*)\0", output)[1:]
    commits = []
    for commit, message, diff in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        hunks = {}
        for file in diff.split(b"\ndiff --git ")[1:]:
            header, *texts = re.split(rb"\n@@ .*", file)
            if b"/dev/null" not in header:
                hunks[header.partition(b"\n")[0]] = set(map(_hunk, texts)) - {((), ())}
        commits.append(Logged(commit.decode(), message.decode(errors="replace"), hunks))
    return commits


def first_bad(
    repo: Repo, good: str | None, bad: str, paths: Collection[str], is_bad: Callable[[str], bool]
) -> str | None:
    """Bisect for the commit that turned `good` into `bad`, along first parents and then into a merged branch.

    Without a usable `good`, the search starts before the last change of `paths` that leaves a good commit.
    """
    start = good and repo.merge_base(good, bad)
    if not start or is_bad(start):
        listed = repo.text("--literal-pathspecs", "rev-list", "--first-parent", bad, "--", *paths).split()
        before = filter(None, (repo.resolve(f"{commit}^") for commit in listed))
        if not (start := next((commit for commit in before if not is_bad(commit)), None)):
            return None
    while True:
        line = repo.text("rev-list", "--first-parent", "--reverse", f"{start}..{bad}").split()
        bad = line[bisect_left(line, True, hi=len(line) - 1, key=is_bad)]
        branch = repo.resolve(f"{bad}^2")
        start = branch and repo.merge_base(f"{bad}^", branch)
        if not branch or not start or not is_bad(branch) or is_bad(start):
            return bad
        bad = branch
