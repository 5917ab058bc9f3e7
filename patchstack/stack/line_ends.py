"""Diffs that were saved with other line ends than the files that they change."""

import re
from collections.abc import Mapping

from patchstack.stack import diff
from patchstack.stack.diff import Diff, FileDiff, Hunk


def _wants_crlf(file: FileDiff, text: bytes) -> bool | None:
    """None unless the file has one kind of line end throughout, and the diff expects the other throughout."""
    crlf, lines = text.count(b"\r\n"), text.count(b"\n")
    if not lines or crlf not in (0, lines):
        return None
    expected = [line.endswith(b"\r") for hunk in file.hunks for line in hunk.before]
    return bool(crlf) if expected and any(expected) != bool(crlf) else None


def _with_ends(hunk: Hunk, crlf: bool) -> list[bytes]:
    lines = [hunk.lines[0]]
    for line, following in zip(hunk.lines[1:], [*hunk.lines[2:], b""], strict=True):
        unended = line.startswith(b"\\") or following.startswith(b"\\")
        lines.append((line.removesuffix(b"\r") or b" ") + (b"\r" if crlf and not unended else b""))
    return lines


def fitted(given: Diff, files: Mapping[str, bytes]) -> Diff | None:
    """The diff with the line ends of `files`, which holds the files' content by path. None if it has them already."""
    pieces, done = [], 0
    for file in given.files:
        crlf = _wants_crlf(file, files.get(file.old_path or "", b""))
        for hunk in file.hunks:
            old = b"\n".join(hunk.lines)
            start = given.text.index(b"\n" + old, done) + 1
            pieces += [given.text[done:start], old if crlf is None else b"\n".join(_with_ends(hunk, crlf))]
            done = start + len(old)
    if (text := b"".join([*pieces, given.text[done:]])) == given.text:
        return None
    # The blobs that the diff names are those with the other line ends.
    return diff.parse(re.sub(rb"(?m)^index [0-9a-f]+\.\..*\n(?=--- )", b"", text), "", strip=given.strip)
