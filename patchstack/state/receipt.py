"""What `apply` notes in a checkout's .git, so that `export` can tell which commit is which patch."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from patchstack import storage
from patchstack.errors import PatchstackError
from patchstack.stack import upstreaming
from patchstack.stack.mail import Meta
from patchstack.stack.model import Variant

FORMAT = 1
FILE = ".git/patchstack.json"


class Line(msgspec.Struct):
    """`digest` is the patch file's. `commit` is missing where a conflict stopped before the patch."""

    name: str
    digest: str
    subject: str
    date: str
    paths: list[str]
    commit: str | None = None
    tracking: list[str] = []


class Receipt(msgspec.Struct):
    format: int
    stack: str
    version: str
    source: str | None
    git: str | None
    base: str
    head: str
    patches: list[Line]


def digest(variant: Variant) -> str:
    """Changes when the patch is edited, but not when it moves or its pull requests are recorded."""
    meta = upstreaming.untracked(variant.meta)
    facts = (meta.message, meta.name, meta.email, meta.date, variant.diff.fingerprint)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def line(name: str, digest: str, meta: Meta, paths: Iterable[str], commit: str | None) -> Line:
    subject, names = _printable(meta.subject), sorted(map(_printable, paths))
    return Line(name, digest, subject, meta.date, names, commit, list(map(_printable, upstreaming.tracking(meta))))


def line_for(name: str, variant: Variant, commit: str | None) -> Line:
    return line(name, digest(variant), variant.meta, variant.diff.paths, commit)


def read(folder: Path) -> Receipt | None:
    if not (folder / FILE).is_file():
        return None
    try:
        receipt = msgspec.json.decode((folder / FILE).read_bytes(), type=Receipt)
    except msgspec.DecodeError as error:
        raise PatchstackError(
            f"{folder / FILE} is damaged: {error}",
            "Save the commits with git format-patch, and `patchstack import` them.",
        ) from None
    if receipt.format != FORMAT:
        raise PatchstackError(f"{folder} was made by a newer patchstack", "Upgrade patchstack.")
    return receipt


def write(folder: Path, receipt: Receipt) -> None:
    storage.write_whole(folder / FILE, msgspec.json.encode(receipt))
