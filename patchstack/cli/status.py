from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import options, output
from patchstack.cli.open_prs import Fork
from patchstack.errors import PatchstackError

if TYPE_CHECKING:
    from patchstack.pulls.status import PatchStatus, PullStatus, StatusReport


def command(
    context: typer.Context,
    offline: Annotated[
        bool, typer.Option("--offline", help="Use no network: only what is cached or recorded.")
    ] = False,
    record: Annotated[
        bool, typer.Option("--record", help="Write each pull request's state into its patch's trailers.")
    ] = False,
    track: Annotated[
        list[str] | None,
        typer.Option(metavar="PATCH=PR", help="Record someone else's pull request for this patch. Repeatable."),
    ] = None,
    fork: Fork = None,
    git: options.GitUrl = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a job summary.")] = False,
    json: options.Json = False,
) -> None:
    """Show each patch's pins, its pull request, and whether upstream has it.

    \b
    Examples:
      patchstack status --offline
      patchstack status --record --markdown >> "$GITHUB_STEP_SUMMARY"
      patchstack status --track norm-activation/swiglu-offsets.patch=1020
    """
    from patchstack.pulls import status

    if markdown and json:
        raise PatchstackError("--markdown and --json both ask for stdout", "Drop one of them.")
    with output.progress():
        tracked = status.track(options.stack(context, writable=True), track, offline) if track else []
        report = status.status(options.stack(context, writable=record), fork, git, offline, record)
    report.recorded = sorted({*tracked, *report.recorded})
    if json:
        output.emit_json(report)
    elif markdown:
        output.say(_markdown(report))
    else:
        rows = [[*_cells(row), "; ".join(_pulls(row, link=False)) or row.held or "-"] for row in report.patches]
        output.table(_columns(report), rows)
        for line in _footnotes(report):
            output.say(line)


def _columns(report: "StatusReport") -> list[str]:
    return ["patch", *report.pins, "upstream", "pull request"]


def _cells(row: "PatchStatus") -> list[str]:
    upstream = row.upstream
    if row.release:
        upstream = (
            f"landed in {row.release}"
            if upstream in ("landed", "retired", "unknown")
            else f"{upstream}; was in {row.release}"
        )
    return [row.name, *(cell.replace("not-for-pin", "-") for cell in row.pins.values()), upstream]


def _pull(pull: "PullStatus") -> str:
    facts = [pull.state]
    if pull.reviews and pull.reviews != "none":
        facts.append(pull.reviews.replace("-", " "))
    if pull.checks and pull.checks != "none":
        facts.append(f"checks {pull.checks}")
    if pull.mergeable is not None:
        facts.append("mergeable" if pull.mergeable else "conflicts")
    return ", ".join(facts)


def _pulls(row: "PatchStatus", *, link: bool) -> list[str]:
    return [
        f"[PR {pull.number}]({pull.url}) {_pull(pull)}" if link and pull.url else f"PR {pull.number} {_pull(pull)}"
        for pull in row.pull_requests
    ]


def _footnotes(report: "StatusReport") -> list[str]:
    return [*map(output.hint, report.notes), *(f"Recorded in {path}" for path in report.recorded)]


def _markdown(report: "StatusReport") -> str:
    from patchstack.forge.markdown import inline, table

    rows = [
        [*map(inline, _cells(row)), "<br>".join(_pulls(row, link=True)) or inline(row.held or "-")]
        for row in report.patches
    ]
    return "\n\n".join([table([inline(name) for name in _columns(report)], rows), *map(inline, _footnotes(report))])
