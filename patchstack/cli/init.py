from typing import Annotated

import typer

from patchstack.cli import options, output
from patchstack.errors import PatchstackError


def command(
    context: typer.Context,
    git: Annotated[str | None, typer.Option(metavar="URL", help="Upstream's git repository.")] = None,
    extends: Annotated[
        str | None,
        typer.Option(metavar="STACK", help="Build on it: a bundled stack's name, a folder or a git URL."),
    ] = None,
    pypi: Annotated[str | None, typer.Option(metavar="NAME", help="Its name on PyPI, to use its sdists.")] = None,
    branch: Annotated[str | None, typer.Option(metavar="NAME", help="The branch to follow. Default: ask git.")] = None,
    submodules: Annotated[bool, typer.Option("--submodules", help="Check out its git submodules too.")] = False,
    json: options.Json = False,
) -> None:
    """Start a stack in ./patches, for any upstream or on top of another. With --stack NAME, start a further one.

    \b
    Examples:
      patchstack init --extends mamba-ssm
      patchstack init --git https://github.com/state-spaces/mamba --pypi mamba-ssm
    """
    from patchstack.commands import init
    from patchstack.stack import manifest

    if extends is not None and not (git or pypi or submodules):
        with output.progress():
            stack = init.extend(context.obj, extends, branch)
        path = stack.root / manifest.FILE
        inherited = f"{output.count(len(stack.patches), 'patch')} and {output.count(len(stack.manifest.pins), 'pin')}"
        said, hint = f"wrote {path}, which inherits {inherited}", "Next, add yours: patchstack import SERIES FILE"
    elif git is not None and extends is None:
        path = init.init(context.obj, git, pypi, branch, submodules)
        said, hint = f"wrote {path}", "Next, pin a release: patchstack pin TAG"
    else:
        raise PatchstackError(
            "give either --git or --extends; a stack that extends another inherits its upstream",
            "See: patchstack init --help",
        )
    if json:
        return output.emit_json({"manifest": path})
    output.say(f"{said}\n{output.hint(hint)}")
