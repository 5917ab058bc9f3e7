"""For what shows only in a new Python process."""

import os
import subprocess
import sys

from helpers import ROOT


def run_python(script, *arguments, cwd=ROOT, **env):
    """What a script prints in a new process."""
    run = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **env},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout
