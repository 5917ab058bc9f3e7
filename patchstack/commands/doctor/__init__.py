"""`doctor`: is the package that a Python really imports patched, and does it work there?

What is particular to an upstream comes from the stack's doctor.py, whose protocol docs/formats.md gives.
"""

import json
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from patchstack.commands.doctor import contents
from patchstack.engine.replay import replaying
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.python import installed, interpreter
from patchstack.stack.model import Stack
from patchstack.upstream.sources import Choice

SCRIPT = "doctor.py"
SECONDS = 600
UNSAFE = ("fail", "wrong", "crashed")


@dataclass(frozen=True)
class Check:
    """A check is ok, warn or fail; a probe is right, wrong, crashed or skipped. `fix` is a shell command."""

    name: str
    state: str
    detail: str = ""
    fix: str = ""


@dataclass
class Report:
    python: str
    location: Path | None = None
    version: str | None = None
    missing: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    probes: list[Check] = field(default_factory=list)

    @property
    def faults(self) -> list[Check]:
        return [check for check in self.checks + self.probes if check.state in UNSAFE]


def doctor(stack: Stack, python: Path | None, probe: bool, choice: Choice) -> Report:
    report = Report(interpreter.find(python))
    _examine(stack, choice, report)
    if SCRIPT in stack.files:
        script = stack.root / SCRIPT
        listed = subprocess.run([report.python, script], capture_output=True, text=True)
        if listed.returncode:
            raise PatchstackError(f"{script} does not run: {listed.stderr.strip()}", "Use Python 3.9 or newer.")
        names = json.loads(listed.stdout)
        log.info("checking %s", ", ".join(names["checks"]))
        with ThreadPoolExecutor() as pool:
            report.checks += pool.map(lambda name: _ask(report.python, script, name, "fail"), names["checks"])
        for name in names["probes"] if probe else ():
            log.info("probing %s", name)
            report.probes.append(_ask(report.python, script, name, "crashed"))
    return report


def _examine(stack: Stack, choice: Choice, report: Report) -> None:
    project = stack.manifest.upstream.name
    package = project.replace("-", "_").lower()
    pip = f"{shlex.quote(report.python)} -m pip install"
    if not (copies := installed.copies(report.python, package, project)):
        report.checks.append(Check(package, "fail", "it is not installed", f'{pip} "$(patchstack build)"'))
        return
    first, *others = copies
    with replaying(stack, choice) as replay:
        found = contents.examine(replay, first)
        hidden = [copy for copy in others if found.missing and not contents.examine(replay, copy).missing]
    version = found.pin.version
    report.location, report.version, report.missing = first.folder, version, found.missing
    fix = f'{pip} --force-reinstall --no-deps "$(patchstack build --upstream {version})"'
    if found.missing and (hidden or not first.versions):
        # Pip did not put this copy here, or not this one alone, so reinstalling would leave it in front.
        aside = f"mv {shlex.quote(str(first.folder))} {shlex.quote(f'{first.folder}.unpatched')}"
        fix = aside if hidden else f"{aside} && {fix}"
    total = len(found.held) + len(found.missing)
    if not found.missing:
        detail = f"{version} with all {total} patches to its files"
    elif found.held or found.foreign:
        detail = f"{version}, lacking {len(found.missing)} of the {total} patches to its files"
    elif first.record:
        detail = f"stock {version}, written over the patched wheel's files"
    else:
        detail = f"stock {version}" + (": pip installed upstream's own wheel, or put it back" if first.versions else "")
    failed = bool(found.missing)
    report.checks.append(Check(package, "fail" if failed else "ok", f"{detail}, in {first.folder}", fix * failed))
    if found.foreign:
        listed = ", ".join(found.foreign[:3]) + (f" and {len(found.foreign) - 3} more" if found.foreign[3:] else "")
        report.checks.append(Check("files", "warn", f"neither upstream's nor the stack's: {listed}"))
    for copy in others:
        state, which = ("fail", "the patched copy") if copy in hidden else ("warn", "another copy")
        report.checks.append(Check("shadowing", state, f"{first.folder} hides {which} in {copy.folder}"))


def _ask(python: str, script: Path, name: str, on_death: str) -> Check:
    """One check in a process of its own, since a bad extension or a wrapped address can kill it."""
    try:
        done = subprocess.run(
            [python, script, name], capture_output=True, timeout=SECONDS, env=interpreter.environment({})
        )
    except subprocess.TimeoutExpired:
        return Check(name, on_death, f"no answer in {SECONDS} s")
    try:
        return msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=Check)
    except msgspec.DecodeError:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Check(name, on_death, (signal.strsignal(-done.returncode) or "") if done.returncode < 0 else said)
