"""Which function or class a line of source belongs to, told from indentation in any language.

This is a second opinion on git's merges, which see only lines. It never places a change. Where it finds no
definitions, as in prose, the whole file is one section.
"""

import re
from collections.abc import Iterator, Sequence

Lines = Sequence[bytes]
Section = tuple[bytes, ...]
"""The names of the definitions around a line, outermost first."""

_KEYWORD = re.compile(
    rb"(?:[\w()]+\s+)*?(?:def|class|fn|func|function|sub|struct|enum|union|interface|trait|impl)\s+"
    rb"(?:\([^)]*\)\s*)?([\w.:]*\w)\s*(?:[({<:]|$|extends\b|implements\b)"
)
# As in C, `type name(`, or in the first column `name(` alone.
_SIGNATURE = re.compile(rb"(?:[\w:<>,\[\]]+[\s*&]+)*([A-Za-z_][\w:~]*)\s*\(")
_STATEMENT = re.compile(
    rb"(?:if|elif|else|for|while|do|switch|case|with|except|catch|return|yield|await|assert|raise|throw|from|new)\b"
)
_COMMENT = re.compile(rb"#(?![a-z])|//|/\*|\*(?:\s|/|$)")
# Lines whose indentation says nothing: comments, the preprocessor's, brackets and C's labels.
_FLOATING = re.compile(rb"[#{})\]]|//|/\*|\*(?:\s|/|$)|(?!else|try|except|finally)\w+:$")
_WORD = re.compile(rb"[\w\x80-\xff]")


def indent(line: bytes) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs())


def has_words(line: bytes) -> bool:
    return bool(_WORD.search(line))


def code(lines: Lines) -> list[bytes]:
    """The lines that are neither comments nor mere blanks and brackets."""
    return [line for line in lines if has_words(line) and not _COMMENT.match(line.lstrip())]


def mostly(answers: Sequence[bool]) -> bool:
    return 2 * sum(answers) > len(answers)


def defined_name(line: bytes) -> bytes | None:
    """The name of the function or type whose definition starts on this line."""
    text = line.strip()[:200]
    if text.endswith(b";") or _STATEMENT.match(text):
        return None
    if match := _KEYWORD.match(text):
        return match[1]
    if not (match := _SIGNATURE.match(text)):
        return None
    if indent(line):
        return match[1] if match.start(1) and text.endswith(b"{") else None
    return match[1] if match.start(1) else text  # A macro such as TEST(name) is known by its arguments.


def _decorated(lines: Lines, at: int) -> bytes:
    """The line that the decorator at `at` stands on."""
    depth = indent(lines[at])
    later = (lines[below] for below in range(at, len(lines)))
    return next((line for line in later if indent(line) <= depth and line.lstrip()[:1].isalpha()), b"")


def section(lines: Lines, at: int) -> Section:
    """The section of the line at `at`. A definition's first line and its decorators belong to it."""
    names: list[bytes] = []
    own = lines[at].strip()
    depth = indent(lines[at]) + (not _COMMENT.match(own))
    for above in range(at, -1, -1):
        if not depth:
            break
        line, text = lines[above], lines[above].strip()
        if text and indent(line) < depth and not _FLOATING.match(text):
            depth = indent(line)
            if name := defined_name(_decorated(lines, above) if text.startswith(b"@") else line):
                names.append(name)
    return tuple(reversed(names))


def times_defined(lines: Lines, wanted: Section) -> int:
    if not wanted:
        return 0
    named = (at for at, line in enumerate(lines) if wanted[-1] in line and defined_name(line) == wanted[-1])
    return sum(section(lines, at) == wanted for at in named)


def same_section(old_lines: Lines, old: Section, new_lines: Lines, new: Section) -> bool:
    """Whether the sections of two versions of a file are one. A name that is gone may have become a new name."""
    if old == new:
        return True
    level = next(level for level in range(len(old) + 1) if old[level : level + 1] != new[level : level + 1])
    still_there = old[level:] and times_defined(new_lines, old[: level + 1])
    there_before = new[level:] and times_defined(old_lines, new[: level + 1])
    return not still_there and not there_before


def find(lines: Lines, run: Lines) -> Iterator[int]:
    """Each index at which these lines follow each other."""
    at = -1
    while run:
        try:
            at = lines.index(run[0], at + 1)
        except ValueError:
            return
        if lines[at : at + len(run)] == run:
            yield at
