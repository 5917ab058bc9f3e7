"""What another Python would import under a package's name, found without importing it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from patchstack.python import interpreter, wheels
from patchstack.python.environment import Environment, distributions
from patchstack.stack import installing
from patchstack.stack.model import Stack


@dataclass(frozen=True)
class Copy:
    """One copy of the package. `versions` and `record` are what the installer's metadata beside it claims."""

    folder: Path
    versions: list[str]
    record: dict[str, Any] | None

    @cached_property
    def files(self) -> dict[str, bytes]:
        """Its sources and data, by their paths from the folder that holds the package.

        A compiled extension is among them only if Python would import it in place of a source file.
        """
        found = [path for path in self.folder.rglob("*") if path.is_file()]
        paths = [path for path in found if _is_source(path) or _hides_source(path)]
        return {path.relative_to(self.folder.parent).as_posix(): path.read_bytes() for path in sorted(paths)}

    @cached_property
    def blobs(self) -> dict[str, str]:
        return {path: wheels.blob_id(data) for path, data in self.files.items()}

    @cached_property
    def recorded(self) -> dict[str, str]:
        """The blobs that `build` put into the wheel."""
        files = self.record["files"] if self.record and self.record["format"] == wheels.RECORD_FORMAT else {}
        inside = (path for path in files if path.startswith(f"{self.folder.name}/"))
        return {path: files[path] for path in inside if _is_source(Path(path)) or path in self.files}

    @property
    def as_built(self) -> bool:
        return self.blobs == self.recorded

    @property
    def changed(self) -> list[str]:
        """The files that are not what `build` put into the wheel."""
        return [path for path, blob in self.blobs.items() if self.recorded.get(path) != blob]


def _is_source(path: Path) -> bool:
    return "__pycache__" not in path.parts and ".so" not in path.suffixes


def _hides_source(path: Path) -> bool:
    return path.suffix == ".so" and path.with_name(f"{path.name.partition('.')[0]}.py").exists()


def package_of(project: str) -> str:
    """The name that a project is imported by."""
    return project.replace("-", "_").lower()


def environment(python: Path | None, stacks: Sequence[Stack]) -> Environment:
    """That of `python`, asked about these stacks' packages and what the first one stands on."""
    packages = (package_of(stack.manifest.upstream.name) for stack in stacks)
    return Environment(interpreter.find(python), [*packages, *installing.settings(stacks[0]).foundations])


def copies(environment: Environment, project: str, first: Sequence[Path] = ()) -> list[Copy]:
    """Every copy in the folders `first` and on the environment's path; the one that gets imported comes first."""
    package = package_of(project)
    imported = [environment.origins[package].parent] if package in environment.origins else []
    places = [*(folder / package for folder in first), *imported, *(entry / package for entry in environment.path)]
    found = []
    for folder in dict.fromkeys(place.resolve() for place in places if (place / "__init__.py").is_file()):
        beside = [one for one in distributions(folder.parent) if package_of(one.name) == package and one.text("RECORD")]
        record = next((json.loads(text) for one in beside if (text := one.text(wheels.RECORD))), None)
        found.append(Copy(folder, list(dict.fromkeys(one.version for one in beside)), record))
    return found
