"""Finding a stack's folder, reading it, and changing it all at once or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path

from patchstack import limits, storage
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack import added_files, layers, manifest, upstreaming
from patchstack.stack.journal import Journal
from patchstack.stack.model import FOLDER as FOLDER
from patchstack.stack.model import STACKS, Stack, top_folder


def folder_of(top: Path, name: str) -> Path:
    """The folder of the stack NAME: our own, else that of a companion of the stack that we extend."""
    folder, copy = own_folder_of(top, name), top / layers.INHERITED
    if name and not _holds_stack(folder) and copy.is_dir() and _holds_stack(inherited := folder_of(copy, name)):
        return inherited
    return folder


def own_folder_of(top: Path, name: str) -> Path:
    """Where the stack NAME is or would be: in stacks/ if this patches/ folder has that, else among the series."""
    grouped = (top / STACKS).is_dir() and not any((top / STACKS / file).exists() for file in ("series", manifest.FILE))
    return top / STACKS / name if name and grouped and not _holds_stack(top / name) else top / name


def _holds_stack(folder: Path) -> bool:
    return (folder / manifest.FILE).exists() or storage.interrupted(folder)


def _other_stacks(top: Path) -> list[Path]:
    found = (*top.glob(f"*/{manifest.FILE}"), *top.glob(f"{STACKS}/*/{manifest.FILE}"))
    return [path.parent for path in found if not path.parent.name.startswith((".", layers.INHERITED))]


def _within(top: Path, name: str) -> Path | None:
    """The folder of the stack NAME in this patches/ folder. The main stack also goes by its upstream's name."""
    if storage.interrupted(top):
        with storage.locked(top):
            storage.recover(top)
    if _holds_stack(folder := folder_of(top, name)):
        return folder
    if name and (top / manifest.FILE).exists():
        paths = takewhile(Path.exists, (top / (f"{layers.INHERITED}/" * depth) / manifest.FILE for depth in count()))
        files = {str(path.relative_to(top)): read_limited(path) for path in paths}
        return top if manifest.read(files, top).upstream.name == name else None
    return None


def _bundled_top() -> Path:
    package = Path(__file__).resolve().parents[1]
    return package / FOLDER if (package / FOLDER).is_dir() else package.parent / FOLDER


def _tops() -> list[Path]:
    here = Path.cwd()
    return [parent / FOLDER for parent in (here, *here.parents)]


def bundled(name: str = "") -> Path:
    """The stack inside the installed package or, in an editable install, beside it."""
    return _within(_bundled_top(), name) or _bundled_top() / name


def nearest(name: str = "") -> Path | None:
    found = (_within(top, name) for top in _tops())
    return next((folder.resolve() for folder in found if folder), None)


def names(top: Path | None = None) -> list[str]:
    """The stacks beside the main one, in `top` or else in the nearest or the bundled patches/ folder."""
    top = top or next((top for top in _tops() if _within(top, "") or _other_stacks(top)), None)
    return sorted(folder.name for folder in _other_stacks(top or _bundled_top()))


def find(name: str = "", *, writable: bool = False) -> Path:
    """The folder of the nearest stack of this name, else of the bundled one, which is not `writable`.

    The main stack, in patches/, has no name.
    """
    near = nearest(name)
    root = near or bundled(name)
    if name and not root.is_dir():
        raise PatchstackError(
            f"there is no stack {name!r}; beside the main one there is {', '.join(names()) or 'none'}",
            f"Name one of them, or start it: patchstack --stack {name} init --git URL",
        )
    if writable and not near:
        raise PatchstackError(
            f"there is no {Path(FOLDER, name, manifest.FILE)} in or above {Path.cwd()},"
            " and the bundled stack is read-only",
            "Run this in a clone of the stack's repository, or start a stack: patchstack init --git URL",
        )
    if writable and layers.INHERITED in root.parts:
        raise PatchstackError(
            f"the stack {name} is inherited, and so read-only",
            f"To put patches on top of it, run: patchstack --stack {name} init --extends STACK",
        )
    return root


@contextmanager
def editing(root: Path) -> Iterator[Stack]:
    """The stack, for a short change. Other short changes wait their turn; readers do not."""
    with storage.locked(root / manifest.FILE):
        yield load(root)


def load(root: Path | None = None) -> Stack:
    """The stack in `root`, by default the main one."""
    root = root or find()
    with storage.locked(top_folder(root)):  # The main stack's folder holds the others, so they share one lock.
        storage.recover(root)
        files = _read(root)
    if manifest.FILE not in files:
        raise PatchstackError(f"{root / manifest.FILE} is missing", "Restore it, or run: patchstack init --git URL")
    return Stack.from_stored(root, files)


def read_limited(path: Path) -> bytes:
    if (size := path.stat().st_size) > limits.PATCH_BYTES:
        raise PatchstackError(
            f"{path} has {size // limits.MIB:,} MiB; the limit for a patch is {limits.PATCH_BYTES // limits.MIB} MiB",
            "Split it, or keep large files out of the stack.",
        )
    with path.open("rb") as file:
        return file.read(limits.PATCH_BYTES)


def belongs(folder: str) -> bool:
    """Whether a folder, given by its path in patches/, is part of a stack. Hidden ones are only among added files."""
    *above, name = folder.split("/")
    return name not in (".git", "__pycache__") and (not name.startswith(".") or added_files.FOLDER in above[1:])


def _read(root: Path) -> dict[str, bytes]:
    files, total, others = {}, 0, _other_stacks(root)
    for folder, subfolders, entries in os.walk(root):
        prefix = f"{folder}/"[len(str(root)) + 1 :]
        subfolders[:] = [name for name in subfolders if belongs(prefix + name) and Path(folder, name) not in others]
        for name in entries:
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


def with_companions(stack: Stack) -> dict[str, bytes]:
    """The files in a stack's folder, with those of the other stacks in it."""
    others = ((other.relative_to(stack.root), load(other)) for other in _other_stacks(stack.root))
    return {**stack.stored, **{f"{at}/{path}": data for at, other in others for path, data in other.stored.items()}}


def _check_inherited(new: Stack) -> None:
    """Inherited patches are not stored. New line numbers and recorded pull requests may be lost, but nothing else."""

    def essence(stack: Stack) -> dict[str, list[object]]:
        inherited = [patch for patch in stack.patches if patch.series in stack.inherited_series]
        return {
            patch.name: [at, patch.listed]
            + [(v.path, v.diff.paths, v.diff.changed_lines, upstreaming.untracked(v.meta)) for v in patch.variants]
            + [v.diff.fingerprint for v in patch.variants if not all(file.hunks for file in v.diff.files)]
            for at, patch in enumerate(inherited)
        }

    wanted, kept = essence(new), essence(Stack.from_stored(new.root, new.stored))
    changed = sorted(wanted.keys() ^ kept.keys()) or [name for name in wanted if wanted[name] != kept[name]]
    if changed:
        raise PatchstackError(
            f"{changed[0]} would change, but its series is inherited; nothing was stored",
            "Make the change as a new commit at the end, and export it with --series NAME, a series of your own.\n"
            f"To switch an inherited patch off, list it in `without` under [extends] in {new.root / manifest.FILE}.",
        )


def save(old: Stack, new: Stack, command: str = "") -> list[str]:
    """Store `new` in place of `old`, and return the files that changed. `undo` takes that back, and names `command`."""
    if new.inherited_series:
        _check_inherited(new)
    changed = replace(old, new, lambda changes: Journal(old.root).add(command, old.stored, changes))
    for patch in new.patches if changed else ():
        try:
            new.needs(patch)
        except PatchstackError as unmet:  # Not refused: the next command may add the patch that it names.
            log.warning("%s. %s", unmet.problem, unmet.hint)
    return changed


def replace(old: Stack, new: Stack, note: Callable[[Mapping[str, bytes | None]], None] = lambda _: None) -> list[str]:
    """As `save`, but without an entry in the journal. `note` gets the changes just before they are made."""
    if not (changes := old.changes_to(new)):
        return []
    for other in _other_stacks(old.root):
        if any(path.startswith(f"{other.relative_to(old.root).parts[0]}/") for path in changes):
            raise PatchstackError(f"{other} holds another stack, not a series", "Give the series another name.")
    with storage.locked(top_folder(old.root)), storage.staging(old.root) as stage:
        if _read(old.root) != old.stored:
            raise PatchstackError(f"{old.root} changed while this command ran; nothing was stored", "Run it again.")
        replaced = {f"{old.root}/{name}" for name in changes}
        shutil.copytree(
            old.root, stage, symlinks=True, ignore=lambda at, found: {n for n in found if f"{at}/{n}" in replaced}
        )
        _write(stage, changes)
        note(changes)
        storage.swap(stage, old.root)
        # The change is made. Bring the first folder back as well, for shells that stand in it.
        try:
            _write(stage, changes)
        except OSError:
            return list(changes)
        storage.swap(stage, old.root)
    return list(changes)


def _write(root: Path, changes: Mapping[str, bytes | None]) -> None:
    folders = sorted({root / folder for name in changes for folder in Path(name).parents[:-1]}, reverse=True)
    for folder in folders:
        if not folder.resolve().is_relative_to(root):
            raise PatchstackError(f"{folder.name} is a link that points outside the stack", "Make it a real folder.")
    written = {root / name: data for name, data in changes.items() if data is not None}
    filled = {folder for path in written for folder in path.parents}
    for name in changes:  # All removals come first, since a file may take a folder's place.
        if (root / name).is_file():
            (root / name).unlink()
    for folder in folders:
        if folder not in filled and folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
            folder.rmdir()
    for path, data in written.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
