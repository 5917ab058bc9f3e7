"""Running patchstack on the week's copy of the stack."""

import os
import re
import subprocess
import sys
from pathlib import Path

from week.folder import Folder


def run(folder: Folder, *args: str | Path, tokens: bool = True) -> subprocess.CompletedProcess[str]:
    """Its output is shown too. A command that runs upstream's code must not have `tokens`."""
    env = {name: value for name, value in os.environ.items() if tokens or not re.search(r"(^|_)TOKEN$", name)}
    command = [sys.executable, "-m", "patchstack", "-C", str(folder.project), *map(str, args)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    print(done.stdout + done.stderr, end="", file=sys.stderr)
    return done
