from typing import Annotated

import typer

from patchstack.cli import diff, options, output, rebase


def command(
    context: typer.Context,
    without: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Switch off this inherited patch or series. Repeatable.")
    ] = None,
    git: options.GitUrl = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")] = False,
    resume: options.Continue = False,
    skip: Annotated[bool, typer.Option("--skip", help="Go on without the patch, wherever it conflicts.")] = False,
    abort: options.Abort = False,
    json: options.Json = False,
) -> None:
    """Take the newer state of the stack that this one extends, and carry your patches over it.

    A patch of yours that the other stack has taken retires. A conflict leaves a git checkout in build/update, and
    patches/ as it was.

    \b
    Examples:
      patchstack update --dry-run
      patchstack update --without fixes/limit.patch
      patchstack update --continue        after resolving a conflict and `git add`
    """
    from patchstack.commands import update

    goes_on = options.goes_on(context, "without", "git", "dry_run")
    stack = options.stack(context, writable=True)
    if abort:
        return rebase.give_up("update", stack, json)
    with output.progress():
        result = update.resume(stack, skip) if goes_on else update.start(stack, git, without or (), dry_run)
    if json:
        output.emit_json(result)
    else:
        lines = [f"pinned    {pin}" for pin in result.pins_added] + [f"unpinned  {pin}" for pin in result.pins_removed]
        lines += [diff.heading(patch) for patch in result.inherited]
        lines += ["your patches:", *rebase.patch_lines(result)] if result.patches else []
        if not result.conflicts:
            changed = f"{output.count(len(result.files), 'file')} {'would change' if dry_run else 'changed'}"
            lines.append(changed if result.files else "up to date")
        output.say("\n".join(lines))
    rebase.raise_conflict("update", result)
