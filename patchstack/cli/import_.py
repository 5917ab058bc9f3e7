from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import options, output, rebase
from patchstack.errors import PatchstackError

if TYPE_CHECKING:
    from patchstack.commands.importing import ImportResult

_USAGE = "Write one of: import SERIES FILE..., import SERIES --commit REF, import SERIES --from REPO RANGE."


def command(
    context: typer.Context,
    series: Annotated[
        str | None, typer.Argument(metavar="SERIES", help="The series to add to; made if it is new.")
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE...", help="Patch files, an mbox or a quilt folder. With --from, the range."),
    ] = None,
    commit: Annotated[
        list[str] | None,
        typer.Option(metavar="REF", help="Backport upstream's commit, range or pull request (#12). Repeatable."),
    ] = None,
    fork: Annotated[
        str | None, typer.Option("--from", metavar="REPO", help="Take a range of commits, or a branch, from a fork.")
    ] = None,
    resume: options.Continue = False,
    skip: Annotated[bool, typer.Option("--skip", help="Go on without the patch that does not fit.")] = False,
    abort: options.Abort = False,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Add patches to the end of a series.

    Patches that the base pin holds already are passed over. One that does not fit stops the import with exit code 3,
    in a checkout where you can mend it. A pull request that was imported before replaces its earlier version.

    \b
    Examples:
      patchstack import fixes 0001-*.patch
      patchstack import debian ../package/debian/patches
      patchstack import backports --commit e9594ce
      patchstack import theirs --from https://github.com/someone/mamba v2.3.1..their-branch
      patchstack import --continue
    """
    from patchstack.commands import importing
    from patchstack.upstream.sources import Choice

    if options.goes_on(context) + bool(files) + bool(commit) != 1 or (fork is not None and len(files or []) != 1):
        raise PatchstackError("import needs exactly one thing to do", _USAGE)
    if (files or commit) and not series:
        raise PatchstackError("import needs the name of a series", _USAGE)
    name, choice = series or "", Choice(git=git)
    if abort:
        with options.editing(context) as stack:
            return rebase.give_up("import", stack, json)
    with output.progress(), options.editing(context) as stack:
        if commit:
            result = importing.import_commits(stack, name, commit, choice)
        elif files and fork is not None:
            result = importing.import_branch(stack, name, fork, files[0], choice)
        elif files:
            result = importing.import_patches(stack, name, [Path(file) for file in files], choice)
        else:
            result = importing.resume(stack, skip)
    if json:
        return output.emit_json(result)
    _show(result)


def _show(result: "ImportResult") -> None:
    labels = dict.fromkeys(result.replaced, "removed")
    labels |= {name: "updated" if name in labels else "added" for name in result.added}
    others = {"present": result.skipped, "landed": result.landed, "skipped": result.left_out}
    rows = [*labels.items(), *((name, label) for label, names in others.items() for name in names)]
    output.say("\n".join(f"{label:7} {name}" for name, label in rows) or "no patches found")
