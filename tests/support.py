"""Real repositories and the real command line, for tests."""

import contextlib
import io
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from patchstack.cli.main import main

ROOT = Path(__file__).parents[1]
IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "Test"), ("EMAIL", "test@example.org"), ("DATE", "2026-01-01T00:00:00Z"))
}


def git(folder, *args, stdin=None, check=True, **env):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    clean |= IDENTITY | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_EDITOR": "true"} | env
    done = subprocess.run(["git", *map(str, args)], cwd=folder, input=stdin, env=clean, capture_output=True)
    assert not check or done.returncode == 0, done.stderr.decode()
    return os.fsdecode(done.stdout).strip()


def lines(count=30, **replaced):
    """A text of numbered lines; `l7="x"` replaces the seventh."""
    return "".join(replaced.get(f"l{n}", f"line {n}") + "\n" for n in range(1, count + 1))


def commit(folder, files, message="Change", **env):
    """Commit files given as text, bytes, None (delete), ("link", target) or ("exec", text)."""
    for name, content in files.items():
        path = folder / name
        path.unlink(missing_ok=True)
        kind, content = content if isinstance(content, tuple) else ("file", content)
        if content is None:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "link":
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            path.chmod(0o755 if kind == "exec" else 0o644)
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "--cleanup=verbatim", "-F-", stdin=os.fsencode(message), **env)
    return git(folder, "rev-parse", "HEAD")


def amend(folder, files):
    commit(folder, files)
    git(folder, "reset", "--soft", "HEAD~")
    git(folder, "commit", "-q", "--amend", "--no-edit")


def tree_id(folder, revision="HEAD"):
    return git(folder, "rev-parse", f"{revision}^{{tree}}")


def snapshot(folder):
    """Every file below a folder, with its bytes."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Upstream:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        git(path, "init", "-q", "-b", "main")

    def commit(self, files, message="Change", tag=None):
        made = commit(self.path, files, message)
        if tag:
            git(self.path, "tag", tag)
        return made


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Project:
    def __init__(self, path):
        self.path = path
        self.patches = path / "patches"
        path.mkdir(exist_ok=True)

    def run(self, *args, code=0):
        """Run the command line in this process, which spares the imports. `code` is asserted unless None."""
        out, err, before = io.StringIO(), io.StringIO(), Path.cwd()
        on_term = signal.getsignal(signal.SIGTERM)
        with (
            mock.patch.object(sys, "argv", ["patchstack", *map(str, args)]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            try:
                os.chdir(self.path)
                main()
            except SystemExit as end:
                ran = Ran(end.code or 0, out.getvalue(), err.getvalue())
            finally:
                os.chdir(before)
                signal.signal(signal.SIGTERM, on_term)
        assert code is None or ran.code == code, f"exit {ran.code}\n{ran.out}\n{ran.err}"
        return ran

    def install(self, env, *args, code=0):
        return self.run("install", "--python", env.path, "--yes", *args, code=code)

    def follow(self, advice):
        """Run the last cure that a message gives."""
        words = shlex.split(advice.rpartition("Run: ")[2], comments=True)
        for joins, command in itertools.groupby(words, "&&".__eq__):
            program, *args = command
            if not joins:
                self.run(*args, "--yes") if program == "patchstack" else subprocess.run([program, *args], check=True)

    def spawn(self, *args, **options):
        """Start the command line as a process of its own."""
        command = [sys.executable, "-m", "patchstack", *map(str, args)]
        return subprocess.Popen(command, cwd=self.path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)

    def start(self, upstream, *tags):
        """A stack on `upstream`, based on the first tag."""
        self.run("init", "--git", upstream.path)
        for tag in tags:
            self.run("pin", tag)
        return self

    def apply(self, *args, dest="work"):
        self.run("apply", "--dest", dest, *args)
        return self.path / dest

    def add(self, series, *commits):
        """Add patches, each given as (message, files), by committing them in a checkout of the base."""
        from patchstack.stack import store

        work = self.apply("--upstream", store.load(self.patches).manifest.base, dest="adding")
        for message, files in commits:
            commit(work, files, message)
        return self.run("export", "--from", work, "--series", series, "--json").json["added"]
