"""`pytest --triton-audit`. pytest loads this module on every run, so until it is asked for it only adds options."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("triton-audit", "finding 32-bit overflows in Triton kernels (patchstack)").addoption
    add("--triton-audit", action="store_true", help="Run the tests with no GPU, and grow them until a kernel wraps.")
    for name, metavar, type_, text in (
        ("source", "DIR", Path, "The library's folder. Default: the packages whose kernels were launched."),
        ("baseline", "FILE", Path, "Findings that are accepted, and do not fail the run."),
        ("sarif", "FILE", Path, "Write the findings as SARIF."),
        ("json", "FILE", Path, "Write the whole result as JSON."),
        ("fix", "FILE", Path, "Write a patch that mends the wraps."),
        ("budget", "SECONDS", float, "Processor time for each kernel at one shape, and for growing each test."),
    ):
        add(f"--triton-audit-{name}", metavar=metavar, type=type_, help=text)
    add("--triton-audit-accept", action="store_true", help="Write this run's findings to the baseline.")
    add("--triton-audit-strict", action="store_true", help="Fail on warnings and on what was not analysed, too.")
    add("--triton-audit-every-case", action="store_true", help="Also run the cases that differ only in sizes.")
    add(
        "--triton-audit-item",
        metavar="FILE:LINE=N",
        action="append",
        help="What the host gets when it reads a tensor at that line. Repeatable.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py, since a library asks about the GPU as it is imported."""
    options = early_config.known_args_namespace
    if not options.triton_audit:
        for name, value in vars(options).items():
            if name.startswith("triton_audit_") and value:
                raise pytest.UsageError(f"--{name.replace('_', '-')} goes only with --triton-audit")
        return
    if not (find_spec("torch") and find_spec("triton")):
        raise pytest.UsageError("--triton-audit needs torch and Triton. Run: pip install torch triton")

    import os

    from patchstack.errors import PatchstackError

    os.environ.pop("TRITON_INTERPRET", None)  # Kernels are read here, never run.
    try:
        from patchstack.audit.suite.plugin import start

        start(early_config)
    except PatchstackError as error:
        raise pytest.UsageError(f"{error.problem}\n{error.hint}") from None
