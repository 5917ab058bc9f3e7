"""Questions about upstream's past: which files moved, and which commit broke something."""

import os
from bisect import bisect_left
from collections.abc import Callable, Collection

from patchstack.git.branches import merge_base
from patchstack.git.objects import Objects, Tree, difference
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


def first_bad(
    repo: Repo, good: str | None, bad: str, paths: Collection[str], is_bad: Callable[[str], bool]
) -> str | None:
    """Bisect for the commit that turned `good` into `bad`, along first parents and then into a merged branch.

    Without a usable `good`, the search starts before the last change of `paths` that leaves a good commit.
    """
    start = good and merge_base(repo, good, bad)
    if not start or is_bad(start):
        listed = repo.text("--literal-pathspecs", "rev-list", "--first-parent", bad, "--", *paths).split()
        before = filter(None, (repo.resolve(f"{commit}^") for commit in listed))
        if not (start := next((commit for commit in before if not is_bad(commit)), None)):
            return None
    while True:
        line = repo.text("rev-list", "--first-parent", "--reverse", f"{start}..{bad}").split()
        bad = line[bisect_left(line, True, hi=len(line) - 1, key=is_bad)]
        branch = repo.resolve(f"{bad}^2")
        start = branch and merge_base(repo, f"{bad}^", branch)
        if not branch or not start or not is_bad(branch) or is_bad(start):
            return bad
        bad = branch
