from typing import Annotated

import typer

from patchstack.cli import options, output
from patchstack.errors import CheckFailed


def command(
    python: options.Python = None,
    probe: Annotated[bool, typer.Option("--probe", help="Also run known-answer checks on the GPU.")] = False,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Check that the package a Python really imports is patched, and works.

    Exits 1 when the install is unsafe.

    \b
    Examples:
      patchstack doctor --python ~/train/bin/python && ~/train/bin/python train.py
      patchstack doctor --probe
    """
    from patchstack.commands.doctor import doctor
    from patchstack.stack import store
    from patchstack.upstream.sources import Choice

    with output.progress():
        report = doctor(store.load(), python, probe, Choice(git=git))
    if json:
        output.emit_json({"ok": not report.faults, **vars(report)})
    else:
        output.table(["", "check", report.python], [[c.state, c.name, c.detail] for c in report.checks + report.probes])
        by_series: dict[str, list[str]] = {}
        for series, _, file in (name.partition("/") for name in report.missing):
            by_series.setdefault(series, []).append(file)
        for series, files in by_series.items():
            output.say(f"missing from {series}: {', '.join(files)}")
        for check in report.checks:
            if check.state == "warn" and check.fix:
                output.say(f"for {check.name}: {check.fix}")
    if report.faults:
        fixes = dict.fromkeys(check.fix for check in report.faults if check.fix)
        raise CheckFailed(
            f"this install is unsafe: {', '.join(dict.fromkeys(check.name for check in report.faults))}",
            "\n".join(f"Run: {fix}" for fix in fixes),
        )
