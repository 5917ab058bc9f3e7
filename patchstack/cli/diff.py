from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import options, output

if TYPE_CHECKING:
    from patchstack.commands.diff import PatchDiff


def command(
    context: typer.Context,
    patches: Annotated[
        list[str] | None, typer.Argument(metavar="[PATCH]...", help="Only these patches or series, and in full.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="REV", help="A commit of the stack's repository. Default: the last command.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Show what the last rebase, or any other command, did to each patch.

    A changed patch is shown as a diff of its two texts: the first column says what the patch has lost or gained, and
    the rest is the patch. A refreshed patch makes the same change among other lines.

    \b
    Examples:
      patchstack diff
      patchstack diff fixes/limit.patch
      patchstack diff --since HEAD~
    """
    from patchstack.commands.diff import diff

    result = diff(options.stack(context), since, patches or ())
    if json:
        return output.emit_json(result)
    lines = [f"since {result.since}"]
    if result.old_base != result.base:
        lines.append(f"base      {result.old_base or 'none'} -> {result.base}")
    lines += [f"pinned    {pin}" for pin in result.pins_added] + [f"unpinned  {pin}" for pin in result.pins_removed]
    for patch in result.patches:
        lines += _lines(patch, in_full=bool(patches))
    output.say("\n".join(lines))


def heading(patch: "PatchDiff") -> str:
    notes = [f"was {patch.old_name}"] if patch.old_name not in (None, patch.name) else []
    variants = {"new": patch.variants_added, "changed": patch.variants_changed, "removed": patch.variants_removed}
    notes += [f"{how} variant for {pin}" for how, pins in variants.items() for pin in pins]
    return f"{patch.state:9} {patch.name}" + (f" ({', '.join(notes)})" if notes else "")


def _lines(patch: "PatchDiff", in_full: bool) -> list[str]:
    shown = patch.diff.split("\n")[:-1] if in_full or patch.state in ("changed", "reworded", "restored") else []
    return [heading(patch), *(f"    {line}".rstrip() for line in shown)]
