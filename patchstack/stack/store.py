"""Finding a stack's folder, reading it, and changing it all at once or not at all."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from patchstack import limits, storage
from patchstack.errors import PatchstackError
from patchstack.stack import manifest
from patchstack.stack.model import Stack

FOLDER = "patches"


def bundled() -> Path:
    """The stack inside the installed package or, in an editable install, beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / FOLDER if (package / FOLDER).is_dir() else package.parent / FOLDER


def nearest() -> Path | None:
    here = Path.cwd()
    for folder in (parent / FOLDER for parent in (here, *here.parents)):
        if (folder / manifest.FILE).exists() or storage.interrupted(folder):
            return folder.resolve()
    return None


def _writable() -> Path:
    if not (root := nearest()):
        raise PatchstackError(
            f"there is no {FOLDER}/{manifest.FILE} in or above {Path.cwd()}, and the bundled stack is read-only",
            "Run this in a clone of the stack's repository, or start a stack: patchstack init --git URL",
        )
    return root


@contextmanager
def editing(root: Path | None = None) -> Iterator[Stack]:
    """The stack, for a short change. Other short changes wait their turn; readers do not."""
    root = root or _writable()
    with storage.locked(root / manifest.FILE):
        yield load(root)


def load(root: Path | None = None, *, writable: bool = False) -> Stack:
    """The stack in `root`, else the nearest, else the bundled one, which is refused where `writable` is asked."""
    root = root or (_writable() if writable else nearest() or bundled())
    with storage.locked(root):
        storage.recover(root)
        files = _read(root)
    if manifest.FILE not in files:
        raise PatchstackError(f"{root / manifest.FILE} is missing", "Restore it, or run: patchstack init --git URL")
    return Stack(root, files)


def read_limited(path: Path) -> bytes:
    if (size := path.stat().st_size) > limits.PATCH_BYTES:
        raise PatchstackError(
            f"{path} has {size // limits.MIB:,} MiB; the limit for a patch is {limits.PATCH_BYTES // limits.MIB} MiB",
            "Split it, or keep large files out of the stack.",
        )
    with path.open("rb") as file:
        return file.read(limits.PATCH_BYTES)


def _read(root: Path) -> dict[str, bytes]:
    files, total = {}, 0
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        prefix = f"{folder}/"[len(str(root)) + 1 :]
        for name in names:
            path = Path(folder, name)
            if path.is_symlink() and not path.resolve().is_relative_to(root):
                raise PatchstackError(f"{path} is a link that points outside {root}", "Put the file itself there.")
            if path.is_file():
                files[prefix + name] = data = read_limited(path)
                total += len(data)
            if total > limits.STACK_BYTES:
                raise PatchstackError(
                    f"{root} passes the limit of {limits.STACK_BYTES // limits.MIB:,} MiB", "Trim it."
                )
    return files


def save(old: Stack, new: Stack, command: str = "") -> list[str]:
    """Store `new` in place of `old`, and return the files that changed."""
    changes = {path: new.files.get(path) for path in sorted({*old.files, *new.files})}
    changes = {path: data for path, data in changes.items() if data != old.files.get(path)}
    if not changes:
        return []
    with storage.locked(old.root), storage.staging(old.root) as stage:
        if _read(old.root) != old.files:
            raise PatchstackError(f"{old.root} changed while this command ran; nothing was stored", "Run it again.")
        replaced = {f"{old.root}/{name}" for name in changes}
        shutil.copytree(
            old.root, stage, symlinks=True, ignore=lambda at, names: {n for n in names if f"{at}/{n}" in replaced}
        )
        _write(stage, changes)
        storage.swap(stage, old.root)
        # The change is made. Bring the first folder back as well, for shells that stand in it.
        try:
            _write(stage, changes)
        except OSError:
            return list(changes)
        storage.swap(stage, old.root)
    return list(changes)


def _write(root: Path, changes: Mapping[str, bytes | None]) -> None:
    folders = sorted({root / name.rpartition("/")[0] for name in changes}, reverse=True)
    for folder in folders:
        if not folder.resolve().is_relative_to(root):
            raise PatchstackError(f"{folder.name} is a link that points outside the stack", "Make it a real folder.")
        folder.mkdir(parents=True, exist_ok=True)
    for name, data in changes.items():
        path = root / name
        path.unlink(missing_ok=True)
        if data is not None:
            path.write_bytes(data)
    for folder in folders:
        if not any(folder.iterdir()):
            folder.rmdir()
