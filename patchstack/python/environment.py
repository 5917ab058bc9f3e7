"""Another Python's environment: where it keeps packages, and which it has. Nothing of theirs is imported."""

import json
import os
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PathDistribution
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from patchstack.errors import PatchstackError
from patchstack.upstream import running

_DESCRIBE = r"""
import importlib.util, json, os, platform, re, site, sys, sysconfig

def scheme(*name):
    paths = sysconfig.get_paths(*name)
    return {"site": os.path.realpath(paths["platlib"]), "scripts": os.path.realpath(paths["scripts"])}

def declared_version(name):
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin):
        return None
    with open(spec.origin, errors="replace") as source:
        found = re.search(r'''(?m)^__version__\s*=\s*['"]([^'"]+)''', source.read())
    return found and found[1]

user = [scheme("posix_user")] if site.ENABLE_USER_SITE and sys.prefix == sys.base_prefix else []
print("\n" + json.dumps({
    "version": platform.python_version(),
    "path": [os.path.realpath(entry) for entry in sys.path if entry],
    "schemes": [scheme(), *user],
    "modules": {name: declared_version(name) for name in sys.argv[1:]},
}))
"""


Answer = TypeVar("Answer")


def ask(python: str, code: str, args: Sequence[str], answer: type[Answer], cwd: Path | None) -> Answer:
    """Run code in another Python, and read the JSON on its last line."""
    done = subprocess.run([python, "-c", code, *args], capture_output=True, cwd=cwd, env=running.environment({}))
    try:
        return msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=answer)
    except msgspec.DecodeError:
        problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise PatchstackError(f"{python} does not run as Python: {problem}", "Name another with --python.") from None


class Scheme(msgspec.Struct, frozen=True):
    """One place to install into: a folder of packages, and the folder of their commands."""

    site: str
    scripts: str


class Description(msgspec.Struct):
    version: str
    path: list[str]
    schemes: list[Scheme]
    modules: dict[str, str | None]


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

    @property
    def editable(self) -> bool:
        return bool(json.loads(self.text("direct_url.json") or "{}").get("dir_info", {}).get("editable"))

    def text(self, file: str) -> str:
        return (self._metadata.read_text(file) or "").strip()


def distributions(folder: Path) -> list[Distribution]:
    """Without what a killed pip leaves behind: folders that are empty, or whose names begin with ~."""
    paths = (path for suffix in ("dist-info", "egg-info") for path in sorted(folder.glob(f"[!~.-]*.{suffix}")))
    whole = (path for path in paths if path.is_file() or (path / "METADATA").exists() or (path / "PKG-INFO").exists())
    return [Distribution(path) for path in whole]


class Environment:
    """`modules` are those whose version matters even where a project of another name provides them."""

    def __init__(self, python: str, modules: Sequence[str] = ()) -> None:
        described = ask(python, _DESCRIBE, modules, Description, Path(os.sep))
        self.python = python
        self.python_version = described.version
        self.path = [Path(entry) for entry in described.path]
        self.schemes = described.schemes
        self._modules = described.modules
        self.installed: dict[str, Distribution] = {}
        for folder in self.path:
            for found in distributions(folder):
                self.installed.setdefault(found.name, found)

    def version(self, name: str) -> str | None:
        """ROCm's and the nightly builds of torch bring the module `triton` in projects of other names."""
        found = self.installed.get(canonicalize_name(name))
        return found.version if found else self._modules.get(name)

    def comes_first(self, folder: Path, scheme: Scheme | None = None) -> bool:
        """Whether Python looks in `folder` before the scheme's packages; by default, before those of every scheme."""
        sites = [Path(one.site) for one in ([scheme] if scheme else self.schemes)]
        before = takewhile(lambda entry: entry not in (*sites, Path(self.schemes[0].site)), self.path)
        return folder in before

    def requirements(self, declared: Iterable[str]) -> list[Requirement]:
        """Those of a project's requirements that hold for this Python, with no extras."""
        short = self.python_version.rpartition(".")[0]
        here = {"python_version": short, "python_full_version": self.python_version, "extra": ""}
        found = []
        for line in declared:
            try:
                found.append(Requirement(line))
            except InvalidRequirement:  # Old projects have such lines, and pip passes over them too.
                continue
        return [need for need in found if not need.marker or need.marker.evaluate(here)]
