"""Describing a release, or a commit between releases, by its commit id and its sdist's SHA-256."""

import re

from packaging.version import InvalidVersion, Version

from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack import manifest
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream.sources import Sources


def tag_version(tag: str) -> Version | None:
    """The version in a tag such as v2.3.1, release-2.3 or REL_15_2."""
    try:
        return Version(re.sub(r"^\D*", "", tag).replace("_", "."))
    except InvalidVersion:
        return None


def describe(stack: Stack, sources: Sources, ref: str) -> Pin:
    """The pin for a tag, branch or commit of upstream: one that the stack has, a release, or a snapshot."""
    mirror = sources.mirror
    commit = mirror.resolve(ref)
    tags = mirror.tags()
    named = next((tag for tag in (ref.removeprefix("refs/tags/"), f"v{ref}") if tags.get(tag) == commit), "")
    version = tag_version(named)
    if not version:
        if same := [pin for pin in stack.manifest.pins if pin.commit == commit]:
            return same[-1]
        version = max(filter(None, (tag_version(tag) for tag, at in tags.items() if at == commit)), default=None)
    if not version:
        behind = [tag_version(tag) for tag in mirror.repo.text("tag", "--merged", commit).split()]
        behind += [
            p.order
            for p in stack.manifest.pins
            if mirror.repo.resolve(p.commit) and mirror.repo.is_ancestor(p.commit, commit)
        ]
        release = max(filter(None, behind), default=Version("0")).public
        return Pin(f"{release}+git.{mirror.repo.text('rev-list', '--count', commit)}.g{commit[:9]}", commit)
    if known := stack.manifest.find(str(version)):
        if known.commit != commit:
            raise PatchstackError(
                f"{known.version} is pinned to {known.commit[:12]}, but {ref} is now {commit[:12]}",
                "Find out why upstream moved the tag. To accept that, edit the pin in stack.toml.",
            )
        return known
    return Pin(str(version), commit, _sdist_digest(stack.manifest.upstream.pypi, version))


def _sdist_digest(project: str | None, version: Version) -> str | None:
    if not project:
        return None
    from patchstack.upstream import index

    if not (package := index.sdists(project).get(version)):
        log.warning("warning: %s %s has no sdist on the index, so the pin comes from git", project, version)
        return None
    return index.download(package, package.digests.get("sha256")).name.removesuffix(".tar.gz")


def with_pin(stack: Stack, pin: Pin) -> Stack:
    """The stack with this pin among its pins. The first pin becomes the base."""
    if pin in stack.manifest.pins:
        return stack
    base = "" if stack.manifest.pins else pin.version
    return stack.edited({manifest.FILE: manifest.edit(stack.files[manifest.FILE], add_pin=pin, base=base)})
