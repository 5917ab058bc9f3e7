"""A cached copy of a git remote."""

import re
from pathlib import Path

from patchstack import storage
from patchstack.errors import PatchstackError
from patchstack.git.repo import GitError, Repo
from patchstack.progress import log
from patchstack.stack.guards import check_argument, check_url


def absolute(url: str, start: Path) -> str:
    """A URL as it is; a local path made absolute from `start`."""
    return url if re.match(r"[^/]+:", check_url(url)) else str((start / Path(url).expanduser()).resolve())


class NoSuchRef(PatchstackError):
    """The remote has answered, and has nothing of that name."""


class Mirror:
    def __init__(self, url: str, offline: bool = False) -> None:
        """An `offline` mirror answers from what was fetched before."""
        self.offline = offline
        self.url = absolute(url, Path.cwd())
        folder = storage.cache_dir("git") / storage.key_of(self.url)
        self.repo = Repo(folder)
        self.reached = False
        self._failure: PatchstackError | None = None
        with storage.locked(folder), storage.staging(folder) as stage:
            if not folder.exists():
                Repo.create(stage)
                stage.rename(folder)

    def _fetch(self, *refspecs: str) -> None:
        log.info("fetching %s", self.url)
        with storage.locked(self.repo.git_dir):
            self.repo.remove_stale_locks()
            try:
                self.repo.fetch(self.url, *refspecs)
            except GitError as error:
                if not error.other_format:
                    raise
                with storage.staging(self.repo.git_dir) as stage:
                    Repo.create(stage, object_format=error.other_format)
                    storage.swap(stage, self.repo.git_dir)
                self.repo.fetch(self.url, *refspecs)

    def update(self) -> None:
        """Fetch every branch and tag, once a run."""
        if self.reached or self.offline:
            return
        if self._failure:
            raise self._failure
        try:
            self._fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        except GitError as error:
            self._failure = PatchstackError(
                f"cannot fetch {self.url}: {error.detail}", "Check the address and the network, or pass --git MIRROR."
            )
            raise self._failure from None
        self.reached = True

    def require(self, commit: str) -> None:
        """Make sure that the commit is here. If it is cached, that takes no network."""
        if self.repo.resolve(commit):
            return
        self.update()
        if not self.repo.resolve(commit):
            if self.offline:
                raise PatchstackError(f"the commit {commit} is not cached", "Run the command again without --offline.")
            try:
                self._fetch(commit)
            except GitError:
                raise PatchstackError(
                    f"{self.url} does not have the commit {commit}", "Check the pin, or pass --git with a full mirror."
                ) from None

    def tags(self) -> dict[str, str]:
        """The remote's tags as they are now, each with its commit."""
        self.update()
        return self.repo.tags()

    def resolve(self, ref: str) -> str:
        """The commit that a tag, branch or commit id names on the remote now."""
        check_argument(ref, "ref")
        self.update()
        if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", ref):
            self.require(ref)
        if commit := self.repo.resolve(ref) or self.repo.resolve(f"v{ref}"):
            return commit
        raise NoSuchRef(f"{self.url} has no tag, branch or commit {ref!r}", f"List them: git ls-remote {self.url}")

    def default_branch(self) -> str | None:
        try:
            return self.repo.default_branch_of(self.url)
        except GitError as error:
            raise PatchstackError(
                f"cannot reach {self.url}: {error.detail}", "Check the address, or name the branch with --branch."
            ) from None
