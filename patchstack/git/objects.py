"""A scratch repository, and trees, changes and commits in it as plain values.

Starting a process costs more than git's work on a typical patch, so everything here is done in batches.
"""

import hashlib
import io
import os
import re
import shutil
import subprocess
import tempfile
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from patchstack.git.repo import Repo, failure
from patchstack.stack.mail import Meta, tidy

REGULAR = "100644"
SYMLINK = "120000"
GITLINK = "160000"
_REMEMBERED = 8 << 20  # bytes


class Entry(NamedTuple):
    mode: str
    blob: str


Tree = dict[str, Entry]
Change = dict[str, tuple[Entry | None, Entry | None]]
"""For each path that differs, its entry before and after. None where there is no file."""


@dataclass(frozen=True)
class Commit:
    id: str
    parents: list[str]
    meta: Meta


def parents(path: str) -> Iterator[str]:
    """The folders above a tree's path, nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def difference(old: Mapping[str, Entry], new: Mapping[str, Entry]) -> Change:
    paths = sorted(old.keys() | new.keys())
    return {path: (old.get(path), new.get(path)) for path in paths if old.get(path) != new.get(path)}


def reverse(change: Change) -> Change:
    return {path: (new, old) for path, (old, new) in change.items()}


def advance(tree: Tree, change: Change) -> Tree:
    """Make `change` in `tree` itself, and return it."""
    for path, (_, new) in change.items():
        if new:
            tree[path] = new
        else:
            tree.pop(path, None)
    return tree


def parse_tree(listed: bytes) -> Tree:
    """What `git ls-tree -rz` printed."""
    rows = (row.split("\t", 1) for row in os.fsdecode(listed).split("\0")[:-1])
    return {path: Entry(info[:6], info.rpartition(" ")[2]) for info, path in rows}


def split_lines(text: bytes) -> list[bytes]:
    """As git does: only a line feed ends a line."""
    return io.BytesIO(text).readlines()


def listing(files: Mapping[str, str]) -> bytes:
    """Blobs by their plain names, as git lists a tree."""
    return "".join(f"{REGULAR} blob {blob}\t{name}\n" for name, blob in files.items()).encode()


def _quoted(path: str) -> bytes:
    return b'"%s"' % re.sub(rb'["\\\n]', lambda match: b"\\%03o" % match[0][0], os.fsencode(path))


def _commit_header(mark: int, parent: str | None, meta: Meta) -> bytes:
    # The author commits too, at the author's date: the id then depends on nothing but the patch and its parent.
    person = f"{meta.name} <{meta.email}> {meta.date}".lstrip().encode("utf-8", "surrogateescape")
    message = meta.message.encode("utf-8", "surrogateescape")
    header = b"commit refs/scratch\nmark :%d\nauthor %s\ncommitter %s\n" % (mark, person, person)
    return header + b"data %d\n%s\n" % (len(message), message) + (f"from {parent}\n".encode() if parent else b"")


class Objects(Repo):
    """A bare repository that lives for one command."""

    _fetch_options = ("--update-shallow",)  # A fork may be a shallow clone.

    def __init__(self, git_dir: Path, work_tree: Path | None = None) -> None:
        super().__init__(git_dir, work_tree)
        self._servers: dict[tuple[str, ...], subprocess.Popen[bytes]] = {}
        self._format = "sha1"
        self.merges: dict[tuple[str, str, str], str] = {}  # (base, ours, theirs) blobs: their merge, "" if none
        self.edits: dict[tuple[str, str], list[Any]] = {}  # (old, new) blobs: the edits between them
        self.applied: dict[Hashable, Change] = {}  # a diff, with the change that it declares: what it gave
        self.verdicts: dict[Hashable, Any] = {}  # a change of lines, and the files that it meets: what becomes of it
        self.tips: list[str] = []  # the last commit of each line that was made here
        self._texts: OrderedDict[str, bytes] = OrderedDict()  # see `remember`
        self._remembered = 0  # their size
        self.lines = lru_cache(maxsize=16)(lambda blob: split_lines(self.read(blob)))

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].communicate()

    def object_format(self) -> str:
        return self._format

    def use_format(self, object_format: str) -> None:
        """Name objects by this hash, as upstream's repository does. Call it before anything is written."""
        if object_format != self._format:
            self.close()
            shutil.rmtree(self.git_dir)
            Repo.create(self.git_dir, object_format=object_format)
            self._format = object_format

    def borrow(self, other: Repo) -> None:
        """Read another repository's objects as if they were here."""
        with (self.git_dir / "objects/info/alternates").open("ab") as alternates:
            alternates.write(_quoted(str(other.git_dir / "objects")) + b"\n")
        self.close()

    def _ask(self, command: tuple[str, ...], request: str) -> tuple[list[str], subprocess.Popen[bytes]]:
        server = self._servers.get(command) or self._servers.setdefault(command, self.start(*command))
        assert server.stdin and server.stdout and server.stderr
        server.stdin.write(os.fsencode(request) + b"\n")
        server.stdin.flush()
        if not (answer := server.stdout.readline()):
            raise failure(command[0], server.stderr.read())
        return answer.decode().split(), server

    def find(self, kind: str, prefix: str) -> str | None:
        """The full id of the blob or the commit whose id starts so, if there is exactly one."""
        answer, _ = self._ask(("cat-file", "--batch-check"), prefix)
        return answer[0] if answer[1] == kind else None

    def find_all(self, kind: str, prefixes: Sequence[str]) -> dict[str, str]:
        """As `find`, in one process. Those that are not found are left out."""
        rows = self.run("cat-file", "--batch-check", stdin="\n".join([*prefixes, ""]).encode()).decode().splitlines()
        answers = zip(prefixes, map(str.split, rows), strict=True)
        return {prefix: answer[0] for prefix, answer in answers if answer[1] == kind}

    def remember(self, text: bytes) -> None:
        """Keep a text that is likely to be read soon, so that git need not be asked. The oldest make room."""
        blob = hashlib.new(self._format, b"blob %d\0%b" % (len(text), text)).hexdigest()
        self._remembered += len(text) - len(self._texts.pop(blob, b""))
        self._texts[blob] = text
        while self._remembered > _REMEMBERED:
            self._remembered -= len(self._texts.popitem(last=False)[1])

    def read(self, blob: str) -> bytes:
        if blob in self._texts:
            return self._texts[blob]
        answer, server = self._ask(("cat-file", "--batch"), blob)
        if len(answer) != 3:
            raise failure("cat-file", " ".join(answer).encode())
        assert server.stdout
        return server.stdout.read(int(answer[2]) + 1)[:-1]

    def write(self, data: bytes) -> str:
        (self.git_dir / "blob").write_bytes(data)
        return self._ask(("hash-object", "-w", "--no-filters", "--stdin-paths"), "blob")[0][0]

    def tree(self, commit: str) -> Tree:
        return parse_tree(self.run("ls-tree", "-rz", commit))

    def flat_tree(self, files: Mapping[str, str]) -> str:
        """A tree of blobs by their plain names, for doing many files in one process."""
        return self.run("mktree", "--missing", stdin=listing(files)).decode().strip()

    def _import(self, stream: Iterable[bytes]) -> list[str]:
        """Run fast-import, and return the ids of the marked commits."""
        marks = self.git_dir / "marks"
        settings = ("-c", "core.compression=1", "-c", "core.fsync=none", "-c", "fastimport.unpackLimit=0")
        options = ("--quiet", "--force", "--done", "--depth=0", f"--export-marks={marks}")
        with self.start(*settings, "fast-import", *options) as process:
            assert process.stdin
            try:
                process.stdin.writelines(stream)
                error = process.communicate(b"done\n")[1]
            except BrokenPipeError:
                error = process.communicate()[1]
        if process.returncode:
            raise failure("fast-import", error)
        ids = dict(line.split() for line in marks.read_text().splitlines())
        self.tips.append(ids[f":{len(ids)}"])
        return [ids[f":{mark}"] for mark in range(1, len(ids) + 1)]

    def commit_files(self, files: Iterable[tuple[str, str, bytes]], meta: Meta) -> str:
        """A root commit of files given as (path, mode, content)."""

        def stream() -> Iterator[bytes]:
            yield _commit_header(1, None, meta)
            for path, mode, data in files:
                yield b"M %s inline %s\ndata %d\n%s\n" % (mode.encode(), _quoted(path), len(data), data)

        return self._import(stream())[0]

    def commit(self, parent: str | None, steps: Sequence[tuple[Meta, Change]]) -> list[str]:
        """A line of commits on `parent`, one a step. The same input gives the same ids."""

        def stream() -> Iterator[bytes]:
            for mark, (meta, change) in enumerate(steps, 1):
                yield _commit_header(mark, parent if mark == 1 else None, meta)
                yield from (b"D %s\n" % _quoted(path) for path, (_, new) in change.items() if not new)
                for path, (_, new) in change.items():
                    if new:
                        yield b"M %s %s %s\n" % (new.mode.encode(), new.blob.encode(), _quoted(path))

        return self._import(stream()) if steps else []

    def show(self, commit: str) -> Commit:
        return self.log("-1", commit)[0]

    def mentioning(self, text: str, branch: str) -> list[Commit]:
        """The commits along the branch's first parents whose message holds the text."""
        return self.log("--first-parent", "--fixed-strings", f"--grep={text}", branch)

    def log(self, *revisions: str) -> list[Commit]:
        """Commits, parents first."""
        form = "--format=%H%x00%P%x00%an%x00%ae%x00%ad%x00%B"
        fields = self.run("log", "-z", "--reverse", "--topo-order", "--date=raw", form, *revisions, "--").split(b"\0")[
            :-1
        ]
        texts = [field.decode("utf-8", "surrogateescape") for field in fields]
        rows = (texts[at : at + 6] for at in range(0, len(texts), 6))
        return [
            Commit(commit, parents.split(), Meta(tidy(message), name, email, date))
            for commit, parents, name, email, date, message in rows
        ]

    def _diff_tree(self, commits: Sequence[str], *options: str) -> bytes:
        return self.run("diff-tree", "--stdin", "--always", "-r", *options, stdin="\n".join([*commits, ""]).encode())

    def diffs(self, commits: Sequence[str]) -> list[bytes]:
        """Each commit's diff against its parent, as a stored patch holds it."""
        output = self._diff_tree(commits, "-p", "-M", "--binary", "--full-index")
        return re.split(rb"(?m)^[0-9a-f]{40,64}\n", output)[1:]

    def changes(self, commits: Sequence[str]) -> list[Change]:
        """What each commit changes."""
        changes: list[Change] = []
        fields = iter(os.fsdecode(self._diff_tree(commits, "-z", "--raw", "--no-renames")).split("\0")[:-1])
        for field in fields:
            if not field.startswith(":"):
                changes.append({})
                continue
            old_mode, new_mode, old, new, _ = field[1:].split()
            changes[-1][next(fields)] = (
                Entry(old_mode, old) if int(old_mode) else None,
                Entry(new_mode, new) if int(new_mode) else None,
            )
        return changes

    @contextmanager
    def index(self, tree: Mapping[str, Entry]) -> Iterator[dict[str, str]]:
        """The environment in which git uses a temporary index that holds `tree`."""
        env = {"GIT_INDEX_FILE": str(self.git_dir / "temporary-index")}
        try:
            rows = "".join(f"{entry.mode} {entry.blob}\t{path}\0" for path, entry in sorted(tree.items()))
            if rows:
                self.run("update-index", "-z", "--index-info", stdin=os.fsencode(rows), env=env)
            yield env
        finally:
            Path(env["GIT_INDEX_FILE"]).unlink(missing_ok=True)

    def apply(self, tree: Mapping[str, Entry], diffs: Sequence[bytes], strip: int = 1) -> Tree:
        """`tree` after the diffs, in one process and without fuzz. Every blob on the way is stored too."""
        with self.index(tree) as env, tempfile.TemporaryDirectory(dir=self.git_dir) as folder:
            names = [f"{Path(folder).name}/{number}" for number in range(len(diffs))]
            for name, text in zip(names, diffs, strict=True):
                (self.git_dir / name).write_bytes(text)
            self.run(
                "-c", "core.compression=0", "apply", "--cached", "--whitespace=nowarn", f"-p{strip}", *names, env=env
            )
            rows = os.fsdecode(self.run("ls-files", "-sz", env=env)).split("\0")[:-1]
        return {row.split("\t", 1)[1]: Entry(*row.split(" ", 2)[:2]) for row in rows}

    def can_revert(self, tree: Mapping[str, Entry], diff: bytes, strip: int) -> bool:
        """Whether the diff can be taken back out of `tree`, with all its context."""
        with self.index(tree) as env:
            options = ("--cached", "--check", "--reverse", f"-p{strip}")
            return self.call("apply", *options, stdin=diff, env=env, ok=(0, 1, 128))[0] == 0

    def settings(self, blob: str) -> dict[str, str]:
        """What a file in the form of git's configuration says."""
        rows = os.fsdecode(self.run("config", "--blob", blob, "--list", "-z")).split("\0")
        return dict(row.partition("\n")[::2] for row in rows)

    def extract(self, tree: Mapping[str, Entry], folder: Path) -> Path:
        """Write `tree` as plain files into `folder`, and return it."""
        folder.mkdir(parents=True, exist_ok=True)
        with self.index(tree) as env:
            self.call("checkout-index", "-af", env=env | {"GIT_WORK_TREE": str(folder.absolute())}, cwd=folder)
        return folder


@contextmanager
def scratch() -> Iterator[Objects]:
    with tempfile.TemporaryDirectory(prefix="patchstack-") as folder:
        objects = Objects(Repo.create(Path(folder)).git_dir)
        try:
            yield objects
        finally:
            objects.close()
