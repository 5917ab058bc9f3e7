from pathlib import Path
from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    context: typer.Context,
    upstream: options.Upstream = None,
    series: options.Series = None,
    dest: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: build/NAME-PIN-quilt.")] = None,
    source: options.Source = None,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Write the patches for one pin as a flat quilt series.

    \b
    Examples:
      patchstack quilt --upstream v2.3.1 --dest debian/patches
    """
    from patchstack.commands.quilt import quilt
    from patchstack.upstream.sources import Choice

    with output.progress():
        result = quilt(options.stack(context), upstream, series, Choice(source, git), dest)
    if json:
        return output.emit_json(result)
    output.say(f"{output.count(len(result.patches), 'patch')} for {result.version} in {result.dest}")
