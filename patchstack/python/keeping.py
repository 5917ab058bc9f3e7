"""The one rule for deleting from an environment: whatever patchstack did not write is somebody's work, and is kept.

Files leave an environment by being moved into a folder, and such a folder goes only through `let_go`.
"""

import csv
import filecmp
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from patchstack.progress import log
from patchstack.python import wheels
from patchstack.python.environment import Distribution

INSTALLER = "patchstack"


def files_in(folder: Path) -> list[Path]:
    """Its files and links, by their paths from it. Python's caches of bytecode are nobody's work."""
    found = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return [path.relative_to(folder) for path in found if not path.match("__pycache__/*.pyc")]


def same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and os.readlink(one) == os.readlink(other)  # noqa: PTH115
    return one.is_file() and other.is_file() and (one.samefile(other) or filecmp.cmp(one, other, shallow=False))


def as_installed(distribution: Distribution) -> set[Path]:
    """The files that are still what its record says, and the record itself."""
    rows = (row for row in csv.reader(distribution.text("RECORD").splitlines()) if row[1:] and row[1])
    files = ((Path(os.path.normpath(distribution.path.parent / row[0])), row[1]) for row in rows)
    unchanged = {file for file, digest in files if file.is_file() and wheels.digest(file.read_bytes()) == digest}
    return unchanged | {distribution.path / "RECORD"}


def let_go(folder: Path, inside: Iterable[Distribution], elsewhere: Sequence[Path], kept: Path, trash: Path) -> None:
    """Move `folder` into `trash` if nothing would be lost with it. Else move it into `kept`, and say so.

    `inside` are the distributions in it. A file is not lost if one of the folders `elsewhere` has it too.
    """
    ours = (one for one in inside if one.text("INSTALLER") == INSTALLER or one.text(wheels.RECORD))
    written = {file for distribution in ours for file in as_installed(distribution)}
    work = [
        file
        for file in files_in(folder)
        if folder / file not in written
        and not file.match(".patchstack-*.json")
        and not any(same(folder / file, other / file) for other in elsewhere)
    ]
    place = kept if work else trash
    place.mkdir(parents=True, exist_ok=True)
    free = next(path for number in itertools.count(1) if not (path := place / f"{folder.name}-{number}").exists())
    folder.rename(free)
    if work:
        names = [str(file).rpartition("-packages/")[2] for file in work]
        log.warning("kept in %s, since patchstack did not write it: %s", free, listed(names))


def listed(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
