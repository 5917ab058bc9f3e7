"""What another Python would import under a package's name, found without importing it."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from patchstack.errors import PatchstackError
from patchstack.python import interpreter, wheels

_LOCATE = """
import importlib.machinery, importlib.metadata, importlib.util, json, os, sys
package, project, record = sys.argv[1:]
specs = [importlib.util.find_spec(package)]
specs += [importlib.machinery.PathFinder.find_spec(package, [entry]) for entry in sys.path]
specs = [spec for spec in specs if spec and spec.origin and spec.submodule_search_locations]
folders = [os.path.realpath(os.path.dirname(spec.origin)) for spec in specs]
print(json.dumps({
    "folders": list(dict.fromkeys(folders)),
    "distributions": [
        {"site": os.path.realpath(d.locate_file("")), "version": d.version, "record": d.read_text(record)}
        for d in importlib.metadata.distributions(name=project) if d.read_text("RECORD")
    ],
}))
"""


class _Distribution(msgspec.Struct):
    site: str
    version: str
    record: str | None


class _Located(msgspec.Struct):
    folders: list[str]
    distributions: list[_Distribution]


@dataclass(frozen=True)
class Copy:
    """One copy of the package. `versions` and `record` are what the installer's metadata beside it claims."""

    folder: Path
    versions: list[str]
    record: dict[str, Any] | None

    def files(self) -> dict[str, bytes]:
        paths = (path for path in self.folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(self.folder.parent).as_posix(): path.read_bytes() for path in sorted(paths)}


def copies(python: str, package: str, project: str) -> list[Copy]:
    """Every copy on the path of `python` started in this folder; the one that it imports comes first."""
    command = [python, "-c", _LOCATE, package, project, wheels.RECORD]
    done = subprocess.run(command, capture_output=True, env=interpreter.environment({}))
    try:
        located = msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=_Located)
    except msgspec.DecodeError:
        problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise PatchstackError(f"{python} does not run as Python: {problem}", "Name another with --python.") from None
    found = []
    for folder in map(Path, located.folders):
        beside = [one for one in located.distributions if Path(one.site) == folder.parent]
        record = next((json.loads(one.record) for one in beside if one.record), None)
        found.append(Copy(folder, list(dict.fromkeys(one.version for one in beside)), record))
    return found
