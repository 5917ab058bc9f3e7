from pathlib import Path
from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    context: typer.Context,
    upstream: options.Upstream = None,
    series: options.Series = None,
    source: options.Source = None,
    git: options.GitUrl = None,
    dest: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: build/NAME-VERSION.")] = None,
    mend: Annotated[bool, typer.Option("--mend", help="On a conflict, leave a checkout to resolve it in.")] = False,
    json: options.Json = False,
) -> None:
    """Make a git checkout: upstream, then one commit per patch.

    \b
    Examples:
      patchstack apply --upstream v2.x
      patchstack apply --upstream 2.2.5 --series norm-activation --dest /tmp/mamba
    """
    from patchstack.commands.apply import apply
    from patchstack.upstream.sources import Choice

    with output.progress():
        result = apply(options.stack(context), upstream, series, Choice(source, git), dest, mend)
    if json:
        return output.emit_json(result)
    lines = [f"{patch.commit[:10]} {patch.name}" for patch in result.patches]
    lines += [f"{'upstream':10} {name}" for name in result.landed]
    summary = f"{output.count(len(result.patches), 'patch')} on {result.version} ({result.source}) in {result.dest}"
    output.say("\n".join([*lines, summary]))
