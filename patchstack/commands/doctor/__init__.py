"""`doctor`: is the package that a Python really imports patched, and does it work there?

What is particular to an upstream comes from the stack's doctor.py, whose protocol docs/reference/formats.md gives.
"""

from pathlib import Path

from patchstack.commands.doctor import copies, script
from patchstack.commands.doctor.report import DoctorReport
from patchstack.python import installed
from patchstack.stack import installing
from patchstack.stack.model import Stack
from patchstack.upstream.sources import Choice


def doctor(stack: Stack, python: Path | None, probe: bool, choice: Choice) -> DoctorReport:
    others = installing.companions(stack)
    environment = installed.environment(python, [stack, *others])
    main = copies.examine(stack, choice, environment)
    report = DoctorReport(environment.python, main.location, checks=list(main.checks))
    if main.found:
        report.version, report.missing = main.found.pin.version, main.found.missing

    companions = [copies.examine_companion(other, environment) for other in others]
    report.checks += [check for companion in companions for check in companion.checks]
    if hook := stack.hook(script.FILE):
        checks, report.probes = script.run(hook, environment.python, [main, *companions], probe)
        report.checks += checks
    return report
