"""Running a stack's tests in a tree: with its own command if it names one, else with pytest."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from patchstack.git.objects import Change
from patchstack.python import interpreter
from patchstack.python.environment import Environment
from patchstack.python.layout import Layout
from patchstack.python.pytest_pool import PytestPool
from patchstack.stack.manifest import TestSettings
from patchstack.upstream import shell_tests
from patchstack.upstream.outcomes import Outcome

PREPARE, COMMAND = "prepare", "command"  # the ids of the outcomes of the stack's own commands


def is_test(settings: TestSettings, path: str) -> bool:
    """Whether a path belongs to a patch's tests, rather than to its fix."""
    return any(fnmatchcase(path, pattern) for pattern in settings.files)


def test_files(settings: TestSettings, change: Change) -> list[str]:
    """The test files to run for a change. For pytest, a file with another name than test_*.py is only a helper."""
    tests = sorted(path for path, (_, new) in change.items() if new and is_test(settings, path))
    if settings.command:
        return tests
    return [path for path in tests if re.fullmatch(r"test_.*\.py|.*_test\.py", path.rpartition("/")[2])]


class Runner:
    def __init__(self, settings: TestSettings, device: Literal["cpu", "cuda"], python: Path | None = None) -> None:
        self.settings, self.device = settings, device
        on_device = settings.cuda if device == "cuda" else settings.cpu
        executable = interpreter.find(python)
        needed = settings.requires if settings.command else ["pytest", *settings.requires]
        self.versions = Environment(executable).require(needed) if needed else {}
        self._shell = shell_tests.Shell({"PYTHON": executable, **on_device.env})
        self._pytest = PytestPool(executable, on_device, settings.paths, fork_late=device == "cpu")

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
        """Prepare the tree in `folder`, and run these of its test files."""
        return (self.prepare(folder, files) or self.run_prepared(folder, files, Layout())) if files else []

    def prepare(self, folder: Path, files: Sequence[str]) -> list[Outcome]:
        """Run the stack's `prepare`, if it has one. Returns its outcome if it fails, and else nothing."""
        if not self.settings.prepare:
            return []
        outcome = self._shell.run(PREPARE, shell_tests.with_files(self.settings.prepare, files), folder.resolve())
        if outcome.state == "passed":
            return []
        return [outcome if outcome.state == "skipped" else replace(outcome, state="error")]

    def run_prepared(
        self, folder: Path, files: Sequence[str], layout: Layout, only: str | None = None, first_failure: bool = False
    ) -> list[Outcome]:
        """Pytest can spare tests: all but the one with the id `only`, or all after the `first_failure`."""
        folder = folder.resolve()
        if not self.settings.command:
            return self._pytest.run(folder, [only.partition("::")[0]] if only else files, layout, only, first_failure)
        if report := self.settings.junit and folder / self.settings.junit:
            report.unlink(missing_ok=True)
        whole = self._shell.run(COMMAND, shell_tests.with_files(self.settings.command, files), folder)
        return shell_tests.read_junit(report, whole) if report else [whole]

    def stop(self) -> None:
        """End the runs that other threads are waiting for."""
        self._shell.stop()
        self._pytest.stop()
