from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import options, output
from patchstack.cli.split import By, OnlySeries
from patchstack.errors import Conflict, PatchstackError

if TYPE_CHECKING:
    from patchstack.pulls.open_prs import PullPlan

Fork = Annotated[
    str | None,
    typer.Option(metavar="OWNER/REPO", help="Your fork of upstream. Default: the token's owner's, by upstream's name."),
]


def command(
    context: typer.Context,
    fork: Fork = None,
    by: By = "file",
    series: OnlySeries = None,
    patch: options.OnlyPatch = None,
    max_open: Annotated[int, typer.Option(min=0, metavar="N", help="Have at most this many open at once.")] = 3,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan, titles and bodies; change nothing. Needs no token.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Push the branches to your fork, open the next pull requests, and update the open ones.

    The token comes from GH_TOKEN, GITHUB_TOKEN or `gh auth token`. GITHUB_API_URL selects another server.

    \b
    Examples:
      patchstack open-prs --dry-run
      patchstack open-prs --patch norm-activation/swiglu-offsets.patch
      patchstack open-prs --fork my-team/mamba --max-open 2 --yes
    """
    from patchstack.pulls.open_prs import carry_out, planning
    from patchstack.pulls.split import raise_conflicts

    stack = options.stack(context)
    chosen = stack.chosen(series, patch)
    recorded: list[str] = []
    with ExitStack() as held:
        with output.progress():
            plan = held.enter_context(planning(stack, fork, by, max_open, git, dry_run, chosen))
        _warn_of_overlaps(plan)
        if not dry_run:
            if plan.todo and not yes:
                _ask(plan)
            with output.progress():
                recorded = carry_out(plan)
    if json:
        output.emit_json(_document(plan, dry_run, recorded))
    else:
        _show(plan, dry_run, recorded)
    if not dry_run and (blocked := [step.head for step in plan.steps if step.action == "blocked"]):
        raise Conflict(
            f"not pushed, because of commits that patchstack did not make: {', '.join(blocked)}",
            "Take their change into the patch (patchstack apply, then export), or push to that branch yourself.",
        )
    raise_conflicts(plan.made.layout.held, plan.made.onto)


def _warn_of_overlaps(plan: "PullPlan") -> None:
    steps = [step for step in plan.steps if step.overlaps and step.action != "queued"]
    for step in steps:
        output.note(f"Other people's open pull requests change the same lines as {step.head}:")
        for other in step.overlaps:
            title = "".join(filter(str.isprintable, other.title))  # A stranger's text must not steer the terminal.
            output.note(f"  {other.url} by {other.author or 'a deleted account'}: {title} ({', '.join(other.places)})")
    if steps:
        output.note("If one of them is the same fix, record it: patchstack status --track SERIES/FILE.patch=NUMBER")


def _ask(plan: "PullPlan") -> None:
    assert plan.fork
    output.note(f"From {plan.fork.repository.full_name} to {plan.fork.upstream}:")
    for step in plan.todo:
        output.note(f"  {step.action:6} {step.head}: {step.wording.title}")
    try:
        agreed = typer.confirm("Go on?", err=True)
    except typer.Abort:
        agreed = False
    if not agreed:
        raise PatchstackError("nothing was pushed or opened", "Answer y, or pass --yes. --dry-run shows the bodies.")


def _document(plan: "PullPlan", dry_run: bool, recorded: list[str]) -> dict[str, object]:
    steps = [
        {
            "branch": step.head,
            "action": step.action,
            "number": step.link and step.link.number,
            "url": step.link and step.link.url,
            "note": step.note,
            "patches": [patch.name for patch in step.branch.patches],
            "files": step.branch.files,
            "overlaps": step.overlaps,
            "title": step.wording.title,
            "body": step.wording.body,
        }
        for step in plan.steps
    ]
    fork = plan.fork and plan.fork.repository.full_name
    return {
        "dry_run": dry_run,
        "fork": fork,
        "pull_requests": steps,
        "held": plan.made.layout.held,
        "recorded": recorded,
    }


def _show(plan: "PullPlan", dry_run: bool, recorded: list[str]) -> None:
    for step in plan.todo if dry_run else []:
        output.say(f"=== {step.action} {step.head}\n{step.wording.title}\n\n{step.wording.body}\n")
    done = {} if dry_run else {"open": "opened", "update": "updated"}
    rows = [
        [done.get(step.action, step.action), step.head, step.link.url or step.link if step.link else "", step.note]
        for step in plan.steps
    ]
    rows += [[held.state, held.patch, "", held.reason] for held in plan.made.layout.held]
    output.table(["", "branch or patch", "pull request", ""], rows)
    if recorded:
        output.say(f"Recorded in {output.count(len(recorded), 'patch')} under {plan.stack.root}; commit that.")
