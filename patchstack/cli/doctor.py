from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import options, output
from patchstack.errors import CheckFailed

if TYPE_CHECKING:
    from patchstack.commands.doctor.report import DoctorReport


def command(
    context: typer.Context,
    python: options.Python = None,
    probe: Annotated[bool, typer.Option("--probe", help="Also run known-answer checks on the GPU.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning or a skipped probe too.")] = False,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Check that the package a Python really imports is patched, and works.

    Exits 1 when the install is unsafe, and prints the command that mends it.

    \b
    Examples:
      patchstack doctor --python ~/train/bin/python && ~/train/bin/python train.py
      patchstack doctor --probe --strict
    """
    from patchstack.commands.doctor import doctor
    from patchstack.upstream.sources import Choice

    with output.progress():
        report = doctor(options.stack(context), python, probe, Choice(git=git))
    if json:
        output.emit_json(document(report, strict))
    else:
        show(report)
    require_safe(report, strict)


def document(report: "DoctorReport", strict: bool = False) -> dict[str, object]:
    return {"ok": not report.faults and not (strict and report.doubts), **vars(report)}


def show(report: "DoctorReport") -> None:
    rows = [
        [check.state, check.name, check.detail + ("; only a warning" if check.advisory and check.fix else "")]
        for check in report.checks + report.probes
    ]
    output.table(["", "check", report.python], rows)
    by_series: dict[str, list[str]] = {}
    for series, _, file in (name.partition("/") for name in report.missing):
        by_series.setdefault(series, []).append(file)
    for series, files in by_series.items():
        output.say(f"missing from {series}: {', '.join(files)}")
    told = {"", *(check.fix for check in report.faults)}
    for check in report.doubts:
        if check.fix not in told:
            output.say(f"for {check.name}: {output.hint(check.fix)}")
            told.add(check.fix)


def require_safe(report: "DoctorReport", strict: bool = False) -> None:
    if failed := report.faults or (report.doubts if strict else []):
        verdict = "this install is unsafe" if report.faults else "this install does not pass --strict"
        fixes = dict.fromkeys(check.fix for check in failed if check.fix)
        raise CheckFailed(
            f"{verdict}: {', '.join(dict.fromkeys(check.name for check in failed))}",
            "\n".join(f"Run: {fix}" for fix in fixes),
        )
