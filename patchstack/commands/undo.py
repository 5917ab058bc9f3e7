"""`undo`: take back what the last command changed in the stack's files, or make that change again."""

from dataclasses import dataclass

from patchstack.errors import PatchstackError
from patchstack.stack import store
from patchstack.stack.journal import Journal, differing
from patchstack.stack.model import Stack


@dataclass(frozen=True)
class UndoResult:
    """The command, when it ran, and the files that have now changed or, in a dry run, would."""

    command: str
    time: str
    files: list[str]


def undo(stack: Stack, redo: bool = False, dry_run: bool = False) -> UndoResult:
    journal = Journal(stack.root)
    if not (found := journal.last_undone() if redo else journal.last_done(stack.stored)):
        raise PatchstackError(
            f"there is nothing to {'redo' if redo else 'undo'} in {stack.root}",
            "Only changes that patchstack made on this machine are known. For others, use git.",
        )
    path, entry = found
    now, wanted = (entry.before, entry.after) if redo else (entry.after, entry.before)
    # A file that is as it should become needs nothing.
    if edited := [file for file in differing(now, stack.stored) if stack.stored.get(file) != wanted[file]]:
        raise PatchstackError(
            f"{stack.root / edited[0]} has been edited since, and that edit would be lost; nothing was changed",
            "Save your edit elsewhere and take it out of the file, then run the command again.",
        )
    new, files = stack.restored(wanted), differing(wanted, stack.stored)
    if not dry_run:
        store.replace(stack, new)
        journal.mark(path, undone=not redo)
    return UndoResult(entry.command, entry.time, files)
