"""Running patchstack on the week's copy of a stack."""

import os
import subprocess
import sys
from pathlib import Path

from patchstack.upstream.running import without_tokens
from patchstack.weekly.folder import Folder


def python(*args: str | Path, tokens: bool = False, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    """Its output is shown too."""
    env = os.environ if tokens else without_tokens(os.environ)
    done = subprocess.run([sys.executable, *args], cwd=cwd, env=env, capture_output=True, text=True, errors="replace")
    print(done.stdout + done.stderr, end="", file=sys.stderr)
    return done


def run(folder: Folder, *args: str | Path, tokens: bool = True) -> subprocess.CompletedProcess[str]:
    """A command that runs upstream's code must not have `tokens`."""
    return python("-m", "patchstack", "--stack", folder.name, *args, tokens=tokens, cwd=folder.project)
