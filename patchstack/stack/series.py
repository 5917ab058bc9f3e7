"""`series` files, read as quilt reads them and rewritten with their comments kept."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from patchstack.errors import PatchstackError
from patchstack.stack.guards import check_path

_COMMENT = re.compile(r"(^|\s)#.*")


@dataclass(frozen=True)
class Listed:
    path: str
    line: int
    strip: int | None = None


def _lines(data: bytes) -> list[str]:
    return re.split(r"\r\n?|\n", data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n"))


def _words(line: str) -> list[str]:
    return _COMMENT.sub("", line).split()


def parse(data: bytes, where: str) -> list[Listed]:
    listed: dict[str, Listed] = {}
    for number, line in enumerate(_lines(data), 1):
        if not (words := _words(line)):
            continue
        here = f"{where}:{number}"
        path, options = words[0].removeprefix("./"), "".join(words[1:])
        check_path(path, here)
        if not re.fullmatch(r"(-p\d+)?", options):
            raise PatchstackError(
                f"{here}: cannot read {' '.join(words[1:])!r} after {path}",
                "A line holds one file name, without spaces, then at most -pN and a # comment.",
            )
        if path in listed:
            raise PatchstackError(
                f"{here}: {path} is listed twice, first on line {listed[path].line}", "Remove one of the two lines."
            )
        listed[path] = Listed(path, number, int(options[2:]) if options else None)
    return list(listed.values())


def rewrite(data: bytes, paths: Sequence[str], renamed: Mapping[str, str] = {}) -> bytes:
    """List exactly `paths`. Comments stay above or beside their patch; a `renamed` entry loses its -pN."""
    blocks: dict[str, list[str]] = {}
    top: list[str] = []
    pending: list[str] = []
    wanted = set(paths)
    for line in _lines(data) if data else []:
        if not (words := _words(line)):
            pending.append(line)
            continue
        path = words[0].removeprefix("./")
        if path in renamed:
            comment = _COMMENT.search(line)
            path, line = renamed[path], renamed[path] + (comment[0] if comment else "")
        if not blocks and not top:
            top, pending = pending, []
        if path in wanted:
            blocks[path], pending = [*pending, line], []
    lines = top + [line for path in paths if path in blocks for line in blocks[path]] + pending
    if added := [path for path in paths if path not in blocks]:
        if list(paths[-len(added) :]) == added:
            lines += added
        else:
            lines = top + [line for path in paths for line in blocks.get(path, [path])] + pending
    return "".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape")
