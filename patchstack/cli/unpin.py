from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    context: typer.Context,
    pin: Annotated[str, typer.Argument(metavar="PIN", help="Its version, tag or commit id.")],
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Drop a pin, with the variants and retired patches that only it needs.

    Every other pin keeps the tree that it has. The base cannot be dropped: move it first, with `rebase`.

    \b
    Example:
      patchstack unpin 2.2.4
    """
    from patchstack.commands.unpin import unpin
    from patchstack.upstream.sources import Choice

    with output.progress(), options.editing(context) as stack:
        result = unpin(stack, pin, Choice(git=git))
    if json:
        return output.emit_json(result)
    for name in result.removed:
        output.say(f"removed {name}: upstream has it in every other pin")
    output.say(f"unpinned {result.version}; {output.count(len(result.files), 'file')} changed")
