"""A file of accepted findings. It names each by its text and not its line's number, so that it outlasts edits."""

from pathlib import Path

import msgspec

from patchstack.audit.packages import short_path
from patchstack.audit.report import Finding
from patchstack.errors import PatchstackError


class Entry(msgspec.Struct, frozen=True, order=True):
    file: str
    kernel: str
    kind: str
    source: str


def entry(finding: Finding) -> Entry:
    return Entry(short_path(finding.file), finding.kernel, finding.kind, " ".join(finding.source.split()))


def read(file: Path) -> set[Entry]:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=set[Entry])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise PatchstackError(
            f"cannot read the baseline {file}: {error}", "To make one, name a new file and add --triton-audit-accept."
        ) from None


def write(file: Path, entries: set[Entry]) -> None:
    file.write_bytes(msgspec.json.format(msgspec.json.encode(sorted(entries))) + b"\n")
