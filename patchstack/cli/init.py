from typing import Annotated

import typer

from patchstack.cli import options, output


def command(
    context: typer.Context,
    git: Annotated[str, typer.Option(metavar="URL", help="Upstream's git repository.")],
    pypi: Annotated[str | None, typer.Option(metavar="NAME", help="Its name on PyPI, to use its sdists.")] = None,
    branch: Annotated[str | None, typer.Option(metavar="NAME", help="Its default branch. Default: ask it.")] = None,
    submodules: Annotated[bool, typer.Option("--submodules", help="Check out its git submodules too.")] = False,
    json: options.Json = False,
) -> None:
    """Start a stack in ./patches, for any upstream. With --stack NAME, start a further one in ./patches/NAME.

    \b
    Example:
      patchstack init --git https://github.com/state-spaces/mamba --pypi mamba-ssm
    """
    from patchstack.commands.init import init

    path = init(context.obj, git, pypi, branch, submodules)
    if json:
        return output.emit_json({"manifest": path})
    output.say(f"wrote {path}\n" + output.hint("Next, pin a release: patchstack pin TAG"))
