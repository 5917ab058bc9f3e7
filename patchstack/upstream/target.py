"""Where a rebase goes, and how pins are found in a git repository that need not be the one they were made from."""

import re
from contextlib import suppress

import msgspec
from packaging.version import Version

from patchstack.errors import PatchstackError
from patchstack.git.objects import Objects
from patchstack.stack.guards import check_argument
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream.pins import describe, tag_version
from patchstack.upstream.sources import Base, Choice, Sources


class History(Sources):
    """Sources that take a pin from its sdist, or else from its tag, where the repository lacks its commit."""

    def __init__(self, objects: Objects, stack: Stack, git: str | None) -> None:
        super().__init__(objects, stack, Choice(git=git))
        self._sdists = Sources(objects, stack, Choice())
        self._found: dict[Version, Base] = {}
        self._descends: dict[tuple[str, str], bool] = {}

    def base(self, pin: Pin) -> Base:
        if pin.order not in self._found:
            self._found[pin.order] = self._find(pin)
        return self._found[pin.order]

    def _find(self, pin: Pin) -> Base:
        has_sdist = self.upstream.pypi and pin.sha256
        if has_sdist and not self.choice.git:
            return self._sdists.base(pin)
        commit = self.commit(pin)
        if has_sdist and commit != pin.commit:
            try:
                return self._sdists.base(pin)
            except PatchstackError:
                if not commit:
                    raise
        return Base(commit, self.objects.tree(commit), "git") if commit else super().base(pin)

    def commit(self, pin: Pin) -> str | None:
        """The pin's place in the repository's history."""
        if self.mirror.repo.resolve(pin.commit):
            return pin.commit
        tags = self.mirror.tags()
        if self.mirror.repo.resolve(pin.commit):
            return pin.commit
        return next((commit for tag, commit in tags.items() if tag_version(tag) == pin.order), None)

    def descends(self, pin: Pin, ancestor: Pin) -> bool:
        """Whether `pin` is known to have all the commits of `ancestor`."""
        key = pin.commit, ancestor.commit
        if key not in self._descends:
            new, old = self.commit(pin), self.commit(ancestor)
            self._descends[key] = bool(new and old and self.mirror.repo.is_ancestor(old, new))
        return self._descends[key]


def find(stack: Stack, history: History, ref: str | None) -> Pin:
    """The pin for --onto. One that the stack has takes no git; a new snapshot is marked as rolling."""
    manifest = stack.manifest
    base = manifest.base_pin
    ref = check_argument(manifest.upstream.branch if ref is None else ref.strip(), "ref")
    if ref != manifest.upstream.branch:
        with suppress(PatchstackError):
            return manifest.pin(ref)
    commit = history.mirror.resolve(ref)
    if same := [pin for pin in manifest.pins if history.commit(pin) == commit]:
        tagged = tag_version(ref) and not re.fullmatch("[0-9a-f]{7,40}", ref) and ref in history.mirror.tags()
        if not tagged or tag_version(ref) in [pin.order for pin in same]:
            return same[-1]
    pin = describe(stack, history, ref)
    if pin in manifest.pins or not pin.snapshot:
        return pin
    version, newest = pin.version, manifest.pins[-1].order
    if pin.order < newest and not history.descends(base, pin):
        # Releases may be cut on branches of their own. Upstream's main still comes after them.
        version = f"{newest.public}+{pin.order.local}"
    return msgspec.structs.replace(pin, version=version, rolling=True)
