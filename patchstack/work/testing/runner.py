"""Running test files in a tree, with an outcome for every test whatever happens to the process."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import msgspec

from patchstack.git.objects import Change
from patchstack.stack.manifest import TestSettings
from patchstack.work import interpreter

DRIVER = Path(__file__).with_name("pytest_driver.py")
SECONDS_PER_TEST = 1200

FAILURES = ("failed", "crashed")


@dataclass(frozen=True)
class Outcome:
    """`state` is passed, failed, crashed, skipped, deselected, or error: the test did not get to run its check."""

    id: str
    state: str
    seconds: float = 0
    detail: str = ""

    @property
    def reason(self) -> str:
        """The line of `detail` that says the most."""
        raised = re.search(r"(?m)^E +(\S.*)", self.detail)
        return raised[1] if raised else self.detail.strip().partition("\n")[0]


def is_test(settings: TestSettings, path: str) -> bool:
    """Whether a path belongs to a patch's tests, rather than to its fix."""
    return any(fnmatchcase(path, pattern) for pattern in settings.files)


def test_files(settings: TestSettings, change: Change) -> list[str]:
    """The files that pytest should run for a change."""
    tests = (path for path, (_, new) in change.items() if new and is_test(settings, path))
    return sorted(path for path in tests if re.fullmatch(r"test_.*\.py|.*_test\.py", path.rpartition("/")[2]))


def all_pass(outcomes: Sequence[Outcome]) -> bool:
    """Whether some test passed and none went wrong."""
    states = {outcome.state for outcome in outcomes}
    return "passed" in states and states <= {"passed", "skipped", "deselected"}


class Runner:
    def __init__(self, settings: TestSettings, device: Literal["cpu", "cuda"], python: Path | None = None) -> None:
        self.device = device
        self.settings = settings.cuda if device == "cuda" else settings.cpu
        self.python = interpreter.find(python)
        self.versions = interpreter.require(self.python, ["pytest", *settings.requires])
        self._running: set[subprocess.Popen[bytes]] = set()

    def describe(self) -> str:
        """The hardware and versions that the results hold for."""
        hardware = "CPU"
        if self.device == "cuda":
            hardware = "unknown GPU"
            if shutil.which("nvidia-smi"):
                query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
                done = subprocess.run(query, capture_output=True, text=True)
                hardware = hardware if done.returncode else done.stdout.partition("\n")[0]
        return ", ".join([hardware, *(f"{name} {version}" for name, version in self.versions.items())])

    def run(self, folder: Path, files: Sequence[str]) -> list[Outcome]:
        if not files:
            return []
        folder = folder.absolute()
        paths = [str(path) for path in (folder, folder / "src") if path.is_dir()]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        env = interpreter.environment({"PYTHONPATH": os.pathsep.join(paths), **self.settings.env})
        with tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
            events, log = Path(temporary, "events"), Path(temporary, "log")
            events.touch()
            command = [self.python, str(DRIVER), str(events), str(SECONDS_PER_TEST)]
            command += ["early" if self.device == "cuda" else "late", "-q", "--tb=short", "-p", "no:cacheprovider"]
            command += ["--continue-on-collection-errors", f"--rootdir={folder}", f"--basetemp={temporary}/files"]
            command += [*self.settings.args, *(f"./{file}" for file in files)]
            with log.open("wb") as out:
                process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=out,
                    start_new_session=True,
                )
            self._running.add(process)
            try:
                process.wait()
            finally:
                self._running.discard(process)
                _kill(process)
            tail = log.read_text(errors="replace")[-4000:]
            seen = (msgspec.json.decode(line, type=Outcome) for line in events.read_bytes().splitlines())
            last = {outcome.id: outcome for outcome in seen}
        outcomes = [
            Outcome(one.id, "error", detail=f"it never ran\n{tail}")
            if one.state in ("waiting", "setup", "running")
            else one
            for one in last.values()
        ]
        unheard = [file for file in files if not any(test.partition("::")[0] == file for test in last)]
        return outcomes + [Outcome(file, "error", detail=f"no test was collected\n{tail}") for file in unheard]

    def stop(self) -> None:
        """End the runs that other threads are waiting for."""
        for process in list(self._running):
            _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
