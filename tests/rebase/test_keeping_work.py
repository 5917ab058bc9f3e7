"""No command that replaces or removes a checkout deletes anybody's work in it."""

import pytest
from support import commit, git, lines

MARK = "precious"


def stash(there):
    (there / "b").write_text(MARK)
    git(there, "stash", "push", "-q", "b")


def dropped_commit(there):
    git(there, "commit-tree", "-m", MARK, "HEAD^{tree}")


def work_tree(there):
    git(there, "worktree", "add", "-q", "--detach", there.parent / "side")
    commit(there.parent / "side", {"new": "new\n"}, MARK)


def hidden_edit(there):
    git(there, "update-index", "--assume-unchanged", "b")
    (there / "b").write_text(MARK)


def ignored_file(there):
    (there / "notes.log").write_text(MARK)


def nested_repository(there):
    git(there / "folder", "init", "-q")
    git(there / "folder", "commit", "-q", "--allow-empty", "-m", MARK)


def hook(there):
    (there / ".git/hooks").mkdir()
    (there / ".git/hooks/pre-push").write_text(MARK)


WORK = [stash, dropped_commit, work_tree, hidden_edit, ignored_file, nested_repository, hook]


def survives(project):
    in_files = (MARK.encode() in path.read_bytes() for path in project.path.rglob("*") if path.is_file())
    repositories = (path.parent for path in project.path.rglob(".git") if path.is_dir())
    return any(in_files) or any(MARK in git(one, "cat-file", "--batch-all-objects", "--batch") for one in repositories)


@pytest.fixture
def two_conflicts(fork):
    files = {"a": lines(), "b": lines(), "c": lines(), ".gitignore": "*.log\n", "folder/d": "d\n"}
    fork.start(files, one={"a": lines(l5="one")}, two={"c": lines(l5="two")})
    fork.upstream.commit({"a": lines(l5="theirs"), "c": lines(l5="theirs")}, tag="v1.1")
    return fork


@pytest.mark.parametrize("work", WORK)
def test_apply(two_conflicts, work):
    project = two_conflicts.project
    work(project.apply())
    two_conflicts.add(three={"new file": "three\n"})
    assert "work" in project.run("apply", "--dest", "work", code=None).err
    assert survives(project)
    if work is work_tree:
        assert git(project.path / "side", "log", "-1", "--format=%s") == MARK


@pytest.mark.parametrize("work", WORK)
def test_a_rebase_that_goes_on_and_ends(two_conflicts, work):
    fork = two_conflicts
    fork.rebase("--no-explain", code=3)
    fork.resolve({"a": lines(l5="both")})
    git(fork.checkout, "commit", "-qm", "Resolved")
    work(fork.checkout)
    fork.rebase("--continue", code=3)
    fork.rebase("--skip")
    assert survives(fork.project)
    assert not fork.checkout.exists()
    assert len(list(fork.checkout.parent.glob("patchstack-kept/rebase-*"))) == 1


@pytest.mark.parametrize("commands", [["--abort"], ["--skip", "--skip"], ["--continue", "--abort"]])
def test_a_resolution_that_is_given_up(two_conflicts, commands):
    fork = two_conflicts
    fork.rebase("--no-explain", code=3)
    fork.resolve({"a": lines(l5=MARK)})
    assert "is kept as" in "".join(fork.run("rebase", command, code=None).err for command in commands)
    assert survives(fork.project)


def test_a_resolution_can_be_corrected_after_continue_has_failed(two_conflicts, tmp_path):
    fork = two_conflicts
    fork.rebase(code=3)
    fork.resolve({"a": lines(l5="first try")})
    away = [path.rename(path.with_suffix(".away")) for path in (fork.upstream.path, tmp_path / "cache/git")]
    (tmp_path / "cache/git").write_text("in the way")
    fork.run("rebase", "--continue", code=2)
    (tmp_path / "cache/git").unlink()
    for path in away:
        path.rename(path.with_suffix(""))
    fork.resolve({"a": lines(l5="corrected")})
    fork.rebase("--continue", code=3)
    fork.rebase("--skip")
    assert fork.files()["a"] == lines(l5="corrected")


def test_an_exported_checkout_is_replaced_without_a_copy_unless_the_export_was_undone(two_conflicts):
    project = two_conflicts.project
    two_conflicts.add(three={"new file": "three\n"})
    project.apply("--series", "s", dest="adding")
    two_conflicts.add(four={"another": MARK})
    assert not (project.path / "patchstack-kept").exists()
    project.run("undo")
    assert project.run("apply", "--dest", "adding", "--json").json["kept"]
    assert survives(project)


def test_export_asks_before_it_drops_what_the_checkouts_branch_holds(two_conflicts):
    fork, work = two_conflicts, two_conflicts.project.apply()
    stored = fork.stored()
    git(work, "switch", "-q", "--detach", "HEAD~")
    assert "lacks s/two.patch, which its branch" in fork.run("export", "--from", work, code=2).err
    assert fork.stored() == stored
    assert fork.run("export", "--from", work, "--yes", "--json").json["removed"] == ["s/two.patch"]
