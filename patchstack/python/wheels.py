"""Checking a built wheel against the tree that it claims to hold, and stamping it."""

import base64
import csv
import hashlib
import io
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from patchstack.errors import CheckFailed
from patchstack.git.objects import Tree

RECORD = "patchstack.json"
RECORD_FORMAT = 1

_BINARIES = (".so", ".pyd", ".dylib")
_COMPILED_SOURCES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".pxd", ".pxi", ".rs", ".f90")


def blob_id(data: bytes, algorithm: str = "sha1") -> str:
    return hashlib.new(algorithm, b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()


def contents(wheel: Path, algorithm: str = "sha1") -> dict[str, str]:
    """The git blob id of each file that the wheel installs as a package or module."""
    with ZipFile(wheel) as archive:
        names = (name for name in archive.namelist() if not re.match(r"[^/]+\.(dist-info|data)/|.*/$", name))
        return {name: blob_id(archive.read(name), algorithm) for name in sorted(names)}


def _roots(files: Collection[str], tree: Tree) -> dict[str, str]:
    """For each package or module of the wheel, the tree's folder that holds it: "", "src/" or another."""
    roots: dict[str, str] = {}
    for name in sorted(files, key=len):
        if (top := name.partition("/")[0]) not in roots and (
            found := [p for p in tree if f"/{p}".endswith(f"/{name}")]
        ):
            roots[top] = min(found, key=len).removesuffix(name)
    return roots


def _left_out(wheel: Path, files: Collection[str], roots: Mapping[str, str], patched: Iterable[str]) -> list[str]:
    """The patched files that belong to the wheel's packages, or that those import, and are not in the wheel."""
    with ZipFile(wheel) as archive:
        code = b"\n".join(archive.read(name) for name in files if name.endswith(".py")).decode(errors="replace")
    lines = re.findall(r"(?m)^\s*(?:from\s+(\w+)|import\s+([\w., ]+))", code)
    imported = {name for line in lines for name in re.findall(r"(?:^|,)\s*(\w+)", "".join(line))}
    compiled = any(name.endswith(_BINARIES) for name in files)
    missing = []
    for path in patched:
        for root in {root for root in roots.values() if path.startswith(root)}:
            top = (name := path.removeprefix(root)).partition("/")[0]
            wanted = roots.get(top) == root or (name.endswith(".py") and top.removesuffix(".py") in imported)
            if wanted and name not in files and not (compiled and name.endswith(_COMPILED_SOURCES)):
                missing.append(name)
    return missing


def check(wheel: Path, tree: Tree, patched: Collection[str], generated: Sequence[str], algorithm: str = "sha1") -> None:
    """Every file must be the tree's own or match `generated`, and none of `patched` may be left out of its package.

    `algorithm` is the hash that names the tree's blobs.
    """
    files, faults = contents(wheel, algorithm), []
    roots = _roots(files, tree)
    for name, blob in files.items():
        entry = tree.get(roots.get(name.partition("/")[0], "") + name)
        if (not entry or entry.blob != blob) and not any(fnmatchcase(name, pattern) for pattern in generated):
            faults.append(f"{name} {'differs from' if entry else 'is not in'} the patched tree")
    missing = _left_out(wheel, files, roots, sorted(path for path in patched if path in tree))
    faults += [f"{name} is patched, but not in the wheel" for name in missing]
    faults += [f"nothing in the wheel matches {p}" for p in generated if not any(fnmatchcase(n, p) for n in files)]
    if faults or not files:
        raise CheckFailed(
            f"the built wheel is not the patched tree: {'; '.join(faults[:5]) or 'it is empty'}",
            "It was discarded. Patch upstream's packaging to take the file along or, if the package does not need it,"
            " list it under `omitted` in stack.toml's [build]."
            if missing
            else "It was discarded. See whether upstream's build fetches or generates files; [build] in stack.toml"
            " takes `env` and `generated`.",
        )


def stamp(wheel: Path, local: str, record: Mapping[str, object], folder: Path) -> Path:
    """Copy the wheel into `folder`, with a local version and a record of its patches.

    The copy's bytes depend only on the files' names and content: not on their order, times or the builder's umask.
    """
    name, old, tags = wheel.name.split("-", 2)
    version = f"{old.partition('+')[0]}+{local}"
    stamped, info_folder = folder / f"{name}-{version}-{tags}", f"{name}-{version}.dist-info"
    files, executable = {}, set()
    with ZipFile(wheel) as source:
        for info in source.infolist():
            path = re.sub(r"^[^/]+(?=\.(dist-info|data)/)", f"{name}-{version}", info.filename)
            if not info.is_dir() and path != f"{info_folder}/RECORD":
                files[path] = source.read(info)
                executable |= {path} if info.external_attr >> 16 & 0o100 else set()
    for file, field, value in (("METADATA", "Version", version), ("WHEEL", "Generator", "patchstack")):
        path = f"{info_folder}/{file}"
        files[path] = re.sub(rf"(?m)^{field}: [^\r\n]*".encode(), f"{field}: {value}".encode(), files[path], count=1)
    files[f"{info_folder}/{RECORD}"] = json.dumps({"format": RECORD_FORMAT, **record}, indent=2).encode()
    paths = sorted(files, key=lambda path: (path.startswith(info_folder), path))
    listing = io.StringIO()
    rows = [(path, digest(files[path]), len(files[path])) for path in paths]
    csv.writer(listing, lineterminator="\n").writerows([*rows, (f"{info_folder}/RECORD", "", "")])
    files[f"{info_folder}/RECORD"] = listing.getvalue().encode()
    with ZipFile(stamped, "w") as target:
        for path in (*paths, f"{info_folder}/RECORD"):
            info = ZipInfo(path)
            info.external_attr = (0o100755 if path in executable else 0o100644) << 16
            # Builds of zlib compress differently, so only compiled files, which are large, are compressed.
            target.writestr(info, files[path], ZIP_DEFLATED if path.endswith(_BINARIES) else ZIP_STORED)
    return stamped


def digest(data: bytes) -> str:
    """As a wheel's RECORD spells it."""
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
