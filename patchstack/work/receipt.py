"""What `apply` notes in a checkout's .git, so that `export` can tell which commit is which patch."""

import hashlib
from pathlib import Path

import msgspec

from patchstack import storage
from patchstack.errors import PatchstackError
from patchstack.stack.mail import Meta
from patchstack.stack.model import Edition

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


class Receipt(msgspec.Struct):
    format: int
    stack: str
    version: str
    source: str | None
    git: str | None
    base: str
    head: str
    patches: list[Line]


def digest(meta: Meta, fingerprint: str) -> str:
    return hashlib.sha256(ascii((meta.message, meta.name, meta.email, meta.date, fingerprint)).encode()).hexdigest()


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def line(name: str, edition: Edition, commit: str | None) -> Line:
    meta, diff = edition.meta, edition.diff
    paths = [printable(path) for path in diff.paths]
    return Line(name, digest(meta, diff.fingerprint), printable(meta.subject), meta.date, paths, commit)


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
