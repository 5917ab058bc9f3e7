"""`diff`: what became of each patch between an earlier state of the stack and the present one."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from patchstack.errors import PatchstackError
from patchstack.git.history import files_at
from patchstack.stack import manifest, ordering
from patchstack.stack.guards import check_argument
from patchstack.stack.journal import Journal
from patchstack.stack.model import Patch, Stack

Fate = Literal["added", "removed", "moved", "retired", "restored", "changed", "reworded", "refreshed", "unchanged"]


@dataclass(frozen=True)
class PatchDiff:
    """`diff` compares the two texts of the patch, less line numbers. The variants are named by their pins."""

    name: str
    state: Fate
    old_name: str | None
    variants_added: list[str]
    variants_changed: list[str]
    variants_removed: list[str]
    diff: str

    @property
    def differs(self) -> bool:
        """Whether more has changed than the lines around the patch."""
        variants = self.variants_added or self.variants_changed or self.variants_removed
        return self.state not in ("unchanged", "refreshed") or bool(variants)


@dataclass(frozen=True)
class DiffResult:
    since: str
    old_base: str | None
    base: str | None
    pins_added: list[str]
    pins_removed: list[str]
    patches: list[PatchDiff]


def diff(stack: Stack, revision: str | None = None, names: Sequence[str] = ()) -> DiffResult:
    """Since a git revision of the stack's own repository or, by default, since before the last command."""
    since, old = _at_revision(stack, revision) if revision is not None else _before_last_command(stack)
    return compare(since, old, stack, names)


def compare(since: str, old: Stack, stack: Stack, names: Sequence[str] = ()) -> DiffResult:
    successors = ordering.successors(old, stack)
    earlier = old.by_name | {name: patch for patch, name in successors.items()}
    patches = [_compared(patch.name, earlier.get(patch.name), patch) for patch in stack.patches]
    patches += [_compared(patch.name, patch, None) for patch, name in successors.items() if not name]
    was, now = ([pin.version for pin in one.manifest.pins] for one in (old, stack))
    added, removed = [pin for pin in now if pin not in was], [pin for pin in was if pin not in now]
    if names:
        chosen = {patch.name for name in names for patch in _named(name, stack, old)}
        patches = [patch for patch in patches if chosen & {patch.name, patch.old_name}]
    return DiffResult(since, old.manifest.base, stack.manifest.base, added, removed, patches)


def _before_last_command(stack: Stack) -> tuple[str, Stack]:
    if not (found := Journal(stack.root).last_done(stack.stored)):
        raise PatchstackError(
            f"no command has changed {stack.root} on this machine",
            "Compare with a commit of its repository: patchstack diff --since HEAD~",
        )
    entry = found[1]
    return f"before {entry.command or 'the last command'} at {entry.time}", stack.restored(entry.before)


def _at_revision(stack: Stack, revision: str) -> tuple[str, Stack]:
    files = files_at(stack.root, check_argument(revision, "revision"))
    if manifest.FILE not in files:
        raise PatchstackError(f"{revision} has no stack in {stack.root}", "Name a later commit.")
    return revision, Stack.from_stored(stack.root, files)


def _named(name: str, new: Stack, old: Stack) -> list[Patch]:
    return [*new.named(name), *old.named(name)] or [new.patch(name)]


def _text(patch: Patch | None) -> list[str]:
    if not patch:
        return []
    body = re.sub(rb"(?m)^index [0-9a-f.]+.*\n|(?<=^@@) [^@]* @@", b"", patch.main.diff.text)
    return [*patch.main.meta.message.split("\n"), *body.decode(errors="replace").split("\n")[:-1]]


def _fate(old: Patch | None, new: Patch | None) -> Fate:
    if not old or not new:
        return "added" if new else "removed"
    if (old.retired, old.switched_off) != (new.retired, new.switched_off):
        return "retired" if new.retired or new.switched_off else "restored"
    if old.main.diff.changed_lines != new.main.diff.changed_lines or (
        old.main.diff.fingerprint != new.main.diff.fingerprint and not all(file.hunks for file in new.main.diff.files)
    ):
        return "changed"
    if old.name != new.name:
        return "moved"
    if old.main.meta != new.main.meta:
        return "reworded"
    return "unchanged" if old.main.diff.text == new.main.diff.text else "refreshed"


def _compared(name: str, old: Patch | None, new: Patch | None) -> PatchDiff:
    was, now = (
        {one.base.version: (one.meta, one.diff.fingerprint) for one in patch.variants if one is not patch.main}
        if patch
        else {}
        for patch in (old, new)
    )
    # A header for each run of differences would only be mistaken for the patch's own.
    rows = list(difflib.unified_diff(_text(old), _text(new), lineterm=""))[3:]
    return PatchDiff(
        name=name,
        state=_fate(old, new),
        old_name=old.name if old else None,
        variants_added=[pin for pin in now if pin not in was],
        variants_changed=[pin for pin in now if was.get(pin, now[pin]) != now[pin]],
        variants_removed=[pin for pin in was if pin not in now],
        diff="".join("...\n" if row.startswith("@@") else f"{row}\n" for row in rows),
    )
