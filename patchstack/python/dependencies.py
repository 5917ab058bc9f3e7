"""Fetching the packages that an environment lacks. pip chooses and downloads them, so its configuration holds."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.python.environment import Environment
from patchstack.stack.guards import redact
from patchstack.upstream import running


def resolve(environment: Environment, needs: Sequence[Requirement], scratch: Path) -> dict[str, str]:
    """The versions to add for `needs`, by project. All that is installed is held at the version that it has."""
    if not needs:
        return {}
    names = ", ".join(need.name for need in needs)
    log.info("looking up %s", names)
    held, report = scratch / "constraints.txt", scratch / "report.json"
    installed = {name: found.version for name, found in environment.installed.items()}
    held.write_text("".join(f"{name}=={version}\n" for name, version in installed.items() if _valid(version)))
    _pip(environment, names, "install", "--dry-run", f"--report={report}", f"--constraint={held}", *map(str, needs))
    chosen = (one["metadata"] for one in json.loads(report.read_bytes())["install"])
    versions: dict[str, str] = {canonicalize_name(one["name"]): one["version"] for one in chosen}
    return {name: versions[name] for name in sorted(versions) if environment.version(name) is None}


def download(environment: Environment, versions: dict[str, str], folder: Path) -> list[Path]:
    if not versions:
        return []
    log.info("downloading %s", ", ".join(versions))
    exact = (f"{name}=={version}" for name, version in versions.items())
    _pip(environment, ", ".join(versions), "download", "--no-deps", f"--dest={folder}", *exact)
    return sorted(folder.glob("*.whl"))


def _valid(version: str) -> bool:
    try:
        return bool(Version(version))
    except InvalidVersion:
        return False


def pip_refuses(environment: Environment) -> bool:
    """Whether this Python is the system's to manage, and pip's configuration does not waive that."""
    if not environment.managed:
        return False
    return b"externally-managed" in _run_pip(environment, "install", "--dry-run", "--no-index", "-r", os.devnull).stderr


def _run_pip(environment: Environment, *args: str) -> subprocess.CompletedProcess[bytes]:
    command = [sys.executable, "-m", "pip", "--python", environment.python, *args]
    command += ["--quiet", "--no-input", "--disable-pip-version-check", "--only-binary=:all:"]
    return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=running.environment({}))


def _pip(environment: Environment, names: str, *args: str) -> None:
    if (done := _run_pip(environment, *args)).returncode:
        raise PatchstackError(
            f"{environment.python} lacks {names}, and pip cannot add that beside what is there:\n{quoted(done.stderr)}",
            "Nothing was changed. Install it yourself, or point PIP_FIND_LINKS at its wheels; then run this again.",
        )


def quoted(output: bytes) -> str:
    """The end of what an installer said, for an error."""
    return redact("\n".join(f"  | {line}" for line in output.decode(errors="replace").strip().splitlines()[-6:]))
