"""What the fake knows, and what people do on GitHub's pages."""

import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from support import commit, git

MAINTAINER = {f"GIT_{role}_NAME": "Maintainer" for role in ("AUTHOR", "COMMITTER")}


@dataclass
class Token:
    """`login` is None for the token of an Actions job. Only classic tokens have `scopes`."""

    login: str | None
    scopes: tuple[str, ...] | None = ("public_repo", "workflow")


@dataclass(eq=False)
class Repository:
    name: str
    path: Path
    url: str
    parent: "Repository | None" = None
    organization: bool = False
    writers: set = field(default_factory=set)
    items: list = field(default_factory=list)  # Issues and pull requests share their numbers.
    has_issues: bool = True

    @property
    def owner(self):
        return self.name.partition("/")[0]

    @property
    def pulls(self):
        return [item for item in self.items if isinstance(item, Pull)]

    @property
    def issues(self):
        return [item for item in self.items if not isinstance(item, Pull)]

    def tip(self, branch="main"):
        """Read from the files: a page of pull requests asks two hundred times."""
        loose, packs = self.path / "refs/heads" / branch, self.path / "packed-refs"
        if loose.is_file():
            return loose.read_text().strip()
        packed = re.search(rf"(?m)^(\w+) refs/heads/{re.escape(branch)}$", packs.read_text() if packs.exists() else "")
        return packed and packed[1]

    def commit(self, files, message="Change", branch="main", start=None, tag=None):
        """A maintainer's commit on `branch`, which begins at `start` if it is new."""
        with tempfile.TemporaryDirectory() as folder:
            git(folder, "clone", "-q", "--shared", "-b", start or branch, self.path, ".")
            made = commit(Path(folder), files, message, **MAINTAINER)
            git(folder, "push", "-q", "origin", f"HEAD:refs/heads/{branch}")
        if tag:
            git(self.path, "tag", tag, made)
        return made

    def add_issue(self, title, body="", author="someone"):
        self.items.append(Issue(self, len(self.items) + 1, title, body, author))
        return self.items[-1]

    def add_pull(self, fork, branch, title="A change", body="", author=None, base="main"):
        number = len(self.items) + 1
        self.items.append(Pull(self, number, title, body, author or fork.owner, fork=fork, branch=branch, base=base))
        return self.items[-1]


@dataclass(eq=False)
class Issue:
    repo: Repository
    number: int
    title: str
    body: str | None
    author: str
    state: str = "open"


@dataclass(eq=False, kw_only=True)
class Pull(Issue):
    fork: Repository
    branch: str
    base: str
    maintainer_can_modify: bool = False
    fork_deleted: bool = False
    merged: str | None = None
    last_head: str | None = None
    reviews: list = field(default_factory=list)  # of (login, state)
    checks: dict = field(default_factory=dict)  # from name to conclusion, or to None while it runs
    statuses: dict = field(default_factory=dict)  # from context to state

    @property
    def head(self):
        return self.last_head or self.fork.tip(self.branch)

    def close(self):
        self.last_head, self.state = self.head, "closed"

    def files(self):
        """Each path that it changes, with the hunks against the commit that it branched from."""
        shared = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": str(self.fork.path / "objects")}
        diffs = git(self.repo.path, "diff", "--no-renames", f"{self.base}...{self.head}", **shared)
        parts = re.findall(r"(?ms)^diff --git a/(\S+).*?(?:^(@@.*?))?(?=^diff --git |\Z)", diffs)
        return [(path, hunks.removesuffix("\n")) for path, hunks in parts]

    def merged_tree(self):
        """The tree that merging would give, or None if it conflicts."""
        git(self.repo.path, "fetch", "-q", self.fork.path, f"+{self.head}:refs/pull/{self.number}/head")
        tree, *conflicts = git(self.repo.path, "merge-tree", "--write-tree", self.base, self.head, check=False).split()
        return None if conflicts else tree

    def squash(self):
        """Merge as one new commit, whose id is not the pull request's."""
        tree, message = self.merged_tree(), f"{self.title} (#{self.number})"
        assert tree, "the pull request conflicts"
        self.merged = git(self.repo.path, "commit-tree", tree, "-p", self.base, "-m", message, **MAINTAINER)
        git(self.repo.path, "update-ref", f"refs/heads/{self.base}", self.merged)
        self.close()
        return self.merged
