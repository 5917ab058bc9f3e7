"""Options that several commands share."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from patchstack.errors import PatchstackError

if TYPE_CHECKING:
    from patchstack.stack.model import Stack

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Upstream = Annotated[
    str | None,
    typer.Option(
        metavar="SPEC",
        help="A pin (v2.3.1), a family (v2.x), or main for upstream's branch today. Default: the newest release.",
    ),
]
Series = Annotated[
    list[str] | None, typer.Option("--series", metavar="NAME", help="Only this series and what it needs. Repeatable.")
]
Source = Annotated[
    Literal["sdist", "git"] | None,
    typer.Option(help="Where upstream comes from. Default: the sdist where the pin has one."),
]
GitUrl = Annotated[
    str | None, typer.Option("--git", metavar="URL", help="Take upstream from this git remote: a mirror or a path.")
]
Python = Annotated[
    Path | None, typer.Option(metavar="PATH", help="The Python to use. Default: the one that runs patchstack.")
]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the result, as .png or .svg.")]
Device = Annotated[Literal["cpu", "cuda"], typer.Option(help="Which tier of tests to run.")]
OnlyPatch = Annotated[
    list[str] | None, typer.Option("--patch", metavar="SERIES/FILE", help="Only this patch. Repeatable.")
]
Continue = Annotated[bool, typer.Option("--continue", help="Go on, with the conflict resolved.")]
Abort = Annotated[bool, typer.Option("--abort", help="Give up, and remove the checkout.")]


def goes_on(context: typer.Context, *others: str) -> bool:
    """Whether --continue, --skip or --abort is given. None goes with another, or with these other parameters."""
    steps = [name for name in ("resume", "skip", "abort") if context.params[name]]
    flags = {parameter.name: parameter.opts[0] for parameter in context.command.params}
    given = [flags[name] for name in (*steps, *others) if context.params[name]]
    if steps and len(given) > 1:
        raise PatchstackError(
            f"{given[0]} does not go with {given[1]}", f"Run: patchstack {context.info_name} {given[0]}"
        )
    return bool(steps)


def stack(context: typer.Context, writable: bool = False) -> "Stack":
    """The stack that --stack names. The context's `obj` is that name."""
    from patchstack.stack import store

    return store.load(store.find(context.obj, writable=writable))


def editing(context: typer.Context) -> AbstractContextManager["Stack"]:
    from patchstack.stack import store

    return store.editing(store.find(context.obj, writable=True))
