from pathlib import Path
from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    upstream: options.Upstream = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the wheel goes.")] = Path("dist"),
    cuda: Annotated[bool, typer.Option("--cuda", help="Compile the CUDA extension too. Needs nvcc.")] = False,
    arch: Annotated[
        list[str] | None, typer.Option(metavar="X.Y", help="With --cuda: a compute capability. Repeatable.")
    ] = None,
    python: options.Python = None,
    source: options.Source = None,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Build a wheel of the patched tree, and print its path.

    \b
    Examples:
      pip install "$(patchstack build --upstream v2.x)"
      patchstack build --cuda --arch 8.0 --arch 9.0
    """
    from patchstack.commands.build import build
    from patchstack.stack import store
    from patchstack.upstream.sources import Choice

    with output.progress():
        result = build(store.load(), upstream, Choice(source, git), out, python, cuda, arch or [])
    if json:
        return output.emit_json(result)
    patches, files = output.count(len(result.patches), "patch"), output.count(result.files_checked, "file")
    output.note(f"{result.version}: {patches}, {files} checked against the patched tree")
    output.say(str(result.wheel))
