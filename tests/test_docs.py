"""The docs' commands run, and their links lead somewhere. Pages that need more of a scene run in its own suite."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from manual import blocks
from support import ROOT, git, lines
from typer.main import get_command

from patchstack.cli.main import COMMANDS, app

PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
    *sorted((ROOT / "benchmarks/results").glob("*.md")),
]


def test_the_maintainers_walk_through(upstream, project):
    upstream.commit({"limits.py": "LIMIT = 2**31\n", "a.txt": lines(l1="old")}, tag="v1.0")
    upstream.commit({"a.txt": lines()}, tag="v2.0")
    upstream.commit({"a.txt": lines(l9="fix")}, "Spell out nine")
    git(upstream.path, "format-patch", "-1", "-o", project.path / "old-patches")
    (Path.home() / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.org\n")
    env = os.environ | {"UPSTREAM": str(upstream.path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = "".join(blocks("docs/fork/maintaining.md"))
    done = subprocess.run(["sh", "-exc", script], cwd=project.path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for shown in blocks("docs/fork/maintaining.md", "text"):
        assert shown in done.stdout
    assert (project.path / "old/limits.py").read_text() == "LIMIT = 2**63\n"


def assert_parses(text):
    found = re.findall(r"(?m)(?:^|[\s(/])patchstack (?:--stack \S+ )?([a-z][^\n#)|>&;]*)", text.replace("\\\n", " "))
    for line in found:
        name, *args = shlex.split(line.split("   ")[0])
        get_command(app).commands[name].make_context(name, args)
    return len(found)


def test_every_command_in_the_docs_is_one_that_the_program_takes():
    assert sum(assert_parses(block) for page in PAGES for block in blocks(page)) > 10


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_the_program_takes(project, name):
    assert assert_parses(project.run(name, "--help").out.partition("Example")[2].partition("\nOptions:")[0])


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], page.name


def test_the_readme_leads_to_every_page():
    listed = set(re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text()))
    assert listed == {str(page.relative_to(ROOT)) for page in (ROOT / "docs").rglob("*.md")}


def test_no_page_gives_a_builds_count_of_patches():
    """It changes with every patch, so the pages write N."""
    assert [page.name for page in PAGES if re.search(r"\+patchstack\.\d|all \d+ patches", page.read_text())] == []
