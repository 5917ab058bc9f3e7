"""The cache folder, locks, and writes that happen whole or not at all."""

import ctypes
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

AT_FDCWD = -100
RENAME_EXCHANGE = 2


def cache_dir(*parts: str) -> Path:
    from platformdirs import user_cache_dir

    folder = Path(os.environ.get("PATCHSTACK_CACHE_DIR") or user_cache_dir("patchstack"), *parts).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def key_of(name: str | Path) -> str:
    """A file name that stands for a path or URL."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:24]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other patchstack works on `path`. The system frees the lock of a killed process."""
    with (cache_dir("locks") / key_of(path.resolve())).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def write_whole(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.patchstack-{role}")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A free path beside `folder`, removed afterwards, as is whatever a killed run left there. Needs the lock."""
    stage = _beside(folder, "new")
    shutil.rmtree(stage, ignore_errors=True)
    try:
        yield stage
    finally:
        recover(folder)
        shutil.rmtree(stage, ignore_errors=True)


def swap(stage: Path, folder: Path) -> None:
    """Exchange two folders: in one step where the file system can, else in renames that `recover` can undo."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(AT_FDCWD, bytes(stage), AT_FDCWD, bytes(folder), RENAME_EXCHANGE) == 0:
        return
    aside = folder.rename(_beside(folder, "old"))
    stage.rename(folder)
    aside.rename(stage)


def move_in(stage: Path, dest: Path) -> None:
    """Make `dest` hold what `stage` does, whether or not it exists."""
    if not dest.exists():
        stage.rename(dest)
    elif not any(dest.iterdir()) and (dest.is_mount() or dest == Path.cwd()):
        for entry in stage.iterdir():  # Such a folder cannot be replaced, only filled.
            shutil.move(entry, dest)
    else:
        swap(stage, dest)


def interrupted(folder: Path) -> bool:
    return _beside(folder, "old").exists()


def recover(folder: Path) -> None:
    """Finish a `swap` that was cut off between its renames. Needs the lock."""
    if not interrupted(folder):
        return
    if folder.exists():
        shutil.rmtree(_beside(folder, "old"))
    else:
        _beside(folder, "old").rename(folder)
