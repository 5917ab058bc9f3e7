"""Patches that were imported from an open pull request, and so follow it. A trailer records each one's source:

    Imported-From: pull/997 at HEAD, lines DIGEST

HEAD is the pull request's last commit at that time. DIGEST stands for the patch's lines, and shows a later edit.
"""

import hashlib
import re
from dataclasses import dataclass

from patchstack.stack import upstreaming
from patchstack.stack.diff import Diff
from patchstack.stack.model import Patch, Stack

KEY = "Imported-From"


@dataclass(frozen=True)
class Carried:
    """The patches that came from one pull request, and those of them that have been `edited` since."""

    number: int
    head: str
    patches: list[Patch]
    edited: list[Patch]


def _digest(diff: Diff) -> str:
    lines = sorted(line for _, line in diff.changed_lines)
    return hashlib.sha256(b"\n".join(lines)).hexdigest()[:12]


def trailer(number: int, head: str, diff: Diff) -> str:
    return f"{KEY}: pull/{number} at {head}, lines {_digest(diff)}"


def _source(patch: Patch) -> tuple[int, str, bool] | None:
    """The pull request's number and head, and whether the patch has been edited."""
    meta = patch.main.meta
    for value in meta.trailers(KEY):
        if said := re.fullmatch(r"pull/(\d+) at ([0-9a-f]+), lines ([0-9a-f]+)", value):
            return int(said[1]), said[2], all(_digest(variant.diff) != said[3] for variant in patch.variants)
    # Release 0.1 stored only the commit and the link. Any other way to a link gives the patch a status too.
    if meta.commit and not meta.trailers("Upstream-Status") and len(meta.trailers("Upstream-PR")) == 1:
        return next(((link.number, meta.commit, False) for link in upstreaming.links(patch)), None)
    return None


def pull_requests(stack: Stack) -> dict[int, Carried]:
    found: dict[int, Carried] = {}
    for patch in stack.patches:
        if not patch.switched_off and (source := _source(patch)):
            number, head, edited = source
            known = found.get(number) or Carried(number, head, [], [])
            found[number] = Carried(number, head, [*known.patches, patch], known.edited + [patch] * edited)
    return found
