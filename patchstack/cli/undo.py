from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    context: typer.Context,
    redo: Annotated[bool, typer.Option("--redo", help="Make the change that was last undone again.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")] = False,
    json: options.Json = False,
) -> None:
    """Take back what the last command changed in patches/.

    Run it again to go further back. Checkouts, pushed branches and pull requests stay as they are.

    \b
    Examples:
      patchstack undo
      patchstack undo --redo
    """
    from patchstack.commands.undo import undo

    with options.editing(context) as stack:
        result = undo(stack, redo, dry_run)
    if json:
        return output.emit_json(result)
    verb = ("would redo" if redo else "would undo") if dry_run else ("redid" if redo else "undid")
    heading = f"{verb} {result.command or 'a command'} of {result.time}: {output.count(len(result.files), 'file')}"
    output.say("\n  ".join([heading, *result.files]))
