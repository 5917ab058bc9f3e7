import shlex
import sys
from contextlib import ExitStack, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import doctor as doctor_command
from patchstack.cli import options, output
from patchstack.errors import PatchstackError

if TYPE_CHECKING:
    from patchstack.commands.install.plans import InstallPlan

PYTHON = "The environment, or its Python. Default: the one that runs patchstack, or the activated one."
UPSTREAM = "A pin, a family, or main. Default: the installed release, else the newest that fits."


def command(
    context: typer.Context,
    python: Annotated[Path | None, typer.Option(metavar="PATH", help=PYTHON)] = None,
    upstream: Annotated[str | None, typer.Option(metavar="SPEC", help=UPSTREAM)] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and change nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Put back what was there before. Needs no network.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Go ahead where that drops another stack's patches, or your own changes.")
    ] = False,
    break_system_packages: Annotated[
        bool, typer.Option("--break-system-packages", help="Change an externally managed Python, as pip's flag does.")
    ] = False,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Put the fixes into a Python environment, then check it with `doctor`.

    Shows its plan first. Keeps compiled extensions, and changes no other installed package. In a uv project it also
    puts the wheels into pyproject.toml and uv.lock.

    \b
    Examples:
      patchstack install --python ~/train/bin/python
      patchstack install --upstream v2.3.1 --yes
      patchstack install --undo
    """
    from patchstack.commands import install
    from patchstack.commands.doctor import doctor
    from patchstack.upstream.sources import Choice

    if undo and upstream:
        raise PatchstackError("--undo puts back what was there, so it takes no --upstream", "Drop one of them.")
    stack, choice, report = options.stack(context), Choice(git=git), None
    with ExitStack() as held:
        with output.progress():
            if undo:
                plan, carry_out = held.enter_context(install.undo(stack, python, dry_run))
            else:
                plan, carry_out = held.enter_context(
                    install.install(stack, python, upstream, choice, dry_run, replace, break_system_packages)
                )
        if not json or not (yes or dry_run):
            _show(plan, to_stderr=json)
        if plan.changes and not dry_run:
            if not yes:
                _ask()
            with output.progress():
                carry_out()
                held.close()  # This says what is kept.
    output.note(_outcome(plan, dry_run, undo))

    if not (dry_run or undo):
        with output.progress():
            report = doctor(stack, Path(plan.python), False, choice)
    if json:
        changed = bool(plan.changes) and not dry_run
        output.emit_json({**vars(plan), "changed": changed, "doctor": report and doctor_command.document(report)})
    elif report:
        doctor_command.show(report)
    if report:
        doctor_command.require_safe(report)


def _show(plan: "InstallPlan", to_stderr: bool) -> None:
    rows = []
    for step in plan.steps:
        versions = " -> ".join(dict.fromkeys(filter(None, [step.old, step.new])))
        rows.append([step.action, step.name, versions])
        rows += [["", "", f"  {note}"] for note in step.notes]
    with redirect_stdout(sys.stderr) if to_stderr else nullcontext():
        if rows:
            output.table(["plan", "package", str(plan.site)], rows)


def _ask() -> None:
    try:
        agreed = typer.confirm("Go ahead?", err=True)
    except typer.Abort:
        output.note("")
        agreed = False
    if not agreed:
        raise PatchstackError("the plan was not agreed to, so nothing was changed", "To go ahead unasked, add --yes.")


def _outcome(plan: "InstallPlan", dry_run: bool, undo: bool) -> str:
    if not plan.changes:
        return f"there is nothing to {'undo' if undo else 'change'} in {plan.site}"
    if dry_run:
        return "a dry run: nothing was changed"
    if undo:
        return "undone"
    return output.hint(f"installed; to go back: patchstack install --undo --python {shlex.quote(plan.python)}")
