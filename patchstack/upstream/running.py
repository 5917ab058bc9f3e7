"""Running upstream's code: its builds and its tests."""

import os
import re
import signal
import subprocess
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from patchstack.git.objects import Tree
from patchstack.git.repo import without_repository
from patchstack.upstream import submodules
from patchstack.upstream.sources import Sources

# The earliest time that a zip file can hold in every time zone: 2 January 1980.
FIXED_TIME = 315619200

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


def last_line(output: bytes) -> str:
    """Where a script puts its answer, and Python its error."""
    return output.decode(errors="replace").strip().rpartition("\n")[2]


def write_tree(sources: Sources, tree: Tree, folder: Path, patched: Collection[str] = ()) -> Path:
    """Write a tree to build or test in, with its submodules, and return its folder.

    Upstream's files all get one time and the patched ones a later one. So make regenerates a file that a tarball
    ships, such as `configure`, only if a patch has changed its source.
    """
    tree = submodules.expand(sources, tree)
    sources.objects.extract(tree, folder)
    for path in tree:
        when = FIXED_TIME + (2 if path in patched else 0)
        os.utime(folder / path, (when, when), follow_symlinks=False)
    return folder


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
