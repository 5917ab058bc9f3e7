from typing import Annotated, Literal

import typer

from patchstack.cli import options, output


def command(
    context: typer.Context,
    ref: Annotated[
        str, typer.Argument(metavar="REF", help="A tag, branch or commit of upstream, or a tarball's URL or path.")
    ],
    version: Annotated[
        str | None, typer.Option("--as", metavar="VERSION", help="Its version, where its name does not tell.")
    ] = None,
    tarball: Annotated[
        str | None, typer.Option(metavar="URL", help="Take the tag's files from this release tarball.")
    ] = None,
    source: Annotated[
        Literal["sdist", "git"] | None, typer.Option(help="Pin only the sdist, or only the commit. Default: both.")
    ] = None,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Pin an upstream release by its commit, and by the SHA-256 of its sdist or tarball.

    The first pin is the base, which the patches are written against. `rebase` moves the base.

    \b
    Examples:
      patchstack pin v2.3.1
      patchstack pin stable-spring --as 4.1
      patchstack pin jq-1.7.1 --tarball downloads/jq-1.7.1.tar.gz
    """
    from patchstack.commands.pin import add_pin
    from patchstack.upstream.sources import Choice

    with output.progress(), options.editing(context) as stack:
        pin, new = add_pin(stack, ref, Choice(source, git), version, tarball)
    if json:
        return output.emit_json({"version": pin.version, "commit": pin.commit, "sha256": pin.sha256, "new": new})
    place = f"at {pin.commit}" if pin.commit else f"with SHA-256 {pin.sha256}"
    output.say(f"{'pinned' if new else 'already pinned:'} {pin.version} {place}")
