"""Branches that patchstack writes into other repositories, without ever writing over anyone else's commit.

Beside each branch lies a mark, a ref under refs/patchstack/, which names the commit that patchstack last gave it.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from patchstack.git.checkout import Checkout
from patchstack.git.objects import Objects
from patchstack.git.repo import GitError, Repo

HEADS = "refs/heads/"
MARKS = "refs/patchstack/"
_FETCHED = "refs/fetched/"


@dataclass(frozen=True)
class Tip:
    """Where a branch and its mark are. None where there is no such ref."""

    head: str | None = None
    mark: str | None = None

    @property
    def foreign(self) -> bool:
        """Whether someone else has made or moved the branch."""
        return self.head is not None and self.head != self.mark


def _tips(repo: Repo, prefix: str, heads: str, marks: str) -> dict[str, Tip]:
    rows = repo.text("for-each-ref", "--format=%(refname) %(objectname)", heads + prefix, marks + prefix)
    refs = dict(row.rsplit(" ", 1) for row in rows.splitlines())
    names = sorted({ref.removeprefix(heads).removeprefix(marks) for ref in refs})
    return {name: Tip(refs.get(heads + name), refs.get(marks + name)) for name in names}


class Local:
    """A repository on this machine. Only refs change in it: no file of a checkout does."""

    def __init__(self, repo: Repo) -> None:
        self.repo = repo

    @classmethod
    def at(cls, folder: Path) -> "Local | None":
        if (folder / ".git").exists():
            return cls(Checkout(folder))
        return cls(Repo(folder)) if (folder / "HEAD").is_file() and (folder / "objects").is_dir() else None

    @classmethod
    def create(cls, folder: Path, objects: Objects, commit: str) -> "Local":
        """A checkout of `commit`, on no branch."""
        repo = Repo.create(folder, bare=False, object_format=objects.object_format())
        repo.run("config", "core.autocrlf", "false")
        objects.send([commit], repo)
        repo.run("checkout", "--quiet", "--detach", commit)
        return cls(repo)

    def tips(self, prefix: str) -> dict[str, Tip]:
        return _tips(self.repo, prefix, HEADS, MARKS)

    def checked_out(self) -> set[str]:
        """The branches that a work tree is on."""
        form = "--format=%(if)%(worktreepath)%(then)%(refname:strip=2)%(end)"
        return set(self.repo.text("for-each-ref", form, HEADS).split())

    def operation(self) -> str | None:
        return self.repo.operation() if isinstance(self.repo, Checkout) else None

    def move(self, objects: Objects, base: str, moves: Mapping[str, tuple[Tip, str | None]]) -> None:
        """Set branches that stand on `base`, or delete them where None: all or none, and only from the given tips."""
        if commits := [commit for _, commit in moves.values() if commit]:
            objects.send([*commits, *([f"^{base}"] if self.repo.resolve(base) else [])], self.repo)
        absent = "0" * len(base)
        lines = [
            f"update {folder}{name} {commit or absent} {old or absent}"
            for name, (tip, commit) in moves.items()
            for folder, old in ((HEADS, tip.head), (MARKS, tip.mark))
        ]
        self.repo.run("update-ref", "--stdin", stdin=os.fsencode("\n".join(["start", *lines, "commit", ""])))


class Remote:
    """A repository elsewhere. `env` holds what git needs to be let in."""

    def __init__(self, objects: Objects, url: str, env: Mapping[str, str]) -> None:
        self.objects, self.url, self.env = objects, url, env

    def fetch(self, prefix: str) -> dict[str, Tip]:
        heads, marks = f"{_FETCHED}heads/", f"{_FETCHED}marks/"
        specs = f"+{HEADS}{prefix}*:{heads}{prefix}*", f"+{MARKS}{prefix}*:{marks}{prefix}*"
        try:
            self.objects.fetch(self.url, *specs, env=self.env)
        except GitError as error:
            if not error.other_format or self.objects.tips:
                raise
            self.objects.use_format(error.other_format)
            self.objects.fetch(self.url, *specs, env=self.env)
        return _tips(self.objects, prefix, heads, marks)

    def push(self, name: str, old: Tip, new: Tip) -> None:
        """Move a branch and its mark together, unless the branch has moved since it was seen at `old`."""
        options = "--quiet", "--atomic", "--no-follow-tags", "--no-signed", "--recurse-submodules=no"
        lease = f"--force-with-lease={HEADS}{name}:{old.head or ''}"
        specs = f"{new.head}:{HEADS}{name}", f"+{new.mark}:{MARKS}{name}"
        self.objects.run("push", *options, lease, "--", self.url, *specs, env=self.env, remote=True)
