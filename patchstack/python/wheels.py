"""Checking a built wheel against the tree that it claims to hold, and stamping it."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from wheel.wheelfile import WheelFile

from patchstack.errors import CheckFailed
from patchstack.git.objects import Tree

RECORD = "patchstack.json"
RECORD_FORMAT = 1


def blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()


def contents(wheel: Path) -> dict[str, str]:
    """The git blob id of each file that the wheel installs as a package or module."""
    with ZipFile(wheel) as archive:
        names = (name for name in archive.namelist() if not re.match(r"[^/]+\.(dist-info|data)/|.*/$", name))
        return {name: blob_id(archive.read(name)) for name in names}


def check(files: Mapping[str, str], tree: Tree, patched: Collection[str], generated: Sequence[str]) -> None:
    """Every file must be the tree's own or match `generated`, and no patched file of its packages may be missing."""
    faults = []
    for name, blob in files.items():
        entry = tree.get(name) or tree.get(f"src/{name}")
        if (not entry or entry.blob != blob) and not any(fnmatchcase(name, pattern) for pattern in generated):
            faults.append(f"{name} {'differs from' if entry else 'is not in'} the patched tree")
    packages = {name.partition("/")[0] for name in files}
    for name in (path.removeprefix("src/") for path in patched if path in tree and path.endswith(".py")):
        if name.partition("/")[0] in packages and name not in files:
            faults.append(f"{name} is patched, but not in the wheel")
    faults += [f"nothing in the wheel matches {p}" for p in generated if not any(fnmatchcase(n, p) for n in files)]
    if faults or not files:
        raise CheckFailed(
            f"the built wheel is not the patched tree: {'; '.join(faults[:5]) or 'it is empty'}",
            "It was discarded. See whether upstream's build fetches or generates files; [build] in stack.toml"
            " takes `env` and `generated`.",
        )


def stamp(wheel: Path, local: str, record: Mapping[str, object], folder: Path) -> Path:
    """Copy the wheel into `folder`, with a local version and a record of its patches."""
    name, old, tags = wheel.name.split("-", 2)
    version = f"{old.partition('+')[0]}+{local}"
    stamped = folder / f"{name}-{version}-{tags}"
    with ZipFile(wheel) as source, WheelFile(stamped, "w") as target:

        def put(path: str, data: bytes, attributes: int = 0o100644 << 16) -> None:
            info = ZipInfo(path)
            info.external_attr, info.compress_type = attributes, target.compression
            target.writestr(info, data)

        for info in source.infolist():
            path = re.sub(r"^[^/]+(?=\.(dist-info|data)/)", f"{name}-{version}", info.filename)
            data = source.read(info)
            if path == f"{target.dist_info_path}/METADATA":
                data = re.sub(rb"(?m)^Version: [^\r\n]*", f"Version: {version}".encode(), data, count=1)
            if path != target.record_path and not info.is_dir():
                put(path, data, info.external_attr)
        put(f"{target.dist_info_path}/{RECORD}", json.dumps({"format": RECORD_FORMAT, **record}, indent=2).encode())
    return stamped
