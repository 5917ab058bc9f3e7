from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    ref: Annotated[str, typer.Argument(metavar="REF", help="A tag, branch or commit of upstream.")],
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Pin an upstream release by its commit and its sdist's SHA-256.

    The first pin is the base, which the patches are written against. `rebase` moves the base.

    \b
    Example:
      patchstack pin v2.3.1
    """
    from patchstack.commands.pin import add_pin
    from patchstack.stack import store

    with output.progress(), store.editing() as stack:
        pin, new = add_pin(stack, ref, git)
    if json:
        return output.emit_json({"version": pin.version, "commit": pin.commit, "sha256": pin.sha256, "new": new})
    output.say(f"{'pinned' if new else 'already pinned:'} {pin.version} at {pin.commit}")
