"""The Python that runs upstream's code, which need not be the one that runs patchstack."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from patchstack.errors import PatchstackError

_VERSIONS = """
import importlib.metadata as m, json, platform, sys
def version(name):
    try:
        return m.version(name)
    except m.PackageNotFoundError:
        return None
print(json.dumps({"python": platform.python_version(), **{name: version(name) for name in sys.argv[1:]}}))
"""


def find(python: Path | None) -> str:
    """An absolute path with its links kept, since a virtual environment's Python is one."""
    if python is None:
        return sys.executable
    if not (found := shutil.which(python / "bin/python" if python.is_dir() else python)):
        raise PatchstackError(f"{python} is not a Python that can be run", "Give --python the path of an interpreter.")
    return str(Path(found).absolute())


def require(python: str, packages: Sequence[str]) -> dict[str, str]:
    """The versions of Python and of these packages, all of which must be installed."""
    done = subprocess.run([python, "-c", _VERSIONS, *packages], capture_output=True, text=True, cwd=os.sep)
    if done.returncode or not done.stdout.strip().endswith("}"):
        raise PatchstackError(f"{python} does not run as Python: {done.stderr.strip()}", "Name another with --python.")
    versions: dict[str, str] = json.loads(done.stdout.splitlines()[-1])
    if missing := [name for name, version in versions.items() if version is None]:
        raise PatchstackError(
            f"{python} lacks {', '.join(missing)}",
            f"Run: {python} -m pip install {' '.join(missing)}\nOr name another Python with --python.",
        )
    return versions
