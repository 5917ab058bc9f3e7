"""Git 3 makes repositories with SHA-256 ids and reftable. Either may be the user's default, or in use in a clone."""

import os
import shutil

import pytest
from support import Upstream, amend, commit, git, lines, tree_id

from patchstack.git.checkout import Checkout


@pytest.fixture
def git_3(isolated, tmp_path, monkeypatch):
    """Put a git with those defaults on the PATH. Before 2.45, git passes over the one for reftable."""
    (wrapper := tmp_path / "bin/git").parent.mkdir()
    defaults = (
        'GIT_DEFAULT_HASH="${GIT_DEFAULT_HASH:-sha256}" GIT_DEFAULT_REF_FORMAT="${GIT_DEFAULT_REF_FORMAT:-reftable}"'
    )
    wrapper.write_text(f'#!/bin/sh\n{defaults} exec {shutil.which("git")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")


@pytest.mark.parametrize("upstream_format", ["sha1", "sha256"])
def test_a_stacks_whole_life(upstream, git_3, project, tmp_path, upstream_format):
    if upstream_format == "sha256":
        upstream = Upstream(tmp_path / "newer")
    git(project.path, "init", "-q")
    assert len(upstream.commit({"a": lines(), "b": lines()}, tag="v1.0")) == {"sha1": 40, "sha256": 64}[upstream_format]
    project.start(upstream, "v1.0").add("s", ("One", {"a": lines(l5="one")}))

    own = Upstream(tmp_path / "own")  # A patch that was made in a SHA-256 repository.
    own.commit({"b": lines()})
    own.commit({"b": lines(l5="two")}, "Two")
    project.run("import", "s", git(own.path, "format-patch", "-1", "-o", tmp_path))
    work = project.apply()
    amend(work, {"c": "c\n"})
    project.run("export", "--from", work)

    upstream.commit({"a": lines(l5="theirs"), "b": lines(l20="new")}, tag="v1.1")
    project.run("rebase", code=3)
    commit(project.path / "build/rebase", {"a": lines(l5="both")})
    project.run("rebase", "--continue")
    upstream.commit({"a": lines(l5="both"), "b": lines(l5="two", l20="new"), "c": "c\n"})
    assert tree_id(project.apply("--upstream", "1.1")) == tree_id(upstream.path)
    assert not (project.path / "build").exists()

    git(tmp_path, "clone", "-q", upstream.path, "clone")
    branches = project.run("split", "--onto", "v1.1", "--dest", tmp_path / "clone", "--json").json["branches"]
    assert [git(tmp_path / "clone", "rev-parse", one["name"]) for one in branches] == [
        one["commit"] for one in branches
    ]
    assert branches


def test_a_cherry_pick_that_waits_is_seen_in_a_clone_of_any_format(git_3, tmp_path):
    clone = Upstream(tmp_path / "clone")
    first = clone.commit({"a": "1\n"})
    clone.commit({"a": "2\n"})
    git(clone.path, "cherry-pick", first, check=False)
    assert Checkout(clone.path).operation() == "cherry-pick"
