"""Pins from whichever source is at hand, for commands that work on upstream's branch rather than on a pin."""

from collections.abc import Iterator
from contextlib import contextmanager

from patchstack.errors import PatchstackError
from patchstack.git.objects import Objects, scratch
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream import sdist
from patchstack.upstream.mirror import Mirror
from patchstack.upstream.sources import Base, Choice, Sources


class NotAtHand(PatchstackError):
    """A pin's source is not cached, and cannot be fetched now."""


class _LastFetched(Mirror):
    def update(self) -> None:
        pass


class AtHand(Sources):
    """A pin's cached sdist, else its commit if the mirror has it, else its usual source unless `offline`.

    So `git` may name a repository that lacks the pinned commits.
    """

    def __init__(self, objects: Objects, stack: Stack, git: str | None, offline: bool = False) -> None:
        super().__init__(objects, stack, Choice(git=git))
        self.choice = Choice()
        self.offline = offline

    def cached_tags(self) -> dict[str, str]:
        """Upstream's tags as they were at the last fetch."""
        return _LastFetched(self.mirror.url).tags()

    def _load(self, pin: Pin) -> Base:
        if sdist.cached(pin):
            return super()._load(pin)
        if self.mirror.repo.resolve(pin.commit):
            return Base(pin.commit, self.objects.tree(pin.commit), "git")
        if self.offline:
            raise NotAtHand(f"the source of {pin.version} is not cached", "Run the command again without --offline.")
        try:
            return super()._load(pin)
        except PatchstackError as error:
            raise NotAtHand(error.problem, error.hint) from None


@contextmanager
def at_hand(stack: Stack, git: str | None, offline: bool = False) -> Iterator[AtHand]:
    """Sources in a scratch repository that is removed afterwards."""
    with scratch() as objects:
        yield AtHand(objects, stack, git, offline)
