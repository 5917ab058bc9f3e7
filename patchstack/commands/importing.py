"""`import`: patch files, an mbox or a quilt folder become patches at the end of a series."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from patchstack import limits
from patchstack.engine.refresh import refresh
from patchstack.engine.replay import Replay, replaying
from patchstack.errors import PatchstackError
from patchstack.stack import mail, series, store
from patchstack.stack.guards import check_series_name
from patchstack.stack.model import Stack, file_name
from patchstack.upstream.sources import Choice


@dataclass(frozen=True)
class Result:
    added: list[str]
    skipped: list[str]


def _files(path: Path) -> Iterator[tuple[Path, int | None]]:
    """The patch files that `path` stands for, each with its -pN."""
    listing = next((p for p in (path / "series", path / "patches/series") if p.is_file()), None)
    listing = path if path.name == "series" and path.is_file() else listing
    if listing:
        for entry in series.parse(store.read_limited(listing), str(listing)):
            file = listing.parent / entry.path
            if not file.is_file() or not file.resolve().is_relative_to(listing.parent.resolve()):
                raise PatchstackError(
                    f"{listing}:{entry.line}: there is no file {entry.path} in {listing.parent}",
                    "Restore the file or remove the line.",
                )
            yield file, entry.strip
    elif path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in (".patch", ".diff"))
        if not files:
            raise PatchstackError(f"{path} holds no series file and no *.patch", "Name the patch files.")
        yield from ((file, None) for file in files)
    else:
        yield path, None


def _is_cover_letter(data: bytes) -> bool:
    return bool(re.search(rb"(?m)^Subject: \[[^\]]*\b0+/\d+\]", re.split(rb"\r?\n\r?\n", data, maxsplit=1)[0]))


def _mails(paths: Sequence[Path]) -> Iterator[tuple[str, mail.Mail]]:
    """Each patch, with the name that it would like."""
    for file, strip in (found for path in paths for found in _files(path)):
        parts = mail.split_mbox(store.read_limited(file))
        for number, part in enumerate(parts, 1):
            if not _is_cover_letter(part):
                read = mail.parse(part, str(file) if len(parts) == 1 else f"{file}, mail {number}", strip)
                named = len(parts) == 1 and file.suffix.lower() in (".patch", ".diff")
                yield file.stem if named else read.meta.subject.lower(), read


def import_patches(stack: Stack, name: str, paths: Sequence[Path], choice: Choice) -> Result:
    """All of them must apply to the base pin, or none is taken. One that the series has already is skipped."""
    check_series_name(name)
    base = stack.manifest.base_pin
    grown = stack.with_series(name)
    present = {(p.main.meta, p.main.diff.fingerprint): p.name for p in grown.in_series(name)}
    taken = {path.removeprefix(f"{name}/") for path in grown.files} | {p.file for p in grown.in_series(name)}
    texts, lines, skipped = {}, [], []
    for wanted, read in _mails(paths):
        if twin := present.get((read.meta, read.diff.fingerprint)):
            skipped.append(twin)
            continue
        taken.add(file := file_name(wanted, taken))
        texts[f"{name}/{file}"] = mail.render(read.meta, read.diff.text)
        lines.append(f"{file} -p{read.diff.strip}" if read.diff.strip != 1 else file)
        if len(texts) + len(grown.patches) > limits.PATCHES:
            raise PatchstackError(f"the stack would pass the limit of {limits.PATCHES:,} patches", "Squash some.")
    if texts:
        grown = grown.edited(texts | grown.listing(name, [patch.listed for patch in grown.in_series(name)] + lines))
        with replaying(stack, choice) as replay:
            grown = refresh(replay, grown, texts)
            for patch in Replay(grown, replay.sources).apply(base).landed:
                if patch.name in texts:
                    raise PatchstackError(
                        f"{patch.file} changes nothing: {base.version} and the patches before it hold it already",
                        "Nothing was imported. Leave it out.",
                    )
        store.save(stack, grown)
    return Result(list(texts), skipped)
