"""Patches from files: format-patch output, an mbox, plain diffs, or a quilt folder."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from patchstack import limits
from patchstack.commands.importing.incoming import Incoming
from patchstack.errors import PatchstackError
from patchstack.git import mailbox
from patchstack.git.repo import GitError, Repo
from patchstack.stack import mail, series

_SUFFIXES = (".patch", ".diff")


def _read(path: Path) -> bytes:
    """A pipe has no size to ask for, so this reads one byte past the limit."""
    with path.open("rb") as file:
        data = file.read(limits.PATCH_BYTES + 1)
    if len(data) > limits.PATCH_BYTES:
        raise PatchstackError(
            f"{path} is too large; the limit for a patch is {limits.PATCH_BYTES // limits.MIB} MiB, as for an mbox",
            "Nothing was imported. Give the patches as files of their own, and keep large files out of the stack.",
        )
    return data


def _listed(listing: Path) -> Iterator[tuple[Path, series.Listed]]:
    for entry in series.parse(_read(listing), str(listing)):
        file = listing.parent / entry.path
        if not file.is_file() or not file.resolve().is_relative_to(listing.parent.resolve()):
            raise PatchstackError(
                f"{listing}:{entry.line}: there is no file {entry.path} in {listing.parent}",
                "Restore the file or remove the line.",
            )
        yield file, entry


def _listing(path: Path) -> Path | None:
    """The quilt series that `path` is, or that it holds."""
    if path.name == "series" and path.is_file():
        return path
    return next(
        (p for p in (path / "series", path / "patches/series", path / "debian/patches/series") if p.is_file()), None
    )


def _files(path: Path) -> Iterator[tuple[Path, series.Listed | None]]:
    """The patch files that `path` stands for, each with its line in a series."""
    if listing := _listing(path):
        yield from _listed(listing)
    elif path.is_dir():
        if not (files := sorted(file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES)):
            raise PatchstackError(f"{path} holds no series file and no *.patch", "Name the patch files.")
        yield from ((file, None) for file in files)
    else:
        yield Path("/dev/stdin") if str(path) == "-" else path, None


def _is_cover_letter(data: bytes) -> bool:
    return bool(re.search(rb"(?m)^Subject: \[[^\]]*\b0+/\d+\]", re.split(rb"\r?\n\r?\n", data, maxsplit=1)[0]))


def _patches(repo: Repo, file: Path, entry: series.Listed | None) -> Iterator[Incoming]:
    pieces = mailbox.split(repo, _read(file).removeprefix(b"\xef\xbb\xbf"))
    for number, piece in enumerate(pieces, 1):
        if _is_cover_letter(piece):
            continue
        where = str(file) if len(pieces) == 1 else f"{file}, mail {number}"
        try:
            read = mail.parse(piece, where, entry.strip if entry else None, partial(mailbox.decode, repo))
        except GitError as error:
            raise PatchstackError(f"{where}: cannot read this mail: {error.detail}", "Mend its headers.") from None
        named = len(pieces) == 1 and (file.suffix.lower() in _SUFFIXES or entry)
        one = Incoming(
            re.sub(r"(?i)\.(patch|diff)$", "", file.name) if named else read.meta.subject.lower(),
            where,
            mail.render(read.meta, read.diff.text),
            read.diff.strip,
        )
        if entry and number == 1:
            one.above, one.beside = list(entry.above), entry.beside
        yield one


def read(repo: Repo, paths: Sequence[Path]) -> tuple[list[Incoming], list[str]]:
    """The patches, and the comments that follow the last line of a quilt series."""
    found: list[Incoming] = []
    size = 0
    for file, entry in (pair for path in paths for pair in _files(path)):
        for one in _patches(repo, file, entry):
            found.append(one)
            if (size := size + len(one.text)) > limits.STACK_BYTES:
                raise PatchstackError(
                    f"with {file}, the patches pass the limit of {limits.STACK_BYTES // limits.MIB:,} MiB for a stack",
                    "Nothing was imported. Keep large files out of the stack.",
                )
    listings = filter(None, map(_listing, paths))
    return found, [line for listing in listings for line in series.closing_comments(_read(listing))]
