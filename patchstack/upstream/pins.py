"""Making pins: for a release, by its tag, its sdist or its tarball, and for a commit between releases."""

import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from packaging.version import InvalidVersion, Version

from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack import manifest, versions
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream import archives, downloads
from patchstack.upstream.mirror import absolute
from patchstack.upstream.sources import Sources


def check_version(text: str) -> str:
    try:
        return versions.normal(text)
    except InvalidVersion:
        raise PatchstackError(
            f"{text!r} is not a version", "Give --as numbers with dots, such as 2.1, 2.1rc1, 3.3a or 9.6p1."
        ) from None


def _tag_named(sources: Sources, ref: str) -> str | None:
    """The tag that `ref` means: itself, or the tag of that version."""
    tags = sources.mirror.tags()
    if tag := next((tag for tag in (ref.removeprefix("refs/tags/"), f"v{ref}") if tag in tags), None):
        return tag
    if re.match(r"v?\d+\.", ref) and not sources.mirror.repo.resolve(ref) and (version := sources.version_of(ref)):
        return sources.releases().get(versions.order(version))
    return None


def describe(stack: Stack, sources: Sources, ref: str, version: str | None = None) -> Pin:
    """The pin for a tag, branch or commit of upstream: one that the stack has, a release, or a snapshot.

    `version` overrides the one that the tag's name gives.
    """
    tag = _tag_named(sources, ref)
    commit = sources.mirror.resolve(f"refs/tags/{tag}" if tag else ref)
    same = [pin for pin in stack.manifest.pins if pin.commit == commit]
    if not version and not (version := tag and sources.version_of(tag)):
        if same:
            return same[-1]
        tags = sources.mirror.tags()
        if not (here := [name for name in sources.releases().values() if tags[name] == commit]):
            if tag:
                log.warning("warning: %s holds no version, so it is pinned as a snapshot; --as gives it one", tag)
            return _snapshot(stack, sources, commit)
        tag, version = here[-1], sources.version_of(here[-1])
    assert version
    if known := stack.manifest.find(version):
        if known.commit in (None, commit):
            return known
        if known.tag and tag and known.tag != tag:
            raise PatchstackError(
                f"{tag} would be version {known.version}, which {known.tag} has already",
                f"Give it a version of its own: patchstack pin {tag} --as VERSION",
            )
        raise PatchstackError(
            f"{known.version} is pinned to {known.commit:.12}, but {ref} is now {commit:.12}",
            "Find out why upstream moved the tag. To accept that, edit the pin in stack.toml.",
        )
    if tag and (pinned := stack.manifest.find(tag)) and pinned.tag == tag:
        raise PatchstackError(
            f"{tag} is pinned already, as {pinned.version}", f"Drop that pin first: patchstack unpin {pinned.version}"
        )
    digest = None if sources.choice.source == "git" else _sdist_digest(sources, versions.order(version))
    # The tag is stored where the version alone would not lead back to it.
    plain = tag in (version, f"v{version}") and version == str(versions.order(version))
    return Pin(version if tag else str(versions.order(version)), commit, digest, tag=None if plain else tag)


def _snapshot(stack: Stack, sources: Sources, commit: str) -> Pin:
    """A pin whose version is that of the last release before the commit, then the commit's depth and id."""
    repo = sources.mirror.repo
    merged = repo.tags(merged_into=commit)
    behind = [sources.version_of(tag) or "0" for tag in sources.releases().values() if tag in merged]
    for pin in stack.manifest.pins:
        if pin.commit and repo.resolve(pin.commit) and repo.is_ancestor(pin.commit, commit):
            behind.append(pin.version)
    release = max(behind, key=versions.order, default="0").partition("+")[0]
    return Pin(f"{release}+git.{repo.depth(commit)}.g{commit[:9]}", commit)


def after_newest(stack: Stack, snapshot: Pin) -> Pin:
    """The snapshot, versioned to follow every pinned release: those may be cut on branches of their own."""
    newest = stack.manifest.pins[-1]
    if snapshot.order >= newest.order:
        return snapshot
    return msgspec.structs.replace(snapshot, version=f"{newest.version.partition('+')[0]}+{snapshot.order.local}")


def _sdist_digest(sources: Sources, version: Version) -> str | None:
    if not (project := sources.upstream.pypi):
        return None
    try:
        return downloads.digest_of(downloads.sdist(project, version, None))
    except downloads.NoSdist:
        log.warning("warning: %s %s has no sdist on the index, so the pin comes from git", project, version)
        return None


def of_sdist(stack: Stack, version: str) -> Pin:
    """A pin that stands on the release's sdist alone."""
    if not (project := stack.manifest.upstream.pypi):
        raise PatchstackError("the stack names no package on PyPI", "Set upstream.pypi in stack.toml.")
    if not (named := versions.from_tag(version, on_pypi=True)):
        raise PatchstackError(f"{version!r} is not a version", "Name the release as pip does: patchstack pin 1.2.0")
    wanted = versions.order(named)
    return stack.manifest.find(named) or Pin(
        str(wanted), None, downloads.digest_of(downloads.sdist(project, wanted, None))
    )


def of_tarball(stack: Stack, address: str, version: str | None, release: Pin | None = None) -> Pin:
    """A pin that stands on a tarball, given by URL or path. `release` is the pin of its tag, if it has one."""
    address = absolute(address, Path.cwd())
    name = urlsplit(address).path.rpartition("/")[2]
    stem = next((name.removesuffix(suffix) for suffix in archives.SUFFIXES if name.endswith(suffix)), name)
    stem = re.sub(r"[._-](orig|src|source)$", "", stem).replace("_", "-", 1 if stem.endswith(".orig") else 0)
    if not (version := version or (release.version if release else versions.from_tag(stem))):
        raise PatchstackError(f"there is no version in the name {name!r}", "Give it one with --as VERSION.")
    download = downloads.tarball(address, None)
    if not sum(1 for _ in archives.files(download, address)):
        raise PatchstackError(f"{address} holds no file", "Name a release's tarball.")
    digest = downloads.digest_of(download)
    if known := stack.manifest.find(version):
        if known.sha256 != digest:
            raise PatchstackError(
                f"{known.version} is pinned already, and not to this tarball",
                f"Pin it under another version with --as, or drop that pin first: patchstack unpin {known.version}",
            )
        return known
    if Path(address).is_relative_to(stack.project):  # so that it is found in every clone of the project
        address = f"./{Path(address).relative_to(stack.project)}"
    commit, tag = (release.commit, release.tag) if release else (None, None)
    return Pin(version, commit, digest, tag=tag, url=address)


def select(stack: Stack, sources: Sources, spec: str | None) -> Pin:
    """What --upstream names: one of the stack's pins, upstream's branch as it is now, or a commit by its full id.

    The last two give a snapshot that the stack need not have.
    """
    pins, branch, spec = stack.manifest.pins, stack.manifest.upstream.branch, spec and spec.strip()
    if not pins or spec is None:
        return stack.manifest.pin(spec)
    if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", spec) and all(pin.commit != spec for pin in pins):
        commit = sources.mirror.resolve(spec)
    elif spec in (branch, "main") and not stack.manifest.find(spec):
        try:
            commit = sources.mirror.resolve(branch)
        except PatchstackError as error:
            if sources.mirror.reached or not (snapshots := [pin for pin in pins if pin.snapshot]):
                raise
            log.warning("warning: %s\nTaking the pinned snapshot %s instead.", error.problem, snapshots[-1].version)
            return snapshots[-1]
    else:
        return _pinned(stack, sources, spec)
    if same := [pin for pin in pins if sources.commit(pin) == commit]:
        return same[-1]
    snapshot = _snapshot(stack, sources, commit)
    newest = sources.commit(pins[-1])
    is_older = newest and sources.mirror.repo.is_ancestor(commit, newest)
    return snapshot if is_older else after_newest(stack, snapshot)


def _pinned(stack: Stack, sources: Sources, spec: str) -> Pin:
    """A pin of the stack. One that does not store its tag is still found by it, if upstream confirms the commit."""
    try:
        return stack.manifest.pin(spec)
    except PatchstackError:
        if (version := sources.version_of(spec)) and (pin := stack.manifest.find(version)):
            with suppress(PatchstackError):
                if pin.commit and sources.mirror.tags().get(spec) == pin.commit:
                    return pin
        raise


def with_pin(stack: Stack, pin: Pin) -> Stack:
    """The stack with this pin among its pins. The first pin becomes the base."""
    if pin in stack.manifest.pins:
        return stack
    base = "" if stack.manifest.pins else pin.version
    return stack.edited({manifest.FILE: manifest.edit(stack.files[manifest.FILE], add_pin=pin, base=base)})
