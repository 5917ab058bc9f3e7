from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import options, output
from patchstack.errors import Conflict

if TYPE_CHECKING:
    from patchstack.commands.rebase import RebaseResult
    from patchstack.stack.model import Stack


def command(
    context: typer.Context,
    onto: Annotated[
        str | None, typer.Option(metavar="REF", help="A pin, tag, branch or commit. Default: upstream's main branch.")
    ] = None,
    git: options.GitUrl = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Judge the patches, and change nothing.")] = False,
    resume: options.Continue = False,
    skip: Annotated[bool, typer.Option("--skip", help="Go on, and retire the patch that conflicts.")] = False,
    abort: options.Abort = False,
    no_explain: Annotated[
        bool, typer.Option("--no-explain", help="Neither bisect for a conflict's cause nor try its tests on upstream.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Move the stack to a newer upstream, and retire what upstream has taken.

    Each patch is clean, landed, partial or in conflict. A conflict leaves a git checkout in build/rebase, and patches/
    as it was. Older pins keep the trees that they had.

    \b
    Examples:
      patchstack rebase --dry-run         what would upstream's main do to the patches?
      patchstack rebase --onto v2.4.0
      patchstack rebase --continue        after resolving a conflict and `git add`
    """
    from patchstack.commands import rebase

    goes_on = options.goes_on(context, "onto", "git", "dry_run")
    stack = options.stack(context, writable=not dry_run)
    if abort:
        return give_up("rebase", stack, json)
    with output.progress():
        if goes_on:
            result = rebase.resume(stack, skip, explain=not no_explain)
        else:
            result = rebase.start(stack, onto, git, dry_run, explain=not no_explain)
    if json:
        output.emit_json(result)
    else:
        _show(result, dry_run)
    raise_conflict("rebase", result)


def give_up(command: str, stack: "Stack", json: bool) -> None:
    from patchstack.commands import rebase

    with output.progress():
        folder, kept = rebase.abort(stack, command)
    if json:
        return output.emit_json({"removed": folder, "kept": kept})
    return output.say(f"gave up the {command}" + ("" if kept else f"; removed {folder}"))


def raise_conflict(command: str, result: "RebaseResult") -> None:
    if result.conflicts:
        first = result.conflicts[0]
        task = f"check where git has put {first.name}, mend that" if first.doubts else f"resolve {first.name}"
        raise Conflict(
            f"{output.count(len(result.conflicts), 'patch')} cannot go onto {result.onto}; patches/ is unchanged",
            f"In {result.checkout}, {task} and `git add` the files.\n"
            f"Then run `patchstack {command} --continue`; or --skip to retire the patch, or --abort."
            if result.checkout
            else "Run it without --dry-run for a checkout to resolve that in.",
        )


def patch_lines(result: "RebaseResult") -> list[str]:
    lines = []
    for patch in result.patches:
        lines += [f"{patch.state:8} {patch.name}", *(f"{'':10} {remark}" for remark in patch.remarks())]
    return lines


def _show(result: "RebaseResult", dry_run: bool) -> None:
    lines = patch_lines(result)
    if not result.conflicts:
        changed = f"{output.count(len(result.files), 'file')} {'would change' if dry_run else 'changed'}"
        moved = f"{result.old_base} -> {result.onto}" if result.old_base != result.onto else f"already on {result.onto}"
        lines.append(f"{moved}: {changed}")
    output.say("\n".join(lines))
