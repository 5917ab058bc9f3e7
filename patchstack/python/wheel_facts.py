"""What a wheel says of itself."""

import json
from dataclasses import dataclass
from email import message_from_string
from pathlib import Path
from typing import Any

from installer.sources import WheelFile
from packaging.specifiers import SpecifierSet

from patchstack.python import wheels


@dataclass(frozen=True)
class Facts:
    """`record` is what `build` wrote about the patches, and is empty for another wheel."""

    version: str
    python: SpecifierSet
    requires: list[str]
    record: dict[str, Any]


def read(wheel: Path) -> Facts:
    with WheelFile.open(wheel) as source:
        metadata = message_from_string(source.read_dist_info("METADATA"))
        record = source.read_dist_info(wheels.RECORD) if wheels.RECORD in source.dist_info_filenames else "{}"
    python = SpecifierSet(metadata.get("Requires-Python", ""))
    return Facts(metadata["Version"], python, metadata.get_all("Requires-Dist", []), json.loads(record))
