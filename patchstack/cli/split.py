from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from patchstack.cli import options, output
from patchstack.errors import CheckFailed

if TYPE_CHECKING:
    from patchstack.pulls.split import SplitResult

By = Annotated[Literal["file", "series"], typer.Option(help="One branch per mended source file, or per series.")]
OnlySeries = Annotated[
    list[str] | None, typer.Option("--series", metavar="NAME", help="Only the patches of this series. Repeatable.")
]


def command(
    context: typer.Context,
    by: By = "file",
    series: OnlySeries = None,
    patch: options.OnlyPatch = None,
    dest: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A repository, made if need be. Default: build/NAME-split.")
    ] = None,
    git: options.GitUrl = None,
    onto: Annotated[str | None, typer.Option(metavar="REF", help="Default: upstream's default branch.")] = None,
    test: Annotated[bool, typer.Option("--test", help="Run each branch's tests on that branch alone.")] = False,
    device: options.Device = "cpu",
    python: options.Python = None,
    json: options.Json = False,
) -> None:
    """Make one branch per pull request, each standing alone on upstream.

    A patch that conflicts with upstream holds up only itself and those that need it. The exit code is then 3.

    \b
    Examples:
      patchstack split --test
      patchstack split --series norm-activation
      patchstack split --by series --dest ~/src/mamba
    """
    from patchstack.pulls.split import raise_conflicts, split
    from patchstack.python.runner import Runner

    stack = options.stack(context)
    with output.progress():
        tester = Runner(stack.manifest.test, device, python) if test else None
        result = split(stack, by, dest, git, onto, tester, stack.chosen(series, patch))
    if json:
        output.emit_json(result)
    else:
        _show(result, test)
    verdicts = {branch.name: branch.test.verdict for branch in result.branches if branch.test}
    if failed := [name for name, verdict in verdicts.items() if verdict == "failed"]:
        raise CheckFailed(
            f"tests fail on {', '.join(failed)}",
            "If a patch needs another, give it `Depends-On:`; if its files belong together, `Keep-Together:`.",
        )
    raise_conflicts(result.held, result.onto)
    if verdicts and "passed" not in verdicts.values():
        raise CheckFailed(f"no test ran on {device}", "Check --device, and that the patches add test files.")


def _show(result: "SplitResult", tested: bool) -> None:
    rows = []
    for branch in result.branches:
        for case in branch.test.tests if branch.test else []:
            if case.state not in ("passed", "skipped"):
                output.say(f"--- {branch.name}: {case.id}: {case.state}\n{case.detail}\n")
        verdict = [branch.test.verdict] if branch.test else []
        rows.append([branch.name, branch.commit[:10], *verdict, " ".join(branch.files)])
    output.table(["branch", "commit", *(["tests"] if tested else []), "files"], rows)
    for held in result.held:
        output.say(f"{held.state}: {held.patch}: {held.reason}")
    for name in result.removed:
        output.say(f"removed: {name}")
    changed = sum(branch.changed for branch in result.branches)
    output.say(f"{output.count(len(rows), 'branch')} on {result.onto[:10]} in {result.dest}; {changed} changed")
