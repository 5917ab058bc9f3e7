"""Dividing a change into parts that mend independent files. In doubt, files stay together."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import permutations
from pathlib import PurePosixPath

from patchstack.git import blobs, edits
from patchstack.git.objects import Change, Entry, Objects

# At the start of a line: `def f(`, `int f(`, `class C`, `#define M` or `NAME =`. Indented: a method.
_DEFINITION = re.compile(
    r"(?:\w[\w*& ]*?)?\b(\w+) *(?:\(|=|:.*=)|(?:class|struct|enum|type|#define) +(\w+)|\s+(?:async )?def (\w+)"
)


@dataclass(frozen=True)
class _Mended:
    """`touches` are the definitions that the edits are in; `uses` their words that the file does not define."""

    touches: set[str]
    uses: set[str]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def _defined(lines: Iterable[str]) -> list[str]:
    return [match[match.lastindex or 0] for line in lines if (match := _DEFINITION.match(line))]


def text_of(objects: Objects, entry: Entry | None) -> str:
    return objects.read(entry.blob).decode(errors="replace") if entry and blobs.is_file(entry) else ""


def _mended(objects: Objects, old: Entry, new: Entry) -> _Mended:
    before = text_of(objects, old).split("\n")
    touches, uses = set(), set()
    for edit in edits.between(objects, old.blob, new.blob) if blobs.is_file(old) and blobs.is_file(new) else []:
        lines = b"".join(edit.removed + edit.added).decode(errors="replace").split("\n")
        touches.update(_defined(lines))
        if any(line[:1].isspace() for line in lines):
            above = before[: edit.start]
            touches.update(_defined(above)[-1:], _defined(line for line in above if not line[:1].isspace())[-1:])
        uses |= words("\n".join(lines + before[max(0, edit.start - 3) : edit.start]))
    return _Mended(touches, uses - set(_defined(before + text_of(objects, new).split("\n"))))


def stem(path: str) -> str:
    return PurePosixPath(path).stem


def named_by(test: str, sources: Collection[str]) -> set[str]:
    """The source files whose name is in the test file's: of `a` and `a_b`, test_a_b.py names the second alone."""
    name = f"_{stem(test).replace('-', '_')}_"
    named = {path for path in sources if f"_{stem(path).replace('-', '_')}_" in name}
    return {path for path in named if not any(stem(path) in stem(other) != stem(path) for other in named)}


def imported(text: str, paths: Collection[str]) -> set[str]:
    """Those of the paths that this text imports, includes or names."""
    named = words(" ".join(re.findall(r"(?m)^.*\b(?:import|include|require|import_module)\b.*", text)))
    files = set(re.findall(r"[\w.-]+", text))
    return {path for path in paths if stem(path) in named or PurePosixPath(path).name in files}


def divide(objects: Objects, change: Change, tests: Collection[str]) -> list[Change]:
    """The parts of `change`, each with its own files among `tests`."""
    sources = [path for path in change if path not in tests]
    edited = {path: (old, new) for path, (old, new) in change.items() if path not in tests and old and new}
    # A file that comes or goes is there for the sake of another, or is half of a rename.
    if len(sources) < 2 or len(edited) < len(sources):
        return [change]
    covered = {test: named_by(test, sources) | imported(text_of(objects, change[test][1]), sources) for test in tests}
    if not all(covered.values()):
        return [change]
    mended = {path: _mended(objects, *entries) for path, entries in edited.items()}
    ties = [{test, *paths} for test, paths in covered.items()]
    ties += [
        {one, other}
        for one, other in permutations(sources, 2)
        if stem(one) == stem(other) or ({stem(one)} | mended[one].touches) & mended[other].uses
    ]
    groups = [{path} for path in change]
    for tie in ties:
        joined = {path for group in groups if group & tie for path in group}
        groups = [group for group in groups if not group & tie] + [joined]
    if tests and not all(group & set(tests) for group in groups):
        return [change]
    groups.sort(key=lambda group: min(group - set(tests)))
    return [{path: change[path] for path in change if path in group} for group in groups]
