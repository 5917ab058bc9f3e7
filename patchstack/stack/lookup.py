"""Finding patches by the names that users type."""

from collections.abc import Sequence

from patchstack.errors import PatchstackError
from patchstack.stack.model import Patch, Stack


def find_patch(stack: Stack, name: str) -> Patch:
    """The patch SERIES/FILE. The ending may be left out, and so may the series where only one has such a file."""
    wanted = name.strip().removeprefix("./").removeprefix(f"{stack.root.name}/")
    spellings = {wanted, f"{wanted}.patch"}
    found = [patch for patch in stack.patches if {patch.name, f"{patch.series}/{patch.listed}"} & spellings]
    found = found or [patch for patch in stack.patches if patch.file in spellings]
    if len(found) > 1:
        raise PatchstackError(f"{name!r} may be {' or '.join(patch.name for patch in found)}", "Give the full name.")
    if not found:
        raise PatchstackError(
            f"there is no patch {name!r}", "Write it as SERIES/FILE.patch. `patchstack status --offline` lists them."
        )
    return found[0]


def chosen(stack: Stack, series: Sequence[str] | None, patches: Sequence[str] | None) -> set[Patch] | None:
    """Exactly the patches that --series and --patch name, without those that they need. None if neither is given."""
    if not series and not patches:
        return None
    in_series = {patch for patch in stack.select(series) if patch.series in series} if series else set()
    return in_series | {find_patch(stack, name) for name in patches or []}
