"""What another Python would import under a package's name, found without importing it."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from patchstack.python import wheels
from patchstack.python.environment import ask

_LOCATE = """
import importlib.machinery, importlib.metadata, importlib.util, json, os, sys
package, project, record = sys.argv[1:]
specs = [importlib.util.find_spec(package)]
specs += [importlib.machinery.PathFinder.find_spec(package, [entry]) for entry in sys.path]
specs = [spec for spec in specs if spec and spec.origin and spec.submodule_search_locations]
folders = [os.path.realpath(os.path.dirname(spec.origin)) for spec in specs]
print("\\n" + json.dumps({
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

    @cached_property
    def files(self) -> dict[str, bytes]:
        """Its sources, by their paths from the folder that holds the package."""
        paths = (path for path in self.folder.rglob("*") if path.is_file() and _is_source(path))
        return {path.relative_to(self.folder.parent).as_posix(): path.read_bytes() for path in sorted(paths)}

    @cached_property
    def blobs(self) -> dict[str, str]:
        return {path: wheels.blob_id(data) for path, data in self.files.items()}

    @cached_property
    def recorded(self) -> dict[str, str]:
        """The blobs that `build` put into the wheel."""
        files = self.record["files"] if self.record and self.record["format"] == wheels.RECORD_FORMAT else {}
        inside = (path for path in files if path.startswith(f"{self.folder.name}/") and _is_source(Path(path)))
        return {path: files[path] for path in inside}

    @property
    def as_built(self) -> bool:
        return self.blobs == self.recorded


def _is_source(path: Path) -> bool:
    return "__pycache__" not in path.parts and path.suffix != ".so"


def package_of(project: str) -> str:
    """The name that a project is imported by."""
    return project.replace("-", "_").lower()


def copies(python: str, project: str, cwd: Path | None = None) -> list[Copy]:
    """Every copy on the path of `python` started in `cwd`, or here; the one that it imports comes first."""
    located = ask(python, _LOCATE, [package_of(project), project, wheels.RECORD], _Located, cwd)
    found = []
    for folder in map(Path, located.folders):
        beside = [one for one in located.distributions if Path(one.site) == folder.parent]
        record = next((json.loads(one.record) for one in beside if one.record), None)
        found.append(Copy(folder, list(dict.fromkeys(one.version for one in beside)), record))
    return found
