"""Checkouts that people work in: writing one, and finding out what it holds."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from patchstack.git import inventory
from patchstack.git.inventory import BRANCH as BRANCH
from patchstack.git.inventory import UPSTREAM
from patchstack.git.merge import Pick, commit_pair
from patchstack.git.objects import GITLINK, Objects, Tree, parse_tree
from patchstack.git.repo import Repo
from patchstack.stack.mail import Meta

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

    def unmerged(self) -> list[str]:
        return self.text("diff", "--name-only", "--diff-filter=U").splitlines()

    def unstaged(self) -> list[str]:
        """The changed and new files that `git add -A` would take."""
        changed = self.text("--no-optional-locks", "diff", "--name-only")
        ignored = ("--exclude-standard", *(f"--exclude={name}" for name in _CACHES))
        return (changed or self.text("ls-files", "--others", *ignored)).splitlines()

    def added_since(self, commit: str) -> list[str]:
        return self.text("diff", "--cached", "--name-only", "--diff-filter=A", commit).splitlines()

    def staged_tree(self) -> str:
        return self.text("write-tree")

    def reset(self, commit: str) -> None:
        """Put patchstack's branch, and every tracked file, at this commit."""
        self.run("symbolic-ref", "HEAD", f"refs/heads/{BRANCH}")
        self.run("reset", "--quiet", "--hard", commit)

    def repair_work_trees(self) -> None:
        """After a move: its linked work trees name it by its path."""
        self.run("worktree", "repair")

    def absent_submodules(self) -> list[str]:
        links = (path for path, entry in self.tree("HEAD").items() if entry.mode == GITLINK)
        return [path for path in links if not (self.folder / path / ".git").exists()]

    def clone_submodules(self, paths: Sequence[str], origin: str, local: bool) -> None:
        """Their addresses may be relative to `origin`, and only with `local` be on this machine."""
        settings = ["-c", f"remote.origin.url={origin}", *(["-c", "protocol.file.allow=always"] if local else [])]
        update = ["submodule", "--quiet", "update", "--init", "--recursive", "--checkout"]
        with inventory.writing(self):
            self.run(*settings, "--literal-pathspecs", *update, "--", *paths, remote=True)

    def apply_what_fits(self, diff: bytes, strip: int) -> None:
        """The other hunks are left in *.rej files."""
        with inventory.writing(self):
            self.call("apply", "--whitespace=nowarn", "--reject", f"-p{strip}", stdin=diff, ok=(0, 1, 128))

    def try_pick(self, objects: Objects, pick: Pick, meta: Meta) -> None:
        commit = commit_pair(objects, pick, meta)[1]
        self.receive(objects, [commit])
        self.cherry_pick([commit])

    def tree(self, revision: str) -> Tree:
        return parse_tree(self.run("ls-tree", "-rz", revision))

    def cherry_pick(self, commits: Sequence[str]) -> None:
        """As far as the first that conflicts."""
        options = ("--keep-redundant-commits", "--allow-empty-message")
        with inventory.writing(self):
            self.call("-c", "merge.directoryRenames=true", "cherry-pick", *options, *commits, ok=(0, 1))

    def receive(self, objects: Objects, commits: Sequence[str]) -> None:
        objects.send(commits, self)
        inventory.note_own(self, commits)


def write(
    objects: Objects, folder: Path, upstream: str, head: str, picks: Sequence[str] = (), messages: Sequence[str] = ()
) -> Checkout:
    """Make a checkout of `head`. `picks` are then cherry-picked, as far as the first that conflicts.

    Git drops a message's comment lines as it commits, so comments get a sign that starts no line of `messages`.
    """
    starts = {line[:1] for message in messages for line in message.split("\n")}
    comment = next((sign for sign in "#;@!$%^&|:~?=" if sign not in starts), "#")
    Repo.create(folder, bare=False, object_format=objects.object_format())
    checkout = Checkout(folder)
    with (checkout.git_dir / "config").open("a") as config:
        # With the user's own autocrlf, the first amended commit would change every line ending.
        config.write(f'[core]\n\tautocrlf = false\n\tcommentChar = "{comment}"\n[merge]\n\tconflictStyle = diff3\n')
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
