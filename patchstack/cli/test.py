from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import options, output
from patchstack.errors import CheckFailed

if TYPE_CHECKING:
    from patchstack.commands.prove import ProofReport


def command(
    context: typer.Context,
    upstream: options.Upstream = None,
    series: options.Series = None,
    patch: options.OnlyPatch = None,
    device: options.Device = "cpu",
    prove: Annotated[
        bool, typer.Option("--prove", help="Also run each without its fix, and demand a failure.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="With --prove: without a fix, stop at the first test that proves it.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Runs at once. Default: one a core, or one on cuda.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    python: options.Python = None,
    source: options.Source = None,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Run the patches' tests, and prove that each fix is needed.

    \b
    Examples:
      patchstack test --prove
      patchstack test --prove --device cuda --series ssd-chunk-state --junit report.xml
    """
    from patchstack.cli import junit as junit_xml
    from patchstack.commands import prove as proving
    from patchstack.python.runner import Runner
    from patchstack.upstream.sources import Choice

    stack = options.stack(context)
    if junit:
        junit.parent.mkdir(parents=True, exist_ok=True)
    with output.progress():
        runner = Runner(stack.manifest.test, device, python)
        report = proving.run(stack, upstream, series, patch, Choice(source, git, python), runner, prove, jobs, quick)
    if junit:
        junit.write_bytes(junit_xml.render(report))
    if json:
        output.emit_json({"ok": report.ok, **vars(report)})
    else:
        _show(report)
    if bad := [one.name for one in report.patches if not one.ok]:
        raise CheckFailed(
            f"{output.count(len(bad), 'patch')} not {'proven' if prove else 'passing'}: {', '.join(bad)}",
            f"To look closer: patchstack apply --upstream {upstream or report.version}, then run the tests there.",
        )
    if not report.ok:
        raise CheckFailed(f"no test ran on {device}", "Check --device, and that the patches add test files.")


def _tally(states: Iterable[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(states).most_common()) or "-"


def _show(report: "ProofReport") -> None:
    for one in report.patches:
        for case in one.tests:
            if case.with_fix.state not in ("passed", "skipped"):
                output.say(f"--- {case.id}: {case.with_fix.state}\n{case.with_fix.detail}\n")
    rows = [
        [
            one.name,
            _tally(case.with_fix.state for case in one.tests),
            *([_tally(case.without_fix.state for case in one.tests if case.without_fix)] if report.prove else []),
            f"{one.verdict}: {one.reason}" if one.reason else one.verdict,
        ]
        for one in report.patches
    ]
    output.table(["patch", "with its fix", *(["without"] if report.prove else []), "verdict"], rows)
    output.say(f"{report.version} on {report.environment}: {_tally(one.verdict for one in report.patches)}")
