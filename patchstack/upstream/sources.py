"""Where each pin's unpatched tree comes from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from patchstack.errors import PatchstackError
from patchstack.git.objects import Objects, Tree
from patchstack.stack.mail import Meta
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream import sdist
from patchstack.upstream.mirror import Mirror, absolute


@dataclass(frozen=True)
class Choice:
    """The user's --source and --git."""

    source: str | None = None
    git: str | None = None


@dataclass(frozen=True)
class Base:
    """A pin's unpatched tree. `commit` is upstream's own, or a root commit made from the sdist."""

    commit: str
    tree: Tree
    source: str


class Sources:
    def __init__(self, objects: Objects, stack: Stack, choice: Choice) -> None:
        if choice.git and choice.source == "sdist":
            raise PatchstackError("--git takes upstream from git, but --source asks for the sdist", "Drop one of them.")
        self.objects = objects
        self.upstream = stack.manifest.upstream
        self.url = absolute(choice.git, Path.cwd()) if choice.git else absolute(self.upstream.git, stack.root.parent)
        self.choice = Choice("git", self.url) if choice.git else choice
        self._bases: dict[tuple[str, str], Base] = {}

    @cached_property
    def mirror(self) -> Mirror:
        """Upstream's git history, whose objects the scratch repository can then read."""
        mirror = Mirror(self.url)
        self.objects.borrow(mirror.repo)
        return mirror

    def base(self, pin: Pin) -> Base:
        key = pin.version, pin.commit
        if key not in self._bases:
            self._bases[key] = self._load(pin)
        return self._bases[key]

    def _load(self, pin: Pin) -> Base:
        project = self.upstream.pypi
        if project and pin.sha256 and self.choice.source != "git":
            name = f"{project} {pin.version}"
            files = sdist.files(sdist.fetch(project, pin), f"the sdist of {name}")
            commit = self.objects.commit_files(files, Meta(f"{name}\n\nFrom the sdist with SHA-256 {pin.sha256}.\n"))
            return Base(commit, self.objects.tree(commit), "sdist")
        if self.choice.source == "sdist":
            raise PatchstackError(f"the pin {pin.version} has no sdist", "Leave out --source, or pass --source git.")
        self.mirror.require(pin.commit)
        return Base(pin.commit, self.objects.tree(pin.commit), "git")
