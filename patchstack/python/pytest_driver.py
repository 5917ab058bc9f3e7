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
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

if __name__ == "__main__":
    del sys.path[0]  # this file's folder, whose names would shadow the tree's

import pytest


class Driver:
    def __init__(self, events: Path, seconds: float, late: bool) -> None:
        self.events, self.seconds, self.late = events, seconds, late
        self.stderr = os.dup(2)

    def write(self, test: str, state: str, detail: str = "", seconds: float = 0) -> None:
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
                if state in ("setup", "running"):
                    # A kill from outside, as for lack of memory, says nothing about the code.
                    crashed = state == "running" and code != -signal.SIGKILL
                    self.write(test, "crashed" if crashed else "error", f"the process died: {cause}")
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
        known = self.states()
        for item in session.items:
            if item.nodeid not in known:
                self.write(item.nodeid, "waiting")
        if self.late:
            self.supervise()
        waiting = self.waiting()
        session.items[:] = [item for item in session.items if item.nodeid in waiting]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write(nodeid, "setup")
        faulthandler.dump_traceback_later(self.seconds, exit=True, file=self.stderr)

    def pytest_runtest_logfinish(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed:
            item.session.shouldfail = "a fresh process takes the rest"  # shouldstop would render a long traceback
            error = call.excinfo and call.excinfo.value
            beside_the_point = isinstance(error, (ImportError, MemoryError)) or "OutOfMemory" in type(error).__name__
            state = "failed" if call.when == "call" and not beside_the_point else "error"
            if self.states()[item.nodeid] != "failed":
                self.write(item.nodeid, state, _reason(report), report.duration)
        elif report.skipped:
            self.write(item.nodeid, "skipped", _reason(report))
        elif call.when != "teardown":
            self.write(item.nodeid, "running" if call.when == "setup" else "passed", seconds=report.duration)
        return report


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
        driver = Driver(Path(job["events"]), job["seconds"], job["late"])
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
    for module in modules:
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
