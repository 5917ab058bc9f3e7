from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    context: typer.Context,
    patch: Annotated[str, typer.Argument(metavar="PATCH", help="The patch to move, as SERIES/FILE.")],
    to: Annotated[
        str | None, typer.Option("--to", "--series", metavar="SERIES", help="To the end of this series; made if new.")
    ] = None,
    before: Annotated[str | None, typer.Option(metavar="PATCH", help="To just before this patch.")] = None,
    after: Annotated[str | None, typer.Option(metavar="PATCH", help="To just after this patch.")] = None,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Move a patch within its series, or into another.

    Its variants and comments go with it. If that would change any pin's files, nothing is moved.

    \b
    Examples:
      patchstack move fixes/limit.patch --before fixes/cache.patch
      patchstack move fixes/limit.patch --to backports
    """
    from patchstack.commands.move import move
    from patchstack.upstream.sources import Choice

    with output.progress(), options.editing(context) as stack:
        result = move(stack, patch, to, before, after, Choice(git=git))
    if json:
        return output.emit_json(result)
    output.say(
        f"{result.name} is number {result.position} of its series; {output.count(len(result.files), 'file')} changed"
    )
