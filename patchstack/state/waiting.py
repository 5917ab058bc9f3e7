"""A command that waits for a person: an ordinary checkout under build/, with the command's state in its .git folder."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Generic, Protocol, TypeVar

import msgspec

from patchstack import storage
from patchstack.errors import PatchstackError
from patchstack.git.checkout import Checkout
from patchstack.stack.model import Stack
from patchstack.state import keep

FORMAT = 1


class _Versioned(Protocol):
    format: int


StateT = TypeVar("StateT", bound=_Versioned)


class Waiting(Generic[StateT]):
    """The caller holds a lock that keeps other commands out of `folder`."""

    command: ClassVar[str]
    how_to_start: ClassVar[str]
    state_type: type[StateT]

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.folder = stack.project / "build" / (f"{self.command}-{stack.name}" if stack.name else self.command)
        self.checkout = Checkout(self.folder)
        self._file = f".git/patchstack-{self.command}.json"
        self.how_to_give_up = f"Copy what you need from the checkout, then run: patchstack {self.command} --abort"

    @property
    def waiting(self) -> bool:
        return (self.folder / self._file).is_file()

    def require(self) -> None:
        if not self.waiting:
            raise PatchstackError(f"no {self.command} is in progress", f"Start one: {self.how_to_start}")

    def read(self) -> StateT:
        self.require()
        try:
            state = msgspec.json.decode((self.folder / self._file).read_bytes(), type=self.state_type)
        except msgspec.DecodeError as error:
            raise PatchstackError(f"{self.folder / self._file} is damaged: {error}", self.how_to_give_up) from None
        if state.format != FORMAT:
            raise PatchstackError(
                f"the {self.command} in {self.folder} was begun by a newer patchstack", "Upgrade patchstack."
            )
        return state

    def _write(self, state: StateT, folder: Path | None = None) -> None:
        storage.write_whole((folder or self.folder) / self._file, msgspec.json.encode(state))

    def _remove(self, stored: Collection[str]) -> Path | None:
        """Take the checkout away, or return where it is kept. `stored` are the ids of what the stack holds now."""
        kept = keep.remove(self.folder, stored)
        with suppress(OSError):
            self.folder.parent.rmdir()
        return kept
