import contextlib
import io
import sys
from subprocess import CompletedProcess
from unittest import mock

import pytest
from github_fake.fixture import hub  # noqa: F401
from support import Project, Ran, commit, git

from patchstack.weekly.__main__ import main
from patchstack.weekly.folder import Folder, Outcome

SETUP = 'from setuptools import setup\n\nsetup(name="lib", version="1.0", py_modules=["lib"])\n'
LIB = "def width():\n    return 32\n"
TEST = "from lib import width\n\n\ndef test_width():\n    assert width() == 64\n"


def in_this_process(folder, *args, tokens=True):
    ran = Project(folder.project).run("--stack", folder.name, *args, code=None)
    return CompletedProcess(args, ran.code, ran.out, ran.err)


class Job:
    """A stack of one patch in the repository me/stack, its upstream, and the fork me/lib."""

    lib = LIB

    def __init__(self, project, upstream, github):
        self.project, self.upstream, self.hub = project, upstream, github
        self.folder = Folder(project.path / "build/weekly")
        upstream.commit({"lib.py": LIB, "setup.py": SETUP}, tag="v1.0")
        project.start(upstream, "v1.0")
        project.add("s", ("Widen", {"lib.py": LIB.replace("32", "64"), "tests/test_width.py": TEST}))
        with (project.patches / "stack.toml").open("a") as manifest:
            manifest.write("\n[build]\nisolated = false\n")
        git(project.path, "init", "-q", "-b", "main")
        commit(project.path, {".gitignore": "/adding\n/build\n"})
        self.home = github.create("me/stack", project.path)
        self.fork = github.create("me/lib", upstream.path)

    def run(self, *args, code=0):
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch.object(sys, "argv", ["ci/weekly", *map(str, args)]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as end,
        ):
            main()
        assert (end.value.code or 0) == code, out.getvalue() + err.getvalue()
        return Ran(code, out.getvalue(), err.getvalue())

    def run_here(self, *args, code=0):
        """As `run`, with patchstack's commands in this process too."""
        with mock.patch("patchstack.weekly.command.run", in_this_process):
            return self.run(*args, code=code)

    def plan(self, *args):
        """Plan, and take every check as passed. The checks have tests of their own."""
        self.run_here("plan", *args)
        self.assume([name for folder in self.folder.planned() for name in folder.plan().checks])

    def assume(self, passed):
        for name in passed:
            self.folder.check(name).mkdir(parents=True)
            self.folder.write_outcome(name, Outcome(True, ""))

    def publish(self, *args, code=0):
        """The requests that wrote to GitHub."""
        before = len(self.hub.writes)
        self.summary = self.run("publish", "--repository", "me/stack", "--fork", "me/lib", *args, code=code).out
        return self.hub.writes[before:]

    def pull(self):
        git(self.project.path, "pull", "-q", self.home.path, "main")


@pytest.fixture
def job(project, upstream, hub, monkeypatch):  # noqa: F811
    for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY", "FORK_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(project.path)
    return Job(project, upstream, hub)
