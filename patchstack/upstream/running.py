"""Running upstream's code: its builds and its tests."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from patchstack.git.repo import without_repository

_SECRET = re.compile(r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY|PRIVATE_KEY)$")


def without_tokens(variables: Mapping[str, str]) -> dict[str, str]:
    """These environment variables, less those whose name says that they hold a secret."""
    return {name: value for name, value in variables.items() if not _SECRET.search(name)}


def environment(settings: Mapping[str, str]) -> dict[str, str]:
    """The environment for upstream's code: the user's without secrets, plus the stack's settings."""
    inherited = without_tokens(without_repository())
    for name in ("PYTEST_ADDOPTS", "PYTEST_CURRENT_TEST"):  # They are meant for another pytest.
        inherited.pop(name, None)
    return inherited | dict(settings)


def start_shell(command: str, folder: Path, settings: Mapping[str, str], log: Path) -> subprocess.Popen[bytes]:
    """Start one of the stack's commands. Its first failing line ends it, and `kill` reaches all that it starts."""
    with log.open("wb") as output:
        return subprocess.Popen(
            ["sh", "-ec", command],
            cwd=folder,
            env=environment(settings) | {"PWD": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def kill(process: subprocess.Popen[bytes]) -> None:
    """End a process that leads its own session, and whatever it has left running."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
