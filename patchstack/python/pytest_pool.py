"""Running pytest in a tree, with an outcome for every test whatever happens to the process."""

import json
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import msgspec

from patchstack.errors import PatchstackError
from patchstack.python.layout import Layout
from patchstack.stack.manifest import Device
from patchstack.upstream import running
from patchstack.upstream.outcomes import DETAIL_CHARACTERS, SECONDS_PER_TEST, Outcome

DRIVER = Path(__file__).with_name("pytest_driver.py")


class PytestPool:
    """Processes of pytest_driver.py, which have the slow modules imported. There is one for each run at a time."""

    def __init__(self, python: str, settings: Device, paths: Sequence[str], fork_late: bool) -> None:
        self.python, self.settings, self.paths, self.fork_late = python, settings, paths, fork_late
        self._drivers: list[subprocess.Popen[bytes]] = []
        self._idle: list[subprocess.Popen[bytes]] = []
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the pool)
        self._stopped = False
        weakref.finalize(self, _kill, self._drivers)

    def run(
        self, folder: Path, files: Sequence[str], layout: Layout, only: str | None, first_failure: bool
    ) -> list[Outcome]:
        roots = dict.fromkeys(folder / path for path in (*self.paths, "", "src", *layout.roots))
        with tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
            events, log, scratch = (Path(temporary, name) for name in ("events", "log", "tmp"))
            events.touch()
            log.touch()
            scratch.mkdir()
            args = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
            args += [f"--rootdir={folder}", f"--basetemp={temporary}/files", *self.settings.args]
            self._ask(
                {
                    "folder": folder,
                    "paths": [root for root in roots if root.is_dir()],
                    "patched": layout.modules,
                    "args": args + [f"./{file}" for file in files],
                    "only": only,
                    "first_failure": first_failure,
                    "events": events,
                    "log": log,
                    "tmp": scratch,
                    "seconds": SECONDS_PER_TEST,
                    "late": self.fork_late,
                }
            )
            tail = log.read_text(errors="replace")[-DETAIL_CHARACTERS:]
            seen = (msgspec.json.decode(line, type=Outcome) for line in events.read_bytes().splitlines())
            last = {outcome.id: outcome for outcome in seen}
        outcomes = [
            Outcome(one.id, "error", detail=f"it never ran\n{tail}")
            if one.state in ("waiting", "setup", "running", "teardown")
            else one
            for one in last.values()
        ]
        unheard = [file for file in files if not any(test.partition("::")[0] == file for test in last)]
        return outcomes + [Outcome(file, "error", detail=f"no test was collected\n{tail}") for file in unheard]

    def _ask(self, job: dict[str, object]) -> None:
        """Have an idle driver, or a new one, do the run."""
        if self._stopped:
            raise PatchstackError("the tests were stopped")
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
            said = running.last_line(self._errors.read())
            raise PatchstackError(
                f"{self.python} ended before the tests did: {said or 'it was killed'}",
                "Check that it can import pytest and the modules under `preload` in stack.toml.",
            )
        self._idle.append(driver)

    def _start(self) -> subprocess.Popen[bytes]:
        driver = subprocess.Popen(
            [self.python, DRIVER, *self.settings.preload],
            env=running.environment(self.settings.env),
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
        self._stopped = True
        self._idle.clear()
        _kill(self._drivers)


def _kill(drivers: list[subprocess.Popen[bytes]]) -> None:
    while drivers:
        running.kill(drivers.pop())
