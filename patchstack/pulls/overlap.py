"""Other people's open pull requests that change the same lines as one of our branches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from patchstack.errors import PatchstackError
from patchstack.forge.model import Pull, author
from patchstack.forge.transport import Refused
from patchstack.git import blobs, edits
from patchstack.git.objects import difference
from patchstack.progress import log
from patchstack.pulls.fork import Fork
from patchstack.pulls.parts import Branch
from patchstack.pulls.split import Split
from patchstack.stack import diff
from patchstack.stack.diff import Hunk


@dataclass(frozen=True)
class Overlap:
    """`places` are FILE:LINE on upstream's branch. `same_change`: it makes every edit that our fix makes."""

    number: int
    url: str
    title: str
    author: str | None
    places: list[str]
    same_change: bool


@dataclass(frozen=True)
class _Edit:
    """Lines that take the place of `removed`, which follow `start` lines of the file. None has its line end."""

    start: int
    removed: list[bytes]
    added: list[bytes]

    def meets(self, other: "_Edit") -> bool:
        """Edits that only border on each other count too: git cannot merge them."""
        return self.start <= other.start + len(other.removed) and other.start <= self.start + len(self.removed)


def _bare(lines: Sequence[bytes]) -> list[bytes]:
    return [line.rstrip() for line in lines]


def _nearest(lines: Sequence[bytes], run: Sequence[bytes], near: int) -> int | None:
    starts = [at for at, line in enumerate(lines) if run and line == run[0] and lines[at : at + len(run)] == run]
    return min(starts, key=lambda at: abs(at - near), default=None)


def _edits_in(hunk: Hunk, lines: Sequence[bytes]) -> Iterator[_Edit]:
    """The hunk's edits, placed by their text: a pull request's line numbers are as old as its branch."""
    said = hunk.start - bool(hunk.before)
    top, passed = _nearest(lines, _bare(hunk.before), said), 0
    body = (line for line in hunk.lines[1:] if not line.startswith(b"\\"))
    for changed, group in groupby(body, key=lambda line: line.startswith((b"+", b"-"))):
        run = list(group)
        removed = _bare([line[1:] for line in run if not line.startswith(b"+")])
        if changed:
            start = _nearest(lines, removed, said + passed) if top is None else top + passed
            added = _bare([line[1:] for line in run if line.startswith(b"+")])
            yield _Edit(said + passed if start is None else start, removed, added)
        passed += len(removed)


def _their_edits(hunks: str | None, lines: Sequence[bytes]) -> list[_Edit]:
    """Where the hunks are not known, any line of the file may be changed."""
    try:
        (file,) = diff.parse(f"--- a/file\n+++ b/file\n{hunks or ''}\n".encode(errors="replace"), "").files
    except (PatchstackError, ValueError):
        return [_Edit(0, list(lines), [])]
    return [edit for hunk in file.hunks for edit in _edits_in(hunk, lines)]


class _Ours:
    """What a branch changes in upstream's files, its tests aside."""

    def __init__(self, made: Split, branch: Branch) -> None:
        objects = made.objects
        sources = {path for part in branch.own for path in part.sources}
        self.lines: dict[str, list[bytes]] = {}
        self.edits: dict[str, list[_Edit]] = {}
        for path, entries in difference(made.layout.onto, objects.tree(made.heads[branch])).items():
            if path in sources:
                old, new = (one.blob if one and blobs.is_file(one) else objects.write(b"") for one in entries)
                self.lines[path] = lines = _bare(objects.read(old).split(b"\n"))
                found = [_Edit(e.start, _bare(e.removed), _bare(e.added)) for e in edits.between(objects, old, new)]
                self.edits[path] = found or [_Edit(0, lines, [b"binary, or only its mode changes"])]

    def compare(self, pull: Pull, files: Mapping[str, str | None]) -> Overlap | None:
        places, same = [], True
        for path, ours in self.edits.items():
            theirs = _their_edits(files[path], self.lines[path]) if path in files else []
            places += [f"{path}:{edit.start + 1}" for edit in ours if any(map(edit.meets, theirs))]
            same &= all(edit in theirs for edit in ours)
        return Overlap(pull.number, pull.html_url, pull.title, author(pull), places, same) if places else None


def find(made: Split, fork: Fork, branches: Sequence[Branch]) -> dict[Branch, list[Overlap]]:
    """Asks GitHub once for the files of each open pull request that is not ours."""
    ours = {branch: _Ours(made, branch) for branch in branches}
    found: dict[Branch, list[Overlap]] = {branch: [] for branch in branches}
    by_commit: dict[tuple[str, str], dict[str, str | None]] = {}
    others = fork.finder.others if branches else []
    if others:
        log.info("comparing with %d open pull requests", len(others))
    for pull in others:
        if (key := (pull.base.ref, pull.head.sha)) not in by_commit:
            try:
                by_commit[key] = fork.github.changed_files(fork.upstream, pull)
            except Refused as error:
                if error.status not in (404, 422):
                    raise
                log.warning("note: %s was not compared with ours: %s", pull.html_url, error.problem)
                continue
        for branch in branches:
            found[branch] += filter(None, [ours[branch].compare(pull, by_commit[key])])
    return found
