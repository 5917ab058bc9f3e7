"""Which patches an installed copy holds, judged by its files' content."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from patchstack.engine.replay import Applied, Replay
from patchstack.git.merge import Merger, Pick
from patchstack.git.objects import Entry, Tree
from patchstack.python import wheels
from patchstack.python.installed import Copy
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack


@dataclass(frozen=True)
class Contents:
    """`held` and `missing` name patches; `foreign` names files that no stage of the stack has."""

    pin: Pin
    held: list[str]
    missing: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)


def examine(replay: Replay, copy: Copy) -> Contents:
    files = copy.files()
    blobs = {path: wheels.blob_id(data) for path, data in files.items()}
    return _as_recorded(replay.stack, copy, blobs) or _compared(replay, copy, files, blobs)


def _as_recorded(stack: Stack, copy: Copy, blobs: Mapping[str, str]) -> Contents | None:
    """The answer that needs no download: every file is as `build` recorded it, with today's patches."""
    record = copy.record
    if not record or record["format"] != wheels.RECORD_FORMAT or not (pin := stack.manifest.find(record["upstream"])):
        return None
    prefix = f"{copy.folder.name}/"
    built = {patch["fingerprint"] for patch in record["patches"]}
    editions = {patch.name: edition for patch in stack.patches if (edition := patch.edition(pin))}
    same_files = blobs == {path: blob for path, blob in record["files"].items() if path.startswith(prefix)}
    if not same_files or any(edition.diff.fingerprint not in built for edition in editions.values()):
        return None
    paths = {name: (path.removeprefix("src/") for path in edition.diff.paths) for name, edition in editions.items()}
    return Contents(pin, [name for name in editions if any(path.startswith(prefix) for path in paths[name])])


def _foreign(applied: Applied, blobs: Mapping[str, str]) -> list[str]:
    known = {entry.blob for entry in applied.base.tree.values()}
    known |= {new.blob for step in applied.steps for _, new in step.change.values() if new}
    return [path for path, blob in blobs.items() if blob not in known and path.endswith(".py")]


def _closest(replay: Replay, files: Mapping[str, bytes], copy: Copy, blobs: Mapping[str, str]) -> Applied:
    """The pin that explains the most files. Version strings only say which to try first."""
    declared = re.findall(rb"__version__\s*=\s*['\"]([\w.]+)", files.get(f"{copy.folder.name}/__init__.py", b""))
    claims = [version.decode() for version in declared] + [version.partition("+")[0] for version in copy.versions]
    pins = [pin for pin in reversed(replay.stack.manifest.pins) if not pin.snapshot] or [replay.stack.manifest.pin()]
    tried = []
    for pin in sorted(pins, key=lambda pin: pin.version not in claims):
        tried.append(replay.apply(pin))
        if not _foreign(tried[-1], blobs):
            break
    return min(tried, key=lambda applied: len(_foreign(applied, blobs)))


def _compared(replay: Replay, copy: Copy, files: Mapping[str, bytes], blobs: Mapping[str, str]) -> Contents:
    applied = _closest(replay, files, copy, blobs)
    source = "src/" if f"src/{copy.folder.name}/__init__.py" in applied.tree else ""
    prefix = f"{source}{copy.folder.name}/"
    installed: Tree = {source + path: Entry("100644", replay.objects.write(data)) for path, data in files.items()}
    merger = Merger(replay.objects, installed)
    later: dict[str, set[str | None]] = {}
    held: list[str] = []
    missing: list[str] = []
    for step in reversed(applied.steps):
        change = {path: pair for path, pair in step.change.items() if path.startswith(prefix)}
        for path, (_, new) in change.items():
            later.setdefault(path, set()).add(new.blob if new else None)
        # A file holds the patch if the stack has it so at this patch or after, or if merging the patch changes nothing.
        unsure = {
            path: (old and Entry("100644", old.blob), new and Entry("100644", new.blob))
            for path, (old, new) in change.items()
            if (installed[path].blob if path in installed else None) not in later[path]
        }
        merged = merger.merge(Pick(unsure, installed))
        if change:
            absent = any(new and path not in installed for path, (_, new) in unsure.items())
            (missing if absent or merged.change or merged.conflicts else held).insert(0, step.patch.name)
    return Contents(applied.pin, held, missing, _foreign(applied, blobs))
