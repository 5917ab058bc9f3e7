"""A pin's sdist: verified, cached, and read as files without unpacking it on disk."""

import hashlib
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from patchstack import limits, storage
from patchstack.errors import PatchstackError
from patchstack.git.objects import SYMLINK, parents
from patchstack.stack.guards import check_link, check_path
from patchstack.stack.manifest import Pin


def cached(pin: Pin) -> Path | None:
    """The cache's copy of the sdist, if it still has the pin's checksum."""
    path = storage.cache_dir("sdists") / f"{pin.sha256}.tar.gz"
    return path if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == pin.sha256 else None


def fetch(project: str, pin: Pin) -> Path:
    """The verified sdist. A cached copy takes no network."""
    if path := cached(pin):
        return path
    from patchstack.upstream import index

    if not (package := index.sdists(project).get(pin.order)):
        raise PatchstackError(
            f"the index has no sdist of {project} {pin.version}", "Check PIP_INDEX_URL, or pass --source git."
        )
    return index.download(package, pin.sha256)


def files(archive: Path, where: str) -> Iterator[tuple[str, str, bytes]]:
    """Each file below the archive's one top folder, as (path, git mode, content)."""
    hint = "Take upstream from git instead: --source git"
    try:
        with tarfile.open(archive) as tar:
            for path, member in _checked(tar, where, hint).items():
                if member.issym():
                    yield path, SYMLINK, member.linkname.encode("utf-8", "surrogateescape")
                elif content := tar.extractfile(member):
                    yield path, "100755" if member.mode & 0o100 else "100644", content.read()
    except (tarfile.TarError, EOFError, KeyError, zlib.error) as error:
        raise PatchstackError(f"{where} is not a readable archive: {error}", hint) from None


def _checked(tar: tarfile.TarFile, where: str, hint: str) -> dict[str, tarfile.TarInfo]:
    members: dict[str, tarfile.TarInfo] = {}
    tops, size = set(), 0
    for count, member in enumerate(tar, 1):
        check_path(member.name, where)
        if member.islnk():
            check_path(member.linkname, where)
        size += tar.getmember(member.linkname).size if member.islnk() else member.size
        if size > limits.UNPACKED_BYTES or count > limits.ARCHIVE_MEMBERS:
            raise PatchstackError(
                f"{where} passes the limit of {limits.UNPACKED_BYTES // limits.MIB:,} MiB unpacked"
                f" or {limits.ARCHIVE_MEMBERS:,} members",
                hint,
            )
        if member.isdir():
            continue
        top, _, path = posixpath.normpath(member.name).partition("/")
        tops.add(top)
        if len(tops) > 1 or not path or member.isdev():
            raise PatchstackError(f"{where}: {member.name!r} is not a file below the archive's one top folder", hint)
        if member.issym():
            check_link(path, member.linkname, where)
        members[path] = member
    for path in members:
        if any(folder in members for folder in parents(path)):
            raise PatchstackError(f"{where}: {path!r} lies behind a link or a file", hint)
    return members
