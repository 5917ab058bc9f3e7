"""The hooks that gather the tests' results, show them, write the files that were asked for, and set the exit code."""

import json
from argparse import Namespace
from pathlib import Path

import msgspec
import pytest

from patchstack.audit.fix import mend
from patchstack.audit.launch import Launch
from patchstack.audit.suite import baseline, sarif
from patchstack.audit.suite.results import Summary, TestResult, summarise, text_of
from patchstack.errors import PatchstackError

RESULT = "triton_audit"  # The attribute of pytest's report that holds a TestResult as JSON.
REPEAT = "an earlier case had the same options"
NO_KERNEL = "the cases before it launched no Triton kernel"


def test_places(files: set[Path], root: Path) -> set[Path]:
    """Where the tests and their helpers are: the outermost folder named `test` or `tests`, or else the file itself."""
    return {
        next((up for up in reversed(file.parents) if up.name in ("test", "tests") and up.is_relative_to(root)), file)
        for file in files
    }


class Reporter:
    def __init__(self, options: Namespace, launches: list[Launch]) -> None:
        self._options, self._launches = options, launches
        self._results: dict[str, TestResult] = {}
        self._text = ""
        file = options.triton_audit_baseline
        if options.triton_audit_accept and not file:
            raise PatchstackError("--triton-audit-accept has no file to write", "Add --triton-audit-baseline FILE.")
        self._accepted = baseline.read(file) if file and (file.exists() or not options.triton_audit_accept) else set()
        for name in ("baseline", "sarif", "json", "fix", "source"):
            if path := getattr(options, f"triton_audit_{name}"):
                setattr(options, f"triton_audit_{name}", path.absolute())  # A test may change the working folder.
                if not (folder := path if name == "source" else path.parent).exists():
                    raise PatchstackError(f"{folder} does not exist", f"Check --triton-audit-{name}.")

    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.continue_on_collection_errors = True  # One file's missing dependency must not stop the rest.
        config.option.reportchars = "N"
        if self._options.triton_audit_fix and getattr(config.option, "numprocesses", None):
            raise pytest.UsageError("--triton-audit-fix needs every launch in one process. Leave out -n.")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._note_failure(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, RESULT):
            self._results[report.nodeid] = msgspec.json.decode(getattr(report, RESULT), type=TestResult)
        else:
            self._note_failure(report)

    def _note_failure(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            reasons = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            self._results.setdefault(report.nodeid, TestResult(failure=reasons[-1] if reasons else "it failed"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """No test is called passed, since nothing was compared."""
        if hasattr(report, RESULT):
            return ("cut short", "c", "CUT SHORT") if json.loads(getattr(report, RESULT))["failure"] else _AUDITED
        if report.skipped and NO_KERNEL in report.longreprtext:
            return "left out", "", "LEFT OUT"
        return ("repeated", "", "REPEATED") if report.skipped and REPEAT in report.longreprtext else None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        options, root = self._options, session.config.rootpath
        if hasattr(session.config, "workerinput") or session.config.option.collectonly or not self._results:
            return
        places = test_places({root / test.partition("::")[0] for test in self._results}, root)
        summary = summarise(self._results, options.triton_audit_source, places)
        is_whole = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if options.triton_audit_accept and is_whole:
            self._accepted |= {baseline.entry(fault.finding) for fault in summary.faults}
            baseline.write(options.triton_audit_baseline, self._accepted)
        for fault in summary.faults:
            fault.accepted = baseline.entry(fault.finding) in self._accepted
        self._text = text_of(summary, session.config.option.verbose > 0)
        self._write(summary, root)
        if is_whole:
            session.exitstatus = pytest.ExitCode(summary.fails(options.triton_audit_strict))
            if not (summary.past_edge or summary.only_small):
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def _write(self, summary: Summary, root: Path) -> None:
        options = self._options
        documents = {options.triton_audit_json: summary, options.triton_audit_sarif: sarif.document(summary, root)}
        for file, document in documents.items():
            if file:
                file.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
        if options.triton_audit_fix:
            self._text += f"\n\n{mend(self._launches, options.triton_audit_fix)}"

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._text:
            terminalreporter.write_sep("=", "Triton audit")
            terminalreporter.write_line(self._text)


_AUDITED = "audited", ".", "AUDITED"
