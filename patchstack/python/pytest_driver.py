"""Runs pytest so that no test meets what a failed one left behind, and writes what happens as JSON lines.

This is a script for the Python under test, which need not have patchstack:

    python pytest_driver.py MODULE...

It imports the modules once, then takes one run a line on stdin, does it in a fork, and answers with an empty line.

Within a run, tests go to a forked worker, which ends at its first failure or crash; then a new one takes the rest. A
`late` fork comes after collection and so spares the tests' own imports. CUDA does not survive a fork, so there it comes
before pytest starts.
"""

import faulthandler
import gc
import importlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

if __name__ == "__main__":
    del sys.path[0]  # this file's folder, whose names would shadow the tree's

import pytest


class Driver:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.events, self.seconds, self.late = Path(job["events"]), job["seconds"], job["late"]
        self.stderr = os.dup(2)
        self.result: tuple[str, str, float] | None = None  # of the running test so far: state, detail, seconds
        self.beside_the_point = False

    def write(self, test: str, state: str, detail: str = "", seconds: float = 0) -> None:
        detail = detail.replace(f"{self.job['folder']}/", "")
        with self.events.open("a") as file:
            print(json.dumps({"id": test, "state": state, "detail": detail, "seconds": seconds}), file=file)

    def states(self) -> dict[str, str]:
        return {event["id"]: event["state"] for event in map(json.loads, self.events.read_text().splitlines())}

    def waiting(self) -> set[str]:
        return {test for test, state in self.states().items() if state == "waiting"}

    def supervise(self) -> None:
        """Fork workers until every test has run. Only a worker returns."""
        before = None
        while pid := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            for test, state in self.states().items():
                if state in ("setup", "running", "teardown"):
                    # A kill from outside, as for lack of memory, says nothing about the code.
                    crashed = state == "running" and code != -signal.SIGKILL
                    self.write(test, "crashed" if crashed else "error", f"the process died: {cause}")
            if self.job["first_failure"] and {"failed", "crashed"} & set(self.states().values()):
                for test in self.waiting():
                    self.write(test, "deselected")
            if self.waiting() in (before, set()):
                os._exit(0 if code == 0 else 1)
            before = self.waiting()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.write(report.nodeid, "error" if report.failed else "skipped", _reason(report))

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        for item in items:
            self.write(item.nodeid, "deselected")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self.session = session
        known = self.states()
        for item in session.items:
            if item.nodeid not in known and self.job["only"] in (None, item.nodeid):
                self.write(item.nodeid, "waiting")
        if self.late:
            self.supervise()
        waiting = self.waiting()
        session.items[:] = [item for item in session.items if item.nodeid in waiting]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.result = None
        self.write(nodeid, "setup")
        faulthandler.dump_traceback_later(self.seconds, exit=True, file=self.stderr)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[Any]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo and call.excinfo.value
        self.beside_the_point = isinstance(error, (ImportError, MemoryError)) or "OutOfMemory" in type(error).__name__
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Called for a test's set-up, each subtest, the test itself and its teardown. The first failure stands."""
        if self.result and self.result[0] in ("failed", "error"):
            return
        if report.failed:
            self.session.shouldfail = "a fresh process takes the rest"  # shouldstop would render a long traceback
            state = "failed" if report.when == "call" and not self.beside_the_point else "error"
            self.result = state, _reason(report), report.duration
            self.write(report.nodeid, *self.result)
        elif hasattr(report, "context"):  # a subtest that passed or was skipped, in a test that goes on
            return
        elif report.skipped:
            self.result = "skipped", _reason(report), 0
        elif report.when == "setup":
            self.write(report.nodeid, "running")
        elif report.when == "call":
            self.result = "passed", "", report.duration
            self.write(report.nodeid, "teardown")

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        faulthandler.cancel_dump_traceback_later()
        if problem := self.installed_copy():
            self.write(nodeid, "error", problem)
        elif self.result:
            self.write(nodeid, *self.result)

    def installed_copy(self) -> str | None:
        """Says so if a module that the tree holds has been loaded from somewhere else."""
        roots, patched = self.job["paths"], self.job["patched"]
        in_roots = (path.name for root in roots for path in Path(root).glob("*"))
        tops = {name.partition(".")[0] for name in (*patched, *in_roots)}
        tops -= set(getattr(sys, "stdlib_module_names", ()))
        for name, module in list(sys.modules.items()):
            file = name.partition(".")[0] in tops and getattr(module, "__dict__", {}).get("__file__")
            # A test may copy the tree to its own temporary folder, and import that.
            if not file or os.path.realpath(file).startswith(
                (f"{self.job['folder']}/", f"{self.events.parent.resolve()}/")
            ):
                continue
            stems = (Path(root, *name.split(".")) for root in roots)
            if name in patched or any(s.with_suffix(".py").exists() or (s / "__init__.py").exists() for s in stems):
                return (
                    f"it ran the installed {name} in {file}, not the tree's. In stack.toml, name the folder that holds"
                    " it under `test.paths` and keep it out of `preload`; or uninstall that copy"
                )
        return None


def _reason(report: "pytest.TestReport | pytest.CollectReport") -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return str(report.longrepr)[-4000:]


def run(job: dict[str, Any]) -> NoReturn:
    try:
        os.chdir(job["folder"])
        sys.path[:0] = job["paths"]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*job["paths"], os.environ.get("PYTHONPATH")]))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(job["log"], os.O_WRONLY | os.O_APPEND), 1)
        os.dup2(1, 2)
        os.environ["TMPDIR"] = tempfile.tempdir = job["tmp"]
        driver = Driver(job)
        if not driver.late:
            driver.supervise()
        code = pytest.main(job["args"], plugins=[driver])
        sys.stdout.flush()
        os._exit(code)
    finally:
        os._exit(1)


def serve(modules: list[str]) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)
    plugins = importlib.import_module("_pytest.config").default_plugins  # which each run would import anew
    for module in (*(f"_pytest.{name}" for name in plugins), *modules):
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            os.close(answers)
            run(json.loads(line))
        os.waitpid(pid, 0)
        os.write(answers, b"\n")


if __name__ == "__main__":
    serve(sys.argv[1:])
