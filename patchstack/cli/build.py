import shlex
from pathlib import Path
from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    context: typer.Context,
    upstream: options.Upstream = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the result goes.")] = Path("dist"),
    everything: Annotated[
        bool, typer.Option("--all", help="Every wheel that `install` would put in, and a requirements.txt with hashes.")
    ] = False,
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

    A stack that has its own build command gets that run instead, and the paths of its artifacts printed.

    \b
    Examples:
      pip install "$(patchstack build --upstream v2.x)"
      patchstack build --upstream main
      patchstack build --all --out wheels
      patchstack build --cuda --arch 8.0 --arch 9.0
    """
    from patchstack.commands.build import BuiltWheel, build, build_by_command
    from patchstack.commands.build_all import BuiltAll, build_all
    from patchstack.upstream.sources import Choice

    stack = options.stack(context)
    with output.progress():
        make = build_all if everything else build_by_command if stack.manifest.build.command else build
        result = make(stack, upstream, Choice(source, git, python), out, python, cuda, arch or [])
    if json:
        return output.emit_json(result)
    if isinstance(result, BuiltAll):
        output.note(f"to install them: pip install --no-deps -r {shlex.quote(str(result.requirements))}")
        return output.say("\n".join(map(str, result.wheels)))
    summary = f"{result.version}: {output.count(len(result.patches), 'patch')}"
    if isinstance(result, BuiltWheel):
        output.note(f"{summary}, {output.count(result.files_checked, 'file')} checked against the patched tree")
        output.say(str(result.wheel))
    else:
        output.note(f"{summary}, built with the stack's own command")
        for path in result.artifacts:
            output.say(str(path))
