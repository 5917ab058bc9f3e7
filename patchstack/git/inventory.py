"""Everything in a checkout that patchstack did not put there.

Nothing here looks for kinds of work. Every file and every commit counts as somebody's work unless it is accounted for:
by being in the commit that is checked out, or by the list of ids that patchstack keeps of what it wrote.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from patchstack.git.objects import GITLINK, Tree, parents, parse_tree
from patchstack.git.repo import Repo

BRANCH = "patched"
UPSTREAM = "upstream"
OWN = "patchstack-own"

_LARGE = 64 * 1024 * 1024  # Such a file is known by its size and time, and not read.
# Files that hold nothing of their own. Git's objects, refs and index are examined through git.
_DERIVED = re.compile(
    r"(.*/)?(__pycache__/[^/]*\.pyc|\.pytest_cache/.*)"
    r"|\.git/((objects|refs|reftable|rr-cache)/.*|packed-refs|info/refs|.*\.lock|\.?patchstack[^/]*)"
    r"|\.git/(modules/.*/)?(index|logs/.*|(\w+_)?HEAD|AUTO_MERGE|MERGE_(MSG|MODE|RR)|COMMIT_EDITMSG)"
)


@dataclass(frozen=True)
class Item:
    """A file, a ref or a commit. It is `in_sight` if it is a ref, or a file of the checkout's own work tree."""

    id: str
    name: str
    in_sight: bool
    is_file: bool = False


def _blob_id(path: Path, algorithm: str) -> str:
    stat = path.lstat()
    if path.is_symlink():
        data = os.fsencode(path.readlink())
    elif path.is_file() and stat.st_size < _LARGE:
        data = path.read_bytes()
    else:
        return f"{stat.st_size}@{stat.st_mtime_ns}"
    return hashlib.new(algorithm, b"blob %d\0%s" % (len(data), data)).hexdigest()


def _paths(folder: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (str(Path(parent, name).relative_to(folder)) for name in (*files, *links))


def _files(repo: Repo, head: Tree) -> Iterator[Item]:
    assert repo.work_tree
    algorithm = repo.object_format()
    submodules = {path for path, entry in head.items() if entry.mode == GITLINK}
    for path in sorted(_paths(repo.work_tree)):
        if path not in head and _DERIVED.fullmatch(path):
            continue
        blob = _blob_id(repo.work_tree / path, algorithm)
        if path in head and blob != head[path].blob and (repo.work_tree / path).is_file():
            blob = repo.text("hash-object", "--", path)  # .gitattributes may have changed its line ends.
        if path not in head or blob != head[path].blob:
            yield Item(blob, path, not path.startswith(".git/") and submodules.isdisjoint(parents(path)), True)
    for row in os.fsdecode(repo.run("ls-files", "--stage", "-z")).split("\0")[:-1]:
        (_, blob, stage), path = row.partition("\t")[0].split(), row.partition("\t")[2]
        if stage == "0" and (path not in head or blob != head[path].blob):
            yield Item(blob, f"a staged change to {path}", True, True)


def _refs(repo: Repo) -> Iterator[Item]:
    for row in repo.text("for-each-ref", "--format=%(objectname) %(refname)").splitlines():
        target, name = row.split(" ", 1)
        if name.startswith("refs/patchstack/"):
            yield Item(target, "a resolution of a conflict", False)
        elif name not in (f"refs/heads/{BRANCH}", f"refs/heads/{UPSTREAM}"):
            yield Item(f"{name}@{target}", name, True)


def _commits(repo: Repo, known: Collection[str]) -> Iterator[Item]:
    """Also those that no ref names, such as another work tree's, or one that only the reflog remembers."""
    listed = repo.text("cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objecttype) %(objectname)")
    revisions = [f"^{one}" if one in known else one for one in re.findall(r"(?m)^commit (\w+)", listed)]
    for commit in repo.run("rev-list", "--stdin", stdin="\n".join([*revisions, ""]).encode()).decode().split():
        yield Item(commit, f"the commit {commit[:12]}", False)


def foreign(repo: Repo, stored: Collection[str] = ()) -> list[Item]:
    """What is not accounted for. `stored` holds the ids of more commits, trees and blobs that are safe elsewhere."""
    own = repo.git_dir / OWN
    known = {*stored, *(own.read_text().split() if own.exists() else ())}
    head = parse_tree(repo.run("ls-tree", "-rz", "HEAD")) if repo.resolve("HEAD") else {}
    return [item for item in (*_files(repo, head), *_refs(repo), *_commits(repo, known)) if item.id not in known]


def note_own(repo: Repo, ids: Iterable[str], files: Iterable[Path] = ()) -> None:
    """Note these objects and files as patchstack's. A commit stands for its history."""
    ids = list(ids)
    algorithm = "sha256" if any(len(one) == 64 for one in ids) else "sha1"
    with (repo.git_dir / OWN).open("a") as own:
        own.writelines(f"{one}\n" for one in (*ids, *(_blob_id(file, algorithm) for file in files)))


@contextmanager
def writing(repo: Repo) -> Iterator[None]:
    """Whatever appears in the checkout during this block is patchstack's."""
    before = {item.id for item in foreign(repo)}
    yield
    note_own(repo, [item.id for item in foreign(repo) if item.id not in before])
