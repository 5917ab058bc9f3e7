"""The one way to get a pin's unpatched tree, and its place in upstream's history.

A pin names up to two copies of a release: an archive (an sdist or a tarball, by its SHA-256) and a commit. They are
preferred in this order, and the first that the pin names is taken:

    by default          archive, commit
    with --git URL      commit, archive
    --source sdist      archive
    --source git        commit, else the release's tag

So a tree that is handed to the user never depends on what could be reached that day. Commands that only compare with
upstream's history pass `any_copy`. They go on down the list when a copy cannot be had, and end with the release's tag.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.version import Version

from patchstack.errors import PatchstackError
from patchstack.git.objects import Objects, Tree, scratch
from patchstack.stack import versions
from patchstack.stack.mail import Meta
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream import archives, downloads
from patchstack.upstream.mirror import Mirror, absolute


@dataclass(frozen=True)
class Choice:
    """The user's --source and --git, and the Python whose own pip.conf says where sdists come from."""

    source: str | None = None
    git: str | None = None
    python: Path | str | None = None


@dataclass(frozen=True)
class Base:
    """A pin's unpatched tree. `commit` is upstream's own, or a root commit made from the archive."""

    commit: str
    tree: Tree
    source: str


_Way = Callable[[Pin], Base]


class NotAtHand(PatchstackError):
    """No copy of a pin is cached, and none can be fetched now."""


class Sources:
    def __init__(
        self, objects: Objects, stack: Stack, choice: Choice, *, any_copy: bool = False, offline: bool = False
    ) -> None:
        if choice.git and choice.source == "sdist":
            raise PatchstackError("--git takes upstream from git, but --source asks for the sdist", "Drop one of them.")
        self.objects = objects
        if any(pin.commit and len(pin.commit) == 64 for pin in stack.manifest.pins):
            objects.use_format("sha256")
        self.upstream = stack.manifest.upstream
        self.project = stack.project
        self.url = absolute(choice.git, Path.cwd()) if choice.git else absolute(self.upstream.git, stack.project)
        self.choice = Choice(choice.source, choice.git and self.url, choice.python)
        self.any_copy, self.offline = any_copy, offline
        self._pins = stack.manifest.pins
        self._bases: dict[tuple[str, str | None], Base] = {}
        self._descends: dict[tuple[str, str], bool] = {}

    @cached_property
    def mirror(self) -> Mirror:
        """Upstream's git history, whose objects the scratch repository can then read."""
        mirror = Mirror(self.url, self.offline)
        self.objects.borrow(mirror.repo)
        return mirror

    def base(self, pin: Pin) -> Base:
        key = pin.version, pin.commit
        if key not in self._bases:
            self._bases[key] = self._first_copy(pin)
        return self._bases[key]

    def _ways(self, pin: Pin) -> list[_Way]:
        archive: list[_Way] = [self._from_archive] if pin.sha256 and (pin.url or self.upstream.pypi) else []
        commit: list[_Way] = [self._from_commit] if pin.commit else []
        if self.choice.source == "sdist":
            ways = archive
        elif self.choice.source == "git":
            ways = commit or [self._from_tag]
        else:
            ways = commit + archive if self.choice.git else archive + commit
        if not ways:
            raise PatchstackError(
                f"the pin {pin.version} has no sdist",
                "Leave out --source, or pass --source git." if commit else "Set upstream.pypi or the pin's `url`.",
            )
        return [*ways, self._from_tag] if self.any_copy else ways[:1]

    def _first_copy(self, pin: Pin) -> Base:
        errors = []
        for way in self._ways(pin):
            try:
                return way(pin)
            except PatchstackError as error:
                errors.append(error)
        raise NotAtHand(errors[0].problem, errors[0].hint) if self.any_copy else errors[0]

    def _require_network(self, pin: Pin) -> None:
        if self.offline:
            raise NotAtHand(f"the source of {pin.version} is not cached", "Run the command again without --offline.")

    def _from_archive(self, pin: Pin) -> Base:
        if not (path := downloads.cached(pin)):
            self._require_network(pin)
            if pin.url:
                path = downloads.tarball(absolute(pin.url, self.project), pin.sha256)
            else:
                path = downloads.sdist(self.upstream.pypi or "", pin.order, pin.sha256, self.choice.python)
        # The message is part of the commit's id, so it holds nothing that differs between machines.
        kind, name = "tarball" if pin.url else "sdist", f"{self.upstream.pypi or self.upstream.name} {pin.version}"
        message = f"{name}\n\nFrom the {kind} with SHA-256 {pin.sha256}.\n"
        commit = self.objects.commit_files(archives.files(path, f"the {kind} of {name}"), Meta(message))
        return Base(commit, self.objects.tree(commit), kind)

    def _from_commit(self, pin: Pin) -> Base:
        assert pin.commit
        if self.offline and not self.mirror.repo.resolve(pin.commit):
            self._require_network(pin)
        self.mirror.require(pin.commit)
        return Base(pin.commit, self.objects.tree(pin.commit), "git")

    def _from_tag(self, pin: Pin) -> Base:
        if not (commit := self.commit(pin)):
            raise PatchstackError(
                f"the pin {pin.version} names no commit, and {self.url} has no tag for it", "Leave out --source."
            )
        return Base(commit, self.objects.tree(commit), "git")

    def commit(self, pin: Pin) -> str | None:
        """The pin's place in the repository's history: its commit or, where that is missing, its tag's."""
        if pin.commit and self.mirror.repo.resolve(pin.commit):
            return pin.commit
        tags = self.mirror.tags()
        if pin.commit and self.mirror.repo.resolve(pin.commit):
            return pin.commit
        return tags.get(pin.tag or "") or tags.get(self.releases().get(pin.order, ""))

    def descends(self, pin: Pin, ancestor: Pin) -> bool:
        """Whether `pin` is known to have all the commits of `ancestor`."""
        key = pin.version, ancestor.version
        if key not in self._descends:
            new, old = self.commit(pin), self.commit(ancestor)
            self._descends[key] = bool(new and old and self.mirror.repo.is_ancestor(old, new))
        return self._descends[key]

    def version_of(self, tag: str) -> str | None:
        """The version that one of upstream's tags stands for."""
        if pinned := [pin for pin in self._pins if pin.tag == tag]:
            return pinned[-1].version
        return versions.from_tag(tag, on_pypi=bool(self.upstream.pypi))

    def releases(self) -> dict[Version, str]:
        """Upstream's tags by version, oldest first and prereleases too, but for those of another product."""
        products = {versions.product(pin.tag) for pin in self._pins if pin.tag}
        tags = (tag for tag in self.mirror.tags() if not products or versions.product(tag) in {"", *products})
        found = {versions.order(version): tag for tag in tags if (version := self.version_of(tag))}
        return dict(sorted(found.items()))

    def cached_tags(self) -> dict[str, str]:
        """Upstream's tags as they were at the last fetch."""
        return Mirror(self.url, offline=True).tags()


@contextmanager
def at_hand(stack: Stack, git: str | None, offline: bool = False) -> Iterator[Sources]:
    """Sources that take any copy of a pin, in a scratch repository that is removed afterwards."""
    with scratch() as objects:
        yield Sources(objects, stack, Choice(git=git), any_copy=True, offline=offline)
