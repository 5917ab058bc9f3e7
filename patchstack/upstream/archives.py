"""Reading an sdist or a release tarball as files, without unpacking it on disk."""

import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from patchstack import limits
from patchstack.errors import PatchstackError
from patchstack.git.objects import SYMLINK, parents
from patchstack.stack.guards import check_link, check_path

SUFFIXES = (".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar")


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
    except (tarfile.TarError, EOFError, KeyError, zlib.error, lzma.LZMAError) as error:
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
