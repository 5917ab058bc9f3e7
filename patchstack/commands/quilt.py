"""`quilt`: the patches for one pin as a flat folder with a series file, for tools that know nothing of pins."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from patchstack import storage
from patchstack.engine.replay import replaying
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack import mail, series
from patchstack.stack.model import Stack, file_name
from patchstack.upstream import pins
from patchstack.upstream.sources import Choice

_STAMP = b"# Written by patchstack quilt, which replaces this folder only while it is unchanged: "


@dataclass(frozen=True)
class QuiltResult:
    """`patches` are the files in the order of the series. `landed` are the patches that the pin has no need of."""

    dest: Path
    version: str
    patches: list[str]
    landed: list[str]


def _stamped(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files, with a last line in `series` that stands for them all."""
    digest = hashlib.sha256(ascii(sorted(files.items())).encode()).hexdigest()[:12]
    return {**files, "series": files["series"] + _STAMP + digest.encode() + b"\n"}


def _check_replaceable(dest: Path) -> None:
    if not dest.exists() or (dest.is_dir() and not any(dest.iterdir())):
        return
    if (dest / "series").is_file() and all(path.is_file() for path in dest.iterdir()):
        there = {path.name: path.read_bytes() for path in dest.iterdir()}
        if _stamped({**there, "series": there["series"].partition(_STAMP)[0]}) == there:
            return
    raise PatchstackError(
        f"{dest} holds files that this command did not write, or that were edited", "Choose another --dest."
    )


def quilt(
    stack: Stack, spec: str | None, names: Sequence[str] | None, choice: Choice, dest: Path | None
) -> QuiltResult:
    """Each diff is made on that very pin, so it applies with no offset and no fuzz."""
    with replaying(stack, choice) as replay:
        pin = pins.select(stack, replay.sources, spec)
        applied = replay.apply(pin, stack.select(names, pin))
        diffs = replay.objects.diffs(applied.commits) if applied.steps else []
    dest = stack.destination(dest, f"{pin.version}-quilt")
    listed = {
        f"{name}/{entry.path}": entry
        for name in stack.manifest.series
        for entry in series.parse(stack.files[f"{name}/series"], name)
    }
    files: dict[str, bytes] = {}
    lines: list[str] = []
    for step, diff in zip(applied.steps, diffs, strict=True):
        if not diff:
            continue  # quilt takes a patch without a diff for a broken one.
        if b"\nGIT binary patch\n" in diff:
            log.warning("warning: %s changes a binary file. git apply can do that; quilt cannot", step.patch.name)
        name, entry = file_name(step.patch.file, files), listed[step.patch.main.path]
        files[name] = mail.render(step.variant.meta, diff)
        lines += [*entry.above, name + entry.beside]
    with storage.locked(dest), storage.staging(dest) as stage:
        storage.recover(dest)
        _check_replaceable(dest)
        stage.mkdir(parents=True)
        for name, data in _stamped({**files, "series": series.extended(b"", lines)}).items():
            (stage / name).write_bytes(data)
        storage.move_in(stage, dest)
    return QuiltResult(dest, pin.version, list(files), [patch.name for patch in applied.landed])
