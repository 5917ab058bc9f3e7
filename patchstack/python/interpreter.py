"""The Python that runs upstream's code, which need not be the one that runs patchstack."""

import shutil
import sys
from pathlib import Path

from patchstack.errors import PatchstackError


def find(python: Path | None) -> str:
    """An absolute path with its links kept, since a virtual environment's Python is one."""
    if python is None:
        return sys.executable
    if not (found := shutil.which(python / "bin/python" if python.is_dir() else python)):
        raise PatchstackError(f"{python} is not a Python that can be run", "Give --python the path of an interpreter.")
    return str(Path(found).absolute())
