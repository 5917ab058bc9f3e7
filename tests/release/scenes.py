"""A project in the middle of its work, and commands to run in it. Run as a script, this records what a release does.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/release/scenes.py tests/release/COMMIT

That writes COMMIT.tar.gz, the project as the release left it, and COMMIT.json, its flags, exit codes and JSON keys.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

from github_fake import FakeGitHub
from support import Project, Upstream, amend, git, lines
from typer.main import get_command

from patchstack.cli.main import app

TEST = "from lib import WIDTH\n\n\ndef test_width():\n    assert WIDTH == 64\n"
NEW_PATCH = "--- /dev/null\n+++ b/imported\n@@ -0,0 +1 @@\n+imported\n"
COMMANDS = [
    "apply --upstream 1.0 --dest old",
    "apply --upstream 7.0",
    "export --from work",
    "test --patch s/wide.patch --prove --jobs 1",
    "test --patch s/shrinks.patch --prove --jobs 1",
    "split --onto v1.1 --dest branches",
    "status --offline",
    "rebase",
    "rebase --dry-run",
    "rebase --continue",
    "rebase --abort",
    "import more new.patch",
    "pin v1.2",
    "apply --upstream 1.2 --dest new",
]


PACKAGE = {
    "setup.py": 'import setuptools\nsetuptools.setup(name="demo", version="1.0", packages=["demo"])\n',
    "demo/__init__.py": "WIDTH = 32\n",
}
CASE = {"name": "a", "stock_ms": [1], "stock_again_ms": [1], "patched_ms": [2], "stock_bytes": 1, "patched_bytes": 1}
BENCH = f"print({json.dumps({'format': 1, 'environment': 'none', 'cases': [CASE]})!r})"
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def fill(X, stride):
    tl.store(X + tl.program_id(0) * stride, 0.0)

def run(rows):
    fill[(rows,)](torch.empty(rows, 2**20, device="meta"), 2**20)
"""
PACKAGE_COMMANDS = [
    "build",
    "doctor",
    "bench",
    "audit kernel.py:run --set rows=2",
    "audit kernel.py:run --set rows=4096",
    "audit kernel.py:run --find rows=1:4096",
    "open-prs --fork me/demo --dry-run",
    "open-prs --fork me/demo --yes",
    "status",
]


def build(folder):
    """A variant, a retired patch, an edited checkout, and a rebase that waits at its second conflict."""
    upstream, project = Upstream(folder / "upstream"), Project(folder / "project")
    upstream.commit({name: lines() for name in "abcd"} | {"lib.py": "WIDTH = 32\n"}, tag="v1.0")
    project.run("init", "--git", "../upstream")
    project.run("pin", "v1.0")
    project.add(
        "s",
        ("Shrinks", {"a": lines(l5="fix", l25="fix")}),
        ("Lands", {"b": lines(l5="fix")}),
        ("First", {"c": lines(l5="first")}),
        ("Second", {"d": lines(l5="second")}),
        ("Wide", {"lib.py": "WIDTH = 64\n", "tests/test_width.py": TEST}),
    )
    upstream.commit({"a": lines(l5="fix"), "b": lines(l5="fix")}, tag="v1.1")
    project.run("rebase")
    amend(project.apply(), {"edited": "edited\n"})
    upstream.commit({"c": lines(l5="theirs"), "d": lines(l5="theirs")}, tag="v1.2")
    project.run("rebase", code=3)
    (project.path / "build/rebase/c").write_text(lines(l5="both"))
    git(project.path / "build/rebase", "add", "c")
    project.run("rebase", "--continue", code=3)
    (project.path / "new.patch").write_text(NEW_PATCH)


def keys(value, path=""):
    """The paths of a JSON document's values."""
    if isinstance(value, dict):
        return {found for key, inner in value.items() for found in {f"{path}.{key}", *keys(inner, f"{path}.{key}")}}
    return {found for inner in value for found in keys(inner, f"{path}[]")} if isinstance(value, list) else set()


def flags():
    group = get_command(app)
    commands = {"": group, **group.commands}.items()
    return {name: " ".join(flag for p in one.params for flag in p.opts if flag[0] == "-") for name, one in commands}


def package_answers(folder, hub):
    """The commands that need a Python package or GitHub, in a new project."""
    upstream, project = Upstream(folder / "demo"), Project(folder / "fork")
    upstream.commit(PACKAGE, tag="v1.0")
    hub.fork(repo := hub.create("up/demo", upstream.path), "me/demo")
    started = project.run("init", "--git", repo.path, "--branch", "main", "--json")
    project.run("pin", "v1.0")
    project.add("s", ("Widen\n\nUpstream-Status: Pending\n", {"demo/__init__.py": "WIDTH = 64\n"}))
    with (project.patches / "stack.toml").open("a") as manifest:
        manifest.write("[build]\nisolated = false\n")
    (project.patches / "bench.py").write_text(BENCH)
    (project.path / "kernel.py").write_text(KERNEL)
    return described({"init": started}) | answers(project, PACKAGE_COMMANDS)


def answers(project, commands=COMMANDS):
    return described({command: project.run(*command.split(), "--json", code=None) for command in commands})


def described(ran):
    return {
        command: {"exit": one.code, "keys": " ".join(sorted(keys(one.json))) if one.out else ""}
        for command, one in ran.items()
    }


def pack(folder, file):
    """Archive the project and its upstream, without this machine's names."""

    def anonymous(member):
        member.uname = member.gname = ""
        return None if "/hooks" in member.name or "/adding" in member.name else member

    for name, top in (("work/.git/patchstack.json", ""), ("patches/stack.toml", "..")):
        if (path := folder / "project" / name).exists():
            path.write_text(path.read_text().replace(str(folder), top))
    with tarfile.open(file, "w:gz") as archive:
        for part in ("upstream", "project"):
            archive.add(folder / part, part, filter=anonymous)


def record(name):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["PATCHSTACK_CACHE_DIR"] = str(folder / "cache")
        build(folder)
        pack(folder, f"{name}.tar.gz")
        said = {"flags": flags(), "answers": answers(Project(folder / "project"))}
        hub = FakeGitHub(folder / "github")
        os.environ.update(GITHUB_API_URL=hub.api_url, GH_TOKEN=hub.TOKEN, no_proxy="127.0.0.1")
        said["package_answers"] = package_answers(folder, hub)
        hub.stop()
    Path(f"{name}.json").write_text(json.dumps(said, indent=2) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
