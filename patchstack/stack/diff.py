"""What a diff says about its files and hunks. This only reads: git applies."""

import codecs
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from patchstack.errors import PatchstackError
from patchstack.stack.guards import check_path

START = re.compile(rb"^(?:diff -|Index: .*\n={20}|--- \S.*\n\+\+\+ )", re.MULTILINE)
POINTER = b"@@ -0,0 stored "  # see added_files.py
_HUNK = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_GIT_HEADER = re.compile(
    rb"(old mode|new mode|deleted file mode|new file mode|(?:rename|copy) (?:from|to)|(?:dis)?similarity index|index)"
    rb" (.*)"
)
_BINARY_LINE = re.compile(rb"(literal|delta) \d+|[A-Za-z][!-~]{5,}")
# How many old and new lines each kind of hunk line stands for. Editors trim the space of a blank context line.
_TAKES = {b" ": (1, 1), b"": (1, 1), b"-": (1, 0), b"+": (0, 1), b"\\": (0, 0)}
_NAME = rb'"(?:[^"\\]|\\.)*"'


@dataclass
class Hunk:
    start: int
    lines: list[bytes]

    @property
    def before(self) -> list[bytes]:
        return [line[1:] for line in self.lines[1:] if line[:1] in (b" ", b"-", b"")]

    @property
    def after(self) -> list[bytes]:
        return [line[1:] for line in self.lines[1:] if line[:1] in (b" ", b"+", b"")]

    def is_at_its_line(self, lines: Sequence[bytes]) -> bool:
        """Whether a file, given as lines without their ends, has the hunk's old lines where the hunk says."""
        before = self.before
        return not before or list(lines[self.start - 1 : self.start - 1 + len(before)]) == before


@dataclass
class FileDiff:
    """One file's part of a diff. A path is None where the file is absent; a blob id is None where none is given."""

    old_path: str | None = None
    new_path: str | None = None
    old_blob: str | None = None
    new_blob: str | None = None
    old_mode: str | None = None
    new_mode: str | None = None
    copy: bool = False
    hunks: list[Hunk] = field(default_factory=list)
    span: tuple[int, int] = (0, 0)  # its lines in the diff


@dataclass(frozen=True)
class Diff:
    text: bytes
    files: list[FileDiff]
    strip: int

    def only(self, file: FileDiff) -> "Diff":
        return Diff(b"\n".join([*self.text.split(b"\n")[slice(*file.span)], b""]), [file], self.strip)

    @property
    def paths(self) -> list[str]:
        return sorted({path for file in self.files for path in (file.old_path, file.new_path) if path})

    @property
    def changed_lines(self) -> tuple[tuple[str | None, bytes], ...]:
        """Each added or removed line, with its file. These are the same whichever tool wrote the diff."""
        lines = ((file.new_path, line) for file in self.files for hunk in file.hunks for line in hunk.lines)
        return tuple((path, line.rstrip(b"\r")) for path, line in lines if line.startswith((b"+", b"-")))

    @property
    def fingerprint(self) -> str:
        """A digest of the change that holds while the code around it only moves."""
        text = re.sub(rb"(?m)^index [0-9a-f.]+.*\n|^@@ [^@]* @@", b"", self.text)
        return hashlib.sha256(text).hexdigest()


def _unquote(name: bytes) -> str:
    if quoted := re.match(_NAME, name):
        return os.fsdecode(codecs.escape_decode(quoted[0][1:-1])[0])
    return os.fsdecode(name.split(b"\t")[0].rstrip(b"\r"))


def _header_names(names: bytes) -> tuple[str, str]:
    """The two names after `diff --git`. Unquoted ones may hold spaces; but for a rename they are equally long."""
    if quoted := re.fullmatch(rb"(%s) (.*)|(.*) (%s)" % (_NAME, _NAME), names):
        return _unquote(quoted[1] or quoted[3]), _unquote(quoted[2] or quoted[4])
    words = names.split(b" ")
    half = len(words) // 2
    return os.fsdecode(b" ".join(words[:half])), os.fsdecode(b" ".join(words[half:]))


class _Reader:
    def __init__(self, text: bytes, where: str, first_line: int, strip: int | None) -> None:
        self.lines = text.removesuffix(b"\n").split(b"\n")
        self.at = 0
        self.where, self.first_line, self.strip = where, first_line, strip

    def line(self, ahead: int = 0) -> bytes:
        return self.lines[self.at + ahead] if self.at + ahead < len(self.lines) else b""

    def fail(self, problem: str, hint: str = "Write it again with git format-patch.") -> PatchstackError:
        return PatchstackError(f"{self.where}:{self.first_line + self.at}: {problem}", hint)

    def at_names(self) -> bool:
        return self.line().startswith(b"--- ") and self.line(1).startswith(b"+++ ")

    def read(self) -> Diff:
        files, end = [], 0
        while self.at < len(self.lines):
            line = self.line()
            if line.startswith(b"diff --git ") or self.at_names():
                start = self.at
                files.append(self.file())
                end = self.at
                files[-1].span = start, end
            elif line.startswith((b"diff -", b"Index: ", b"====", b"Only in ")) or not line.strip():
                self.at += 1
            elif line.startswith(b"Binary files "):
                raise self.fail("the patch lacks a binary file's content", "Write it with git format-patch --binary.")
            else:
                self.signature()
                break
        return Diff(b"\n".join(self.lines[:end]) + b"\n" if end else b"", files, self.level)

    @property
    def level(self) -> int:
        return 1 if self.strip is None else self.strip

    def signature(self) -> None:
        """Git passes over stray lines in silence, so a miscounted hunk would lose its end."""
        if self.line().rstrip() != b"--" and self.line().startswith((b"+", b"-", b" ", b"@@")):
            raise self.fail("this line is outside any hunk: the counts in the @@ line above are wrong")
        if START.search(b"\n".join(self.lines[self.at :])):
            raise self.fail(
                "text stands between two diffs, so it is ambiguous which are the patch and which are quoted",
                "Write it again with git format-patch and its diffstat, or indent the quoted diff.",
            )

    def file(self) -> FileDiff:
        header: dict[str, bytes] = {}
        names = None
        if is_git := self.line().startswith(b"diff --git "):
            both = self.line()[len(b"diff --git ") :]
            names = _header_names(both)
            self.at += 1
            while match := _GIT_HEADER.fullmatch(self.line()):
                header[match[1].decode().replace("copy", "rename")] = match[2]
                header.setdefault("copy" if match[1].startswith(b"copy") else "", b"")
                self.at += 1
            if self.strip is None:
                moved = header.get("rename from")
                self.strip = 0 if (both.startswith(moved + b" ") if moved else names[0] == names[1]) else 1
        if self.at_names():
            names = _unquote(self.line()[4:]), _unquote(self.line(1)[4:])
            self.at += 2
        assert names
        file = self.paths(names, header, is_git)
        if index := re.fullmatch(rb"([0-9a-f]{4,})\.\.([0-9a-f]{4,})(?: (\d+))?", header.get("index", b"")):
            file.old_blob, file.new_blob = index[1].decode(), index[2].decode()
        mode = (index and index[3]) or b""
        file.old_mode = header.get("old mode", header.get("deleted file mode", mode)).decode("latin-1") or None
        file.new_mode = header.get("new mode", header.get("new file mode", mode)).decode("latin-1") or None
        binary = self.line() == b"GIT binary patch"
        if binary:
            self.binary()
        while self.line().startswith(b"@@"):
            file.hunks.append(self.hunk())
        if not (file.hunks or binary or header.keys() - {"", "index"} or self.line().startswith(b"Binary files")):
            raise self.fail("the diff ends before its first hunk")
        if is_git and not binary and not self.line() and self.line(1).startswith(b"diff --git "):
            raise self.fail(
                "a blank line stands between two diffs, so it is ambiguous whether the first is quoted in the message",
                "Remove the blank line if both are the patch, or indent the quoted diff.",
            )
        return file

    def paths(self, names: tuple[str, str], header: dict[str, bytes], is_git: bool) -> FileDiff:
        if self.strip is None:
            tops = {name.split("/")[0] for name in names if name != "/dev/null"}
            plain = any("/" not in name for name in names) or (len(tops) == 1 and "/dev/null" not in names)
            self.strip = 0 if plain and not tops <= {"a", "b"} else 1
        if "rename from" in header and "rename to" in header:
            old, new = _unquote(header["rename from"]), _unquote(header["rename to"])
        else:
            old, new = ("" if name == "/dev/null" else self.stripped(name) for name in names)
            if old and new and not is_git:  # file.orig against file
                old = new = old if new.startswith(old) else new
        file = FileDiff(old or None, new or None, copy="copy" in header)
        if "new file mode" in header:
            file.old_path = None
        if "deleted file mode" in header:
            file.new_path = None
        for path in filter(None, (old, new)):
            check_path(path, self.where)
        return file

    def stripped(self, name: str) -> str:
        if name.startswith("/"):
            check_path(name, self.where)
        return name.split("/", self.level)[-1]

    def binary(self) -> None:
        self.at += 1
        while self.line().startswith((b"literal ", b"delta ")):
            while _BINARY_LINE.fullmatch(self.line()):
                self.at += 1
            if self.at == len(self.lines):
                self.lines.append(b"")  # Git needs the blank line that editors trim.
            self.at += 1

    def hunk(self) -> Hunk:
        if self.line().startswith(POINTER):
            raise self.fail(
                "this line points to a file that is stored beside the patch",
                "Outside its stack, use the whole patch, from: patchstack quilt",
            )
        if not (match := _HUNK.match(self.line())):
            raise self.fail("cannot read this @@ line")
        first, old, new = self.at, int(match[2] or 1), int(match[3] or 1)
        self.at += 1
        for line in self.lines[self.at : self.at + old + new + 2]:
            takes = _TAKES.get(line[:1])
            if not takes or takes[0] > old or takes[1] > new:
                break
            old, new = old - takes[0], new - takes[1]
            self.at += 1
        if old or new:
            raise self.fail(f"the hunk on line {self.first_line + first} is cut off, or its counts are wrong")
        return Hunk(int(match[1]), self.lines[first : self.at])


def parse(text: bytes, where: str, first_line: int = 1, strip: int | None = None) -> Diff:
    """Read a diff, without the signature after it. `strip` is patch's -pN, by default told from the names."""
    return _Reader(text, where, first_line, strip).read()
