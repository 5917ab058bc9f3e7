"""Checkouts that people work in: writing one, and finding out what it holds."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from patchstack.git import inventory
from patchstack.git.inventory import BRANCH as BRANCH
from patchstack.git.inventory import UPSTREAM
from patchstack.git.objects import Objects
from patchstack.git.repo import Repo

_CACHES = ("__pycache__", ".pytest_cache")
_FOLDERS = {"rebase-merge": "rebase", "rebase-apply": "am", "sequencer": "cherry-pick"}
_HEADS = {"CHERRY_PICK_HEAD": "cherry-pick", "MERGE_HEAD": "merge", "REVERT_HEAD": "revert"}


class Checkout(Repo):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / ".git", folder)
        self.folder = folder

    def operation(self) -> str | None:
        """The git command that is waiting for --continue, if any."""
        for name, command in (_FOLDERS | _HEADS).items():
            if (self.git_dir / name).exists():
                return command
        if (self.git_dir / "reftable").exists() or self.git_dir.is_file():  # Such heads are no files here.
            return next((command for name, command in _HEADS.items() if self.resolve(name)), None)
        return None

    def _status(self, *options: str) -> list[str]:
        rows = self.run("--no-optional-locks", "status", "--porcelain", "-z", "--no-renames", *options)
        return [row[3:] for row in os.fsdecode(rows).split("\0")[:-1]]

    def modified(self) -> list[str]:
        return self._status("--untracked-files=no")

    def untracked(self) -> list[str]:
        """Files that git does not hold, ignored ones too, but for Python's caches."""
        paths = set(self._status("--untracked-files=all", "--ignored")) - set(self.modified())
        return sorted(path for path in paths if not set(_CACHES) & set(path.split("/")))

    def cherry_pick(self, commits: Sequence[str]) -> None:
        """As far as the first that conflicts."""
        options = ("--keep-redundant-commits", "--allow-empty-message")
        with inventory.writing(self):
            self.call("-c", "merge.directoryRenames=true", "cherry-pick", *options, *commits, ok=(0, 1))

    def receive(self, objects: Objects, commits: Sequence[str]) -> None:
        objects.send(commits, self)
        inventory.note_own(self, commits)


def write(objects: Objects, folder: Path, upstream: str, head: str, picks: Sequence[str] = ()) -> Checkout:
    """Make a checkout of `head`. `picks` are then cherry-picked, as far as the first that conflicts."""
    Repo.create(folder, bare=False, object_format=objects.object_format())
    checkout = Checkout(folder)
    with (checkout.git_dir / "config").open("a") as config:
        # With the user's own autocrlf, the first amended commit would change every line ending.
        config.write("[core]\n\tautocrlf = false\n[merge]\n\tconflictStyle = diff3\n")
    # An sdist has no .gitignore, so `git add -A` after a test run would put these into a patch.
    (checkout.git_dir / "info").mkdir()
    (checkout.git_dir / "info/exclude").write_text("".join(f"{name}/\n" for name in _CACHES))
    if (objects.git_dir / "objects/info/alternates").exists():
        objects.send([head, *picks], checkout)
    else:  # All came from sdists, so there is little else, and copying is quicker than packing.
        shutil.copytree(objects.git_dir / "objects", checkout.git_dir / "objects", dirs_exist_ok=True)
    checkout.set_refs({f"refs/heads/{BRANCH}": head, f"refs/heads/{UPSTREAM}": upstream})
    checkout.run("symbolic-ref", "HEAD", f"refs/heads/{BRANCH}")
    checkout.run("read-tree", "-u", "--reset", "HEAD")
    settings = [checkout.git_dir / "config", checkout.git_dir / "info/exclude"]
    inventory.note_own(checkout, [head, *picks, *objects.tips], settings)
    if picks:
        checkout.cherry_pick(picks)
    return checkout
