"""`doctor`: is the package that a Python really imports patched, and does it work there?

What is particular to an upstream comes from the stack's doctor.py, whose protocol docs/formats.md gives.
"""

from dataclasses import replace
from pathlib import Path

from patchstack.commands.doctor import copies, script
from patchstack.commands.doctor.report import Report
from patchstack.python import interpreter
from patchstack.python.environment import Environment
from patchstack.stack import installing
from patchstack.stack.model import Stack
from patchstack.upstream.sources import Choice


def doctor(stack: Stack, python: Path | None, probe: bool, choice: Choice) -> Report:
    environment = Environment(interpreter.find(python))
    main = copies.examine(stack, choice, environment)
    report = Report(environment.python, main.location, checks=list(main.checks))
    if main.found:
        report.version, report.missing = main.found.pin.version, main.found.missing

    # Whether the package can do with a stock companion, or with none, is for the stack's script to say.
    companions = [copies.examine(other, Choice(), environment) for other in installing.companions(stack)]
    for check in (check for companion in companions if companion.found for check in companion.checks):
        report.checks.append(replace(check, state="warn") if check.state == "fail" else check)

    if script.FILE in stack.files:
        checks, report.probes = script.run(stack.root / script.FILE, environment.python, [main, *companions], probe)
        report.checks += checks
    return report
