"""Moving files into and out of a folder of packages, so that a kill at any moment leaves every import working.

An installer deletes a package and then writes the new one. Here both are whole at all times, and only renamed. While
they move, a .pth file puts the folders that they come from and go to on Python's path, behind the folder of packages:

    site-packages/demo    ->  outgoing/demo       `import demo` now finds incoming/demo
    incoming/demo         ->  site-packages/demo

The same file lists the moves still to make, as comments, so that the next run can finish them. Plain renames are all
that this needs, so it holds on NFS too.
"""

import errno
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from patchstack import storage
from patchstack.python import keeping

FOLDER = ".patchstack"  # in the folder of packages; all files come from it or go to it
JOURNAL = "00-patchstack.pth"  # Python reads these files by name, and a later one may import what is moving.

Move = tuple[Path, Path]


def run(site: Path, moves: Sequence[Move], importable: Sequence[Path]) -> None:
    folders = [os.path.relpath(folder, site) for folder in importable]
    for done, (source, target) in enumerate(moves):
        rest = [json.dumps([os.path.relpath(path, site) for path in move]) for move in moves[done:]]
        lines = [*folders, *(f"# {move}" for move in rest)]
        storage.write_whole(site / JOURNAL, "".join(f"{line}\n" for line in lines).encode())
        _move(source, target, leaving=target.is_relative_to(site / FOLDER))
    (site / JOURNAL).unlink(missing_ok=True)


def finish(site: Path) -> bool:
    """Make the moves that a killed run left, and say whether there were any."""
    for draft in site.glob(f".{JOURNAL}.*"):
        draft.unlink()
    if not (site / JOURNAL).exists():
        return False

    def absolute(path: str) -> Path:
        return Path(os.path.normpath(site / path))

    lines = (site / JOURNAL).read_text().splitlines()
    pairs = (json.loads(line[1:]) for line in lines if line.startswith("#"))
    moves = [(absolute(source), absolute(target)) for source, target in pairs]
    run(site, moves, [absolute(line) for line in lines if not line.startswith("#")])
    return True


def _move(source: Path, target: Path, leaving: bool) -> None:
    """May be repeated after a kill. What somebody has put in either place since then stays."""
    _delete(_draft(target))
    if not os.path.lexists(source):
        return
    if not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            source.rename(target)
            return
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        _copy(source, target)  # In a container, a folder from an earlier layer of the image cannot be renamed.
    elif not (leaving and _copied(source, target)):
        return
    _delete(source)


def _copied(source: Path, target: Path) -> bool:
    if source.is_dir() and not source.is_symlink():
        return all(keeping.same(source / file, target / file) for file in keeping.files_in(source))
    return keeping.same(source, target)


def _draft(target: Path) -> Path:
    return target.with_name(f".{target.name}.patchstack")


def _copy(source: Path, target: Path) -> None:
    draft = _draft(target)
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, draft, symlinks=True)
    else:
        shutil.copy2(source, draft, follow_symlinks=False)
    draft.rename(target)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        # Without this file, Python passes the folder by for the whole package further down its path.
        (path / "__init__.py").unlink(missing_ok=True)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
