"""The last changes that commands made to a stack's files, kept in the cache for `undo` and `diff`."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import msgspec

from patchstack import storage
from patchstack.errors import PatchstackError

LENGTH = 20
_DONE, _UNDONE = ".done", ".undone"


class Entry(msgspec.Struct):
    """What one command changed: the files before and after it, by path. None where there was no file."""

    command: str
    time: str
    before: dict[str, bytes | None]
    after: dict[str, bytes | None]


class Journal:
    """An entry is written before its change is stored, so the newest may be of a change that was cut off."""

    def __init__(self, root: Path) -> None:
        self.folder = storage.cache_dir("journal", storage.key_of(root.resolve()))

    def _paths(self, suffix: str) -> list[Path]:
        return sorted(self.folder.glob(f"[0-9]*{suffix}"))

    def add(self, command: str, files: Mapping[str, bytes], changes: Mapping[str, bytes | None]) -> None:
        done = self._paths(_DONE)
        for path in (*self._paths(_UNDONE), *done[: -LENGTH + 1]):
            path.unlink()
        time = datetime.now().astimezone().isoformat(timespec="seconds")
        entry = Entry(command, time, {path: files.get(path) for path in changes}, dict(changes))
        number = int(done[-1].stem) + 1 if done else 1
        storage.write_whole(self.folder / f"{number:09}{_DONE}", msgspec.msgpack.encode(entry))

    def last_done(self, files: Mapping[str, bytes]) -> tuple[Path, Entry] | None:
        """The newest change that `files` are not simply without."""
        entries = ((path, _read(path)) for path in reversed(self._paths(_DONE)))
        return next(((path, entry) for path, entry in entries if differing(entry.before, files)), None)

    def last_undone(self) -> tuple[Path, Entry] | None:
        return next(((path, _read(path)) for path in self._paths(_UNDONE)), None)

    @staticmethod
    def mark(path: Path, *, undone: bool) -> None:
        path.rename(path.with_suffix(_UNDONE if undone else _DONE))


def differing(wanted: Mapping[str, bytes | None], files: Mapping[str, bytes]) -> list[str]:
    return [path for path, data in wanted.items() if files.get(path) != data]


def _read(path: Path) -> Entry:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=Entry)
    except msgspec.DecodeError as error:
        raise PatchstackError(f"{path} is damaged: {error}", "Delete it. That change cannot be undone.") from None
