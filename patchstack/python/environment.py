"""Another Python's environment: where it keeps packages, and which it has. Nothing of theirs is imported."""

import json
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PathDistribution
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from patchstack.errors import PatchstackError
from patchstack.upstream import running


class Scheme(msgspec.Struct, frozen=True):
    """One place to install into: a folder of packages, and the folder of their commands."""

    site: str
    scripts: str


class Description(msgspec.Struct):
    version: str
    path: list[str]
    schemes: list[Scheme]
    origins: dict[str, str]
    managed: bool


@dataclass(frozen=True)
class Distribution:
    """What an installer recorded of one project, in a .dist-info or .egg-info."""

    path: Path

    @property
    def name(self) -> str:
        return canonicalize_name(self.path.stem.partition("-")[0])

    @cached_property
    def _metadata(self) -> PathDistribution:
        return PathDistribution(self.path)

    @cached_property
    def version(self) -> str:
        return self._metadata.version or ""

    @property
    def requires(self) -> list[str]:
        return self._metadata.requires or []

    @cached_property
    def _origin(self) -> dict[str, Any]:
        return dict(json.loads(self.text("direct_url.json") or "{}"))

    @property
    def editable(self) -> bool:
        return bool(self._origin.get("dir_info", {}).get("editable"))

    @property
    def from_source(self) -> bool:
        """Whether it was built from a folder or a repository, which may have held anything."""
        return "dir_info" in self._origin or "vcs_info" in self._origin

    def text(self, file: str) -> str:
        return (self._metadata.read_text(file) or "").strip()


def distributions(folder: Path) -> list[Distribution]:
    """Without what a killed pip leaves behind: folders that are empty, or whose names begin with ~."""
    paths = (path for suffix in ("dist-info", "egg-info") for path in sorted(folder.glob(f"[!~.-]*.{suffix}")))
    whole = (path for path in paths if path.is_file() or (path / "METADATA").exists() or (path / "PKG-INFO").exists())
    return [Distribution(path) for path in whole]


def public(version: str) -> str:
    """Without what follows the +. A version that cannot be read counts as the oldest."""
    try:
        return Version(version).public
    except InvalidVersion:
        return "0"


def declared_version(source: bytes) -> str | None:
    found = re.search(rb"""(?m)^__version__\s*=\s*['"]([\w.+]+)""", source)
    return found[1].decode() if found else None


def _describe(python: str, modules: Sequence[str]) -> Description:
    command = [python, "-c", Path(__file__).with_name("describe.py").read_text(), *modules]
    done = subprocess.run(command, capture_output=True, env=running.environment({}))
    try:
        return msgspec.json.decode(running.last_line(done.stdout), type=Description)
    except msgspec.DecodeError:
        problem = running.last_line(done.stderr)
        raise PatchstackError(f"{python} does not run as Python: {problem}", "Name another with --python.") from None


class Environment:
    """`origins` has the file that importing each of `modules` would run."""

    def __init__(self, python: str, modules: Sequence[str] = ()) -> None:
        described = _describe(python, modules)
        self.python = python
        self.python_version = described.version
        self.path = [Path(entry) for entry in described.path]
        self.schemes = described.schemes
        self.managed = described.managed  # by the system's package manager, as PEP 668 marks it
        self.origins = {name: Path(origin) for name, origin in described.origins.items()}
        self.installed: dict[str, Distribution] = {}
        for folder in self.path:
            for found in distributions(folder):
                self.installed.setdefault(found.name, found)

    def version(self, name: str) -> str | None:
        """ROCm's and the nightly builds of torch bring the module `triton` in projects of other names."""
        if found := self.installed.get(canonicalize_name(name)):
            return found.version
        return declared_version(self.origins[name].read_bytes()) if name in self.origins else None

    def require(self, names: Sequence[str]) -> dict[str, str]:
        """The versions of Python and of these projects, all of which must be installed."""
        versions = {name: version for name in names if (version := self.version(name))}
        if missing := [name for name in names if name not in versions]:
            raise PatchstackError(
                f"{self.python} lacks {', '.join(missing)}",
                f"Run: {self.python} -m pip install {' '.join(missing)}\nOr name another Python with --python.",
            )
        return {"python": self.python_version, **versions}

    def comes_first(self, folder: Path, scheme: Scheme | None = None) -> bool:
        """Whether Python looks in `folder` before the scheme's packages; by default, before those of every scheme."""
        sites = [Path(one.site) for one in ([scheme] if scheme else self.schemes)]
        before = takewhile(lambda entry: entry not in (*sites, Path(self.schemes[0].site)), self.path)
        return folder in before

    def requirements(self, declared: Iterable[str]) -> list[Requirement]:
        """Those of a project's requirements that hold for this Python, with no extras."""
        short = self.python_version.rpartition(".")[0]
        here = {"python_version": short, "python_full_version": self.python_version, "extra": ""}
        return [need for need in parse_requirements(declared) if not need.marker or need.marker.evaluate(here)]


def parse_requirements(lines: Iterable[str]) -> Iterator[Requirement]:
    for line in lines:
        with suppress(InvalidRequirement):  # Old projects have such lines, and pip passes over them too.
            yield Requirement(line)
