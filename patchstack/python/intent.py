"""Which patches an environment is meant to hold.

`install` leaves a note beside each package, which outlasts it when another installer puts stock back. The guard's wheel
has the same tables, for environments that only pip or uv ever touch.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import msgspec
from packaging.utils import canonicalize_name

from patchstack.python import wheels
from patchstack.python.environment import Environment
from patchstack.python.installed import Copy, package_of
from patchstack.stack import installing
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack

GUARD = "patchstack-guard"
LATER = "later"  # stands for every version that is no pin: upstream's branch

Patches = dict[str, str]  # their names, by their fingerprints
Table = dict[str, Patches]  # for each pin's version, and for LATER


class Note(msgspec.Struct):
    """The `version` that `install` put in, and the stack that it took it from."""

    version: str
    stack: str
    project: str
    patches: Table


def table(stack: Stack) -> Table:
    pins = {pin.version: pin for pin in stack.manifest.pins} | {LATER: Pin("999999", commit="0" * 40)}
    return {
        version: {variant.diff.fingerprint: patch.name for patch in stack.patches if (variant := patch.variant(pin))}
        for version, pin in pins.items()
    }


def note_for(stack: Stack, version: str) -> Note:
    return Note(version, str(stack.root), str(stack.project), table(stack))


def note_file(site: Path, project: str) -> Path:
    return site / f".patchstack-{canonicalize_name(project)}.json"


def read_note(site: Path, project: str) -> Note | None:
    file = note_file(site, project)
    return msgspec.json.decode(file.read_bytes(), type=Note) if file.exists() else None


@dataclass(frozen=True)
class Others:
    """Names of patches from another stack: those that the copy holds, and those that it lacks though it should not.

    `project` is where that stack was, if that is known.
    """

    held: list[str]
    lacking: list[str]
    project: str | None


def others(stack: Stack, environment: Environment, copy: Copy | None) -> Others:
    """What the environment has, or is meant to have, that this stack neither has nor used to have."""
    name = stack.manifest.upstream.name
    note = next(filter(None, (read_note(folder, name) for folder in environment.path)), None)
    guard = environment.installed.get(GUARD)
    guarded: dict[str, Table] = json.loads((guard and guard.text(wheels.RECORD)) or "{}").get("meant", {})
    meant = guarded.get(package_of(name)) or (note.patches if note else {})
    record = (copy and copy.record) or {}
    release = record.get("upstream") or (environment.version(name) or "").partition("+")[0]
    wanted = meant.get(release) or meant.get(LATER, {})
    held = {patch["fingerprint"]: patch["name"] for patch in record.get("patches", [])}

    own_note = note and note.stack == str(stack.root)
    tables = [table(stack), *([note.patches] if note and own_note else [])]
    own = (*(known for one in tables for patches in one.values() for known in patches), *installing.superseded(stack))
    present = {*held, *(patch["fingerprint"] for patch in record.get("landed", []))}
    return Others(
        [patch for fingerprint, patch in held.items() if not fingerprint.startswith(own)],
        [
            patch
            for fingerprint, patch in wanted.items()
            if fingerprint not in present and not fingerprint.startswith(own)
        ],
        note.project if note and not own_note else None,
    )
