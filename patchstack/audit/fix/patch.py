"""Writes the casts as one patch, in the mail format that `git apply`, `git am` and `patchstack import` take."""

import difflib
import io
import textwrap
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path

from patchstack.audit.report import Finding


@dataclass(frozen=True)
class Change:
    path: Path
    before: bytes
    after: bytes


def as_mail(changes: list[Change], mended: list[Finding], any_layout: bool) -> bytes:
    kernels = list(dict.fromkeys(finding.kernel for finding in mended))
    body = (
        "Triton types an integer by its value, so a product of an index and a stride stays in 32 bits for as long as"
        " each factor fits, and wraps once the product does not. Widen a factor of each such product."
    )
    if any_layout:
        body += " Base offsets that would wrap only under another layout of the tensors are widened too."
    seen = {finding.kernel: finding for finding in reversed(mended)}
    examples = [f"  {kernel}, line {seen[kernel].line}: {seen[kernel].value or 0:,}" for kernel in kernels]
    head = [
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001",
        "From: patchstack <patchstack@invalid>",
        f"Date: {formatdate()}",
        f"Subject: Use 64-bit offsets in {kernels[0] if len(kernels) == 1 else f'{len(kernels)} kernels'}",
        "",
        textwrap.fill(body, 72),
        "",
        "Values that `patchstack audit` found not to fit:",
        "",
        *examples,
        "---",
        "",
    ]
    return "\n".join(head).encode() + b"".join(map(_diff, changes))


def _diff(change: Change) -> bytes:
    path = bytes(change.path)
    old, new = b"a/" + path, b"b/" + path
    before, after = (io.BytesIO(text).readlines() for text in (change.before, change.after))
    tab = b"\t" * (b" " in path)  # As git ends a name that has a space in it.
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, old + tab, new + tab)
    ended = (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
    return b"diff --git %s %s\n" % (old, new) + b"".join(ended)
