import sys
from pathlib import Path
from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    context: typer.Context,
    checkout: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="Default: the checkout here, or the one in build/.")
    ] = None,
    series: Annotated[
        str | None, typer.Option(metavar="NAME", help="The series for new commits. Default: that of the one before.")
    ] = None,
    skip_pin: Annotated[
        list[str] | None, typer.Option(metavar="PIN", help="Leave this pin's variants as they are. Repeatable.")
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Do not ask before dropping patches, or storing a doubtful merge.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Store a checkout's edited commits as patches.

    An edit or a squash in a checkout of the base reaches the variants for the other pins too.
    In a checkout of another pin than the base, an edited commit becomes a variant for that pin and the older ones.

    \b
    Example:
      patchstack apply --dest work
      git -C work rebase -i upstream
      patchstack export --from work
    """
    from patchstack.commands.export import Unconfirmed, export

    agreed: set[str] = set()
    while True:  # The questions are asked with no spinner on the screen and no lock on the stack.
        try:
            with output.progress():
                result = export(
                    context.obj, checkout, series, skip_pin or (), lambda asked: yes or asked.problem in agreed
                )
            break
        except Unconfirmed as asked:
            if not sys.stdin.isatty() or not typer.confirm(f"{asked.problem}. {asked.question}", err=True):
                raise
            agreed.add(asked.problem)
    if json:
        return output.emit_json(result)
    for verb, names in (("added", result.added), ("edited", result.edited), ("removed", result.removed)):
        for name in names:
            output.say(f"{verb:7} {name}")
    output.say(f"{output.count(len(result.files), 'file')} changed" + "".join(f"\n  {file}" for file in result.files))
