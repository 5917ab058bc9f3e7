"""`series` files, read as quilt reads them and rewritten with their comments kept."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from patchstack.errors import PatchstackError
from patchstack.stack.guards import check_path

_COMMENT = re.compile(r"(^|\s)#.*")


@dataclass(frozen=True)
class Listed:
    """`above` are the comments and blank lines since the last name; `beside` is the comment on the line itself."""

    path: str
    line: int
    strip: int | None = None
    above: tuple[str, ...] = ()
    beside: str = ""


def _lines(data: bytes) -> list[str]:
    return re.split(r"\r\n?|\n", data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n"))


def _words(line: str) -> list[str]:
    return _COMMENT.sub("", line).split()


def _beside(line: str) -> str:
    return comment[0] if (comment := _COMMENT.search(line)) else ""


def _joined(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape")


def parse(data: bytes, where: str) -> list[Listed]:
    listed: dict[str, Listed] = {}
    above: list[str] = []
    for number, line in enumerate(_lines(data), 1):
        if not (words := _words(line)):
            above.append(line)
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
        listed[path] = Listed(path, number, int(options[2:]) if options else None, tuple(above), _beside(line))
        above = []
    return list(listed.values())


def closing_comments(data: bytes) -> list[str]:
    """The lines after the last name."""
    return list(takewhile(lambda line: not _words(line), reversed(_lines(data))))[::-1] if data.strip() else []


def extended(data: bytes, lines: Sequence[str]) -> bytes:
    return _joined([*(_lines(data) if data.strip() else []), *lines])


def _places(lines: Sequence[str]) -> list[int]:
    return [at for at, line in enumerate(lines) if _words(line)]


def cut(data: bytes, path: str) -> tuple[bytes, list[str]]:
    """The series without a patch, and its line with the comments above it. Those above the first are the heading."""
    lines = _lines(data)
    places = _places(lines)
    number = [_words(lines[at])[0].removeprefix("./") for at in places].index(path)
    start, end = places[number - 1] + 1 if number else places[0], places[number] + 1
    return _joined(lines[:start] + lines[end:]), lines[start:end]


def inserted(data: bytes, position: int, new: Sequence[str]) -> bytes:
    """The series with these lines behind its first `position` patches."""
    lines = _lines(data) if data.strip() else []
    places = _places(lines)
    at = places[position - 1] + 1 if position else [*places, len(lines)][0]
    return _joined([*lines[:at], *new, *lines[at:]])


def renamed(data: bytes, names: Mapping[str, str]) -> bytes:
    """The series with other names in these patches' lines, which lose their -pN."""
    lines = _lines(data)
    for at in _places(lines):
        if (path := _words(lines[at])[0].removeprefix("./")) in names:
            lines[at] = names[path] + _beside(lines[at])
    return _joined(lines)


def rewrite(data: bytes, paths: Sequence[str]) -> bytes:
    """List exactly `paths`. Comments stay above or beside their patch."""
    blocks: dict[str, list[str]] = {}
    top: list[str] = []
    pending: list[str] = []
    wanted = set(paths)
    for line in _lines(data) if data else []:
        if not (words := _words(line)):
            pending.append(line)
            continue
        path = words[0].removeprefix("./")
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
    return _joined(lines)
