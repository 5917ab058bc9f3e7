from pathlib import Path
from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    series: Annotated[str, typer.Argument(metavar="SERIES", help="The series to add to; made if it is new.")],
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Patch files, an mbox or a quilt folder.")],
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Add patches to the end of a series.

    \b
    Examples:
      patchstack import fixes 0001-*.patch
      patchstack import debian ../package/debian/patches
    """
    from patchstack.commands.importing import import_patches
    from patchstack.stack import store
    from patchstack.upstream.sources import Choice

    with output.progress(), store.editing() as stack:
        result = import_patches(stack, series, files, Choice(git=git))
    if json:
        return output.emit_json(result)
    lines = [f"added   {name}" for name in result.added] + [f"present {name}" for name in result.skipped]
    output.say("\n".join(lines) or "no patches found")
