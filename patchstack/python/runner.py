"""Running test files in a tree, with an outcome for every test whatever happens to the process."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import msgspec

from patchstack.errors import PatchstackError
from patchstack.git.objects import Change
from patchstack.python import interpreter
from patchstack.stack.manifest import TestSettings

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
        self._drivers: list[subprocess.Popen[bytes]] = []
        self._idle: list[subprocess.Popen[bytes]] = []
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the runner)
        weakref.finalize(self, _kill, self._drivers)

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
        with tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
            events, log = Path(temporary, "events"), Path(temporary, "log")
            events.touch()
            log.touch()
            args = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
            args += [f"--rootdir={folder}", f"--basetemp={temporary}/files", *self.settings.args]
            self._ask(
                {
                    "folder": folder,
                    "paths": [path for path in (folder, folder / "src") if path.is_dir()],
                    "args": args + [f"./{file}" for file in files],
                    "events": events,
                    "log": log,
                    "seconds": SECONDS_PER_TEST,
                    "late": self.device == "cpu",
                }
            )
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

    def _ask(self, job: dict[str, object]) -> None:
        """Have an idle driver, or a new one, do the run."""
        try:
            driver = self._idle.pop()
        except IndexError:
            driver = self._start()
        assert driver.stdin and driver.stdout
        try:
            driver.stdin.write(json.dumps(job, default=str).encode() + b"\n")
            answered = driver.stdout.readline()
        except BrokenPipeError:
            answered = b""
        if not answered:
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise PatchstackError(
                f"{self.python} ended before the tests did: {said or 'it was killed'}",
                "Check that it can import pytest and the modules under `preload` in stack.toml.",
            )
        self._idle.append(driver)

    def _start(self) -> subprocess.Popen[bytes]:
        driver = subprocess.Popen(
            [self.python, DRIVER, *self.settings.preload],
            env=interpreter.environment(self.settings.env),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        self._drivers.append(driver)
        return driver

    def stop(self) -> None:
        """End the drivers, and with them the runs that other threads are waiting for."""
        self._idle.clear()
        _kill(self._drivers)


def _kill(drivers: list[subprocess.Popen[bytes]]) -> None:
    while drivers:
        driver = drivers.pop()
        with suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGKILL)
        driver.wait()
