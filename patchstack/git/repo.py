"""Running git, the same way whatever the user's configuration and environment say."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path

from patchstack.errors import FREE_SPACE, PatchstackError
from patchstack.stack.guards import redact

# What ties git to one repository. A hook or an alias that calls patchstack passes these on.
_LOCAL = {
    f"GIT_{name}"
    for name in [
        "DIR",
        "WORK_TREE",
        "INDEX_FILE",
        "OBJECT_DIRECTORY",
        "ALTERNATE_OBJECT_DIRECTORIES",
        "COMMON_DIR",
        "NAMESPACE",
        "PREFIX",
        "SHALLOW_FILE",
        "GRAFT_FILE",
        "QUARANTINE_PATH",
        "DEFAULT_HASH",
        "DEFAULT_REF_FORMAT",
    ]
}
_ISOLATED = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_DEFAULT_REF_FORMAT": "files",  # Git 3's default is reftable, which older gits cannot read.
    "GIT_COMMITTER_NAME": "patchstack",
    "GIT_COMMITTER_EMAIL": "patchstack@invalid",
    # Git sets zlib up anew for each object. Without spare room, glibc grows and shrinks the heap every time, which was
    # four fifths of the time of fast-import.
    "MALLOC_TOP_PAD_": str(4 << 20),
}
_SETTINGS = [
    word
    for setting in (
        f"core.hooksPath={os.devnull}",
        f"core.attributesFile={os.devnull}",
        "core.fsmonitor=false",
        "gc.auto=0",
        "maintenance.auto=false",
    )
    for word in ("-c", setting)
]
_DISK_FULL = re.compile(
    rb"(?m)^(?:error|fatal): .*(No space left|Out of diskspace|Disk quota|couldn't write '|to write (new conf|file))"
)


class GitError(PatchstackError):
    def __init__(self, command: str, stderr: bytes) -> None:
        self.detail = redact(stderr.decode(errors="replace").strip())
        super().__init__(f"git {command} failed: {self.detail}", "Mend what git names, then run the command again.")

    @property
    def other_format(self) -> str | None:
        """The remote's object format, if a fetch failed because that is not ours."""
        match = re.search(r"mismatched algorithms: client \w+; server (\w+)", self.detail)
        return match[1] if match else None


def failure(command: str, stderr: bytes) -> PatchstackError:
    """A full disk is no GitError, which callers would blame on the patch or the remote."""
    error = GitError(command, stderr)
    return PatchstackError(error.problem, FREE_SPACE) if _DISK_FULL.search(stderr) else error


def without_repository() -> dict[str, str]:
    """The user's environment, less what points git at a repository."""
    return {name: value for name, value in os.environ.items() if name not in _LOCAL}


class Repo:
    """A bare repository, or with `work_tree` a checkout."""

    _fetch_options: tuple[str, ...] = ()

    def __init__(self, git_dir: Path, work_tree: Path | None = None) -> None:
        self.git_dir = git_dir.absolute()
        self.work_tree = work_tree and work_tree.absolute()
        place = {"GIT_DIR": str(self.git_dir), "LC_ALL": "C"}
        if self.work_tree:
            place["GIT_WORK_TREE"] = str(self.work_tree)
        self._remote_env = without_repository() | place
        kept = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k == "GIT_EXEC_PATH"}
        self._env = kept | _ISOLATED | place

    @classmethod
    def create(cls, folder: Path, *, bare: bool = True, object_format: str = "sha1") -> "Repo":
        repo = cls(folder) if bare else cls(folder / ".git", folder)
        repo.git_dir.mkdir(parents=True, exist_ok=True)
        repo.run("init", "--quiet", "--template=", f"--object-format={object_format}", *(["--bare"] if bare else []))
        return repo

    def object_format(self) -> str:
        """The hash that names its objects: sha1 or sha256."""
        return self.text("rev-parse", "--show-object-format")

    def start(
        self, *args: str, env: Mapping[str, str] = {}, remote: bool = False, cwd: Path | None = None
    ) -> subprocess.Popen[bytes]:
        """Start git. Only a command that talks to a `remote` reads the user's configuration, for credentials."""
        try:
            return subprocess.Popen(
                ["git", *_SETTINGS, *args],
                cwd=cwd or self.work_tree or self.git_dir,
                env={**(self._remote_env if remote else self._env), **env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except FileNotFoundError as error:
            if error.filename != "git":
                raise
            raise PatchstackError("git is not on the PATH", "Install git 2.32 or newer.") from None

    def call(
        self,
        *args: str,
        stdin: bytes = b"",
        env: Mapping[str, str] = {},
        remote: bool = False,
        cwd: Path | None = None,
        ok: Collection[int] = (0,),
    ) -> tuple[int, bytes]:
        """Git's exit code, which must be among `ok`, and its output."""
        with self.start(*args, env=env, remote=remote, cwd=cwd) as process:
            try:
                out, err = process.communicate(stdin)
            except BaseException:
                process.terminate()
                raise
        if process.returncode not in ok:
            raise failure(next(word for word in args if word[0] != "-" and "=" not in word), err)
        return process.returncode, out

    def run(self, *args: str, stdin: bytes = b"", env: Mapping[str, str] = {}, remote: bool = False) -> bytes:
        return self.call(*args, stdin=stdin, env=env, remote=remote)[1]

    def text(self, *args: str) -> str:
        return os.fsdecode(self.run(*args)).strip()

    def resolve(self, name: str) -> str | None:
        """The id of the commit that `name` stands for, if the repository has it."""
        code, out = self.call("rev-parse", "--verify", "-q", "--end-of-options", f"{name}^{{commit}}", ok=(0, 1, 128))
        return None if code else out.decode().strip()

    def is_ancestor(self, commit: str, of: str) -> bool:
        return self.call("merge-base", "--is-ancestor", commit, of, ok=(0, 1))[0] == 0

    def ancestors_among(self, commits: Collection[str], of: str) -> set[str]:
        revisions = "".join(f"{commit}\n" for commit in (*commits, f"^{of}")).encode()
        return set(commits).difference(self.run("rev-list", "--stdin", stdin=revisions).decode().split())

    def merge_base(self, one: str, other: str) -> str | None:
        return self.call("merge-base", one, other, ok=(0, 1))[1].decode().strip() or None

    def depth(self, commit: str) -> int:
        """How many commits its history has."""
        return int(self.text("rev-list", "--count", commit))

    def commit_date(self, commit: str) -> str:
        return self.text("log", "-1", "--format=%cd", "--date=raw", commit)

    def tags(self, merged_into: str | None = None) -> dict[str, str]:
        """Each tag's commit."""
        only = [f"--merged={merged_into}"] if merged_into else []
        rows = self.text("for-each-ref", *only, "--format=%(refname:strip=2) %(objectname) %(*objectname)", "refs/tags")
        return {words[0]: words[-1] for words in map(str.split, rows.splitlines())}

    def default_branch_of(self, url: str) -> str | None:
        match = re.match(rb"ref: refs/heads/(\S+)", self.run("ls-remote", "--symref", "--", url, "HEAD", remote=True))
        return match[1].decode() if match else None

    def remote_refs(self, url: str, names: Collection[str]) -> dict[str, str]:
        """The commits of those of these refs that the remote has."""
        rows = os.fsdecode(self.run("ls-remote", "--", url, *names, remote=True)).splitlines()
        return {name: commit for commit, name in map(str.split, rows)}

    def fetch(self, url: str, *refspecs: str, env: Mapping[str, str] = {}) -> None:
        # One pack, never loose objects: a fetch that is cut off then leaves no commit without its files.
        options = ("--quiet", "--prune", "--no-tags", "--no-recurse-submodules", "--keep", *self._fetch_options)
        self.run("fetch", *options, "--", url, *refspecs, env=env, remote=True)

    def remove_stale_locks(self) -> None:
        """Those that a killed git has left. The caller knows that no git runs here."""
        for stale in self.git_dir.rglob("*.lock"):
            stale.unlink()

    def set_refs(self, refs: Mapping[str, str]) -> None:
        updates = "".join(f"update {ref} {commit}\n" for ref, commit in refs.items())
        self.run("update-ref", "--no-deref", "--stdin", stdin=os.fsencode(updates))

    def send(self, commits: Collection[str], to: "Repo") -> None:
        """Copy these commits, with their history, into another repository."""
        # Through a pipe: git writes a pack beside its own objects, which may be on another file system.
        wanted = "\n".join([*commits, ""]).encode()
        to.run(
            "index-pack",
            "--stdin",
            stdin=self.run("pack-objects", "--revs", "--stdout", "--window=0", "--compression=1", stdin=wanted),
        )
