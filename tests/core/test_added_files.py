"""Files that patches add, stored as themselves under SERIES/files/."""

import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import amend, commit, git, lines, snapshot, tree_id

from patchstack.stack import store

NEW = "def answer():\n    return 42\n"


def choose(project, how="beside-patches"):
    path = project.patches / "stack.toml"
    rest = [line for line in path.read_text().splitlines() if not line.startswith("added_files")]
    path.write_text("\n".join([f'added_files = "{how}"', *rest, ""]))


def head(project, *options):
    return git(project.apply(*options, dest="look"), "rev-parse", "HEAD")


@pytest.fixture
def beside(forked):
    choose(forked)
    forked.add("two", ("Fourth", {"pkg/new.py": NEW, "b.txt": lines(l5="second", l20="fourth")}))
    return forked


def test_an_added_file_is_edited_in_place_or_in_a_checkout(beside):
    stored = beside.patches / "two/files/pkg/new.py"
    assert stored.read_text() == NEW
    assert "42" not in (beside.patches / "two/fourth.patch").read_text().partition("pkg/new.py")[2]

    stored.write_text(NEW + "# in place\n")
    for version in ("1.0", "2.0"):
        work = beside.apply("--upstream", version)
        assert (work / "pkg/new.py").read_text() == NEW + "# in place\n"
    assert beside.run("export", "--from", work, "--json").json["files"] == []

    amend(work, {"pkg/new.py": "in a checkout\n"})
    assert beside.run("export", "--from", work, "--json").json["files"] == ["two/files/pkg/new.py"]
    assert stored.read_text() == "in a checkout\n"
    assert beside.run("diff", "fourth", "--json").json["patches"][0]["state"] == "changed"
    beside.run("undo")
    assert stored.read_text() == NEW + "# in place\n"


def test_a_stack_changes_its_form_both_ways_and_keeps_its_commits(forked):
    forked.add("two", ("Fourth", {"pkg/new.py": NEW}))
    plain, commits = snapshot(forked.patches / "two"), head(forked)
    choose(forked)
    assert forked.run("export", "--from", "look", "--json").json["files"] == [
        "two/files/pkg/new.py",
        "two/fourth.patch",
    ]
    assert head(forked) == commits
    choose(forked, "in-patches")
    forked.run("export", "--from", "look")
    assert snapshot(forked.patches / "two") == plain
    assert not (forked.patches / "two/files").exists()


def test_awkward_files_come_back_as_they_were(beside):
    files = {
        "empty.py": "",
        "one line": "no end",
        'ünï "code".txt': "x\n",
        "run.sh": ("exec", "#!/bin/sh\n"),
        "dos.bat": b"\xef\xbb\xbfa\r\nb\r\n",
        ".github/workflows/ci.yml": "on: push\n",
        "tests/sample.patch": (beside.patches / "two/fourth.patch").read_text(),
    }
    kept_in_patch = {"link": ("link", "a.txt"), "image": bytes(range(256)), ".gitignore": "*.py[co]\n"}
    beside.add("odd", ("Odd", files | kept_in_patch))
    assert set(snapshot(beside.patches / "odd/files")) == set(files)
    assert tree_id(beside.apply()) == tree_id(beside.path / "adding")
    assert beside.run("export", "--from", "work", "--json").json["files"] == []


@settings(max_examples=15)
@given(content=st.lists(st.sampled_from([b"\n", b"\r", b"+", b"\\", b"x", b"diff ", b"\xff", b"-- "])).map(b"".join))
def test_any_text_gives_the_diff_that_git_writes(beside, content):
    work = beside.apply()
    amend(work, {"pkg/new.py": content})
    beside.run("export", "--from", work)
    assert (beside.patches / "two/files/pkg/new.py").read_bytes() == content
    by_git = subprocess.check_output(["git", "diff", "--full-index", "HEAD~", "HEAD", "pkg"], cwd=work)
    assert store.load(beside.patches).by_name["two/fourth.patch"].main.diff.text.endswith(by_git)


@pytest.mark.parametrize("names", [["files/pkg/new.py"], ["fourth.patch"], ["files/pkg/new.py", "fourth.patch"]])
def test_an_editors_line_ends_and_leftovers_change_nothing(beside, names):
    commits = head(beside)
    for path in (beside.patches / "two" / name for name in names):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (beside.patches / "two/files/pkg/__pycache__").mkdir()
    for name in ("__pycache__/new.pyc", ".new.py.swp", "new.py~"):
        (beside.patches / "two/files/pkg" / name).write_text("left")
    assert head(beside) == commits


def test_files_follow_their_patch_when_it_moves_or_goes(beside):
    before = snapshot(beside.patches)
    beside.run("move", "fourth", "--to", "three")
    assert snapshot(beside.patches / "three/files") == {"pkg/new.py": NEW.encode()}
    assert not (beside.patches / "two/files").exists()
    beside.run("undo")
    assert snapshot(beside.patches) == before

    git(work := beside.apply(), "reset", "--hard", "HEAD~")
    beside.run("export", "--from", work, "--yes")
    assert not (beside.patches / "two/files").exists()


def test_a_file_can_take_a_folders_place_and_give_it_back(beside):
    before, work = snapshot(beside.patches), beside.apply()
    shutil.rmtree(work / "pkg")
    amend(work, {"pkg": "now a file\n"})
    beside.run("export", "--from", work)
    assert snapshot(beside.patches / "two/files") == {"pkg": b"now a file\n"}
    beside.run("undo")
    assert snapshot(beside.patches) == before


def test_a_patch_that_is_switched_off_keeps_its_files(beside):
    listing = beside.patches / "two/series"
    listing.write_text(listing.read_text().replace("fourth", "# fourth"))
    beside.add("two", ("Fifth", {"pkg/new.py": "another\n"}))
    assert (beside.apply() / "pkg/new.py").read_text() == "another\n"
    listing.write_text(listing.read_text().replace("# fourth", "fourth").replace("fifth", "# fifth"))
    assert (beside.apply() / "pkg/new.py").read_text() == NEW


def test_a_variant_shares_a_file_unless_it_must_differ(beside, upstream):
    upstream.commit({"b.txt": lines(l20="upstream's")}, tag="v3.0")
    work = beside.path / beside.run("rebase", "--onto", "v3.0", "--json", code=3).json["checkout"]
    (work / "b.txt").write_text(lines(l5="second", l20="both"))
    git(work, "add", "b.txt")
    beside.run("rebase", "--continue")
    assert set(snapshot(beside.patches / "two/2.0")) == {"fourth.patch"}
    assert (beside.apply("--upstream", "2.0") / "pkg/new.py").read_text() == NEW

    variant = beside.patches / "two/2.0/fourth.patch"
    variant.write_text(variant.read_text().replace("stored in files/", "stored in 2.0/files/"))
    (beside.patches / "two/2.0/files/pkg").mkdir(parents=True)
    (beside.patches / "two/2.0/files/pkg/new.py").write_text("older\n")
    beside.run("move", "fourth", "--to", "three")
    assert (beside.patches / "three/2.0/files/pkg/new.py").read_text() == "older\n"
    assert [(beside.apply("--upstream", pin) / "pkg/new.py").read_text() for pin in ("2.0", "3.0")] == ["older\n", NEW]


def test_a_patch_that_lands_keeps_its_file_for_the_older_pins(beside, upstream):
    upstream.commit({"pkg/new.py": NEW, "b.txt": lines(l20="fourth")}, tag="v3.0")
    beside.run("rebase", "--onto", "v3.0")
    assert store.load(beside.patches).by_name["two/fourth.patch"].retired
    assert snapshot(beside.patches / "two/files") == {"pkg/new.py": NEW.encode()}
    assert (beside.apply("--upstream", "2.0") / "pkg/new.py").read_text() == NEW


def test_diff_reads_the_files_of_an_earlier_commit(beside):
    git(beside.patches, "init", "-q")
    commit(beside.patches, {})
    (beside.patches / "two/files/pkg/new.py").write_text(NEW.replace("42", "43"))
    assert "++    return 43" in beside.run("diff", "fourth", "--since", "HEAD").out


def test_quilt_gives_whole_patches_and_a_stored_one_is_refused_by_git_and_patch(beside):
    work = beside.apply()
    expected, stored = tree_id(work), beside.patches / "two/fourth.patch"
    git(work, "reset", "--hard", "HEAD~")
    for command in (["git", "apply", stored], ["patch", "--dry-run", "-p1", "-i", stored]):
        assert subprocess.run(command, cwd=work, capture_output=True).returncode != 0
    beside.run("quilt", "--dest", "flat")
    git(work, "am", beside.path / "flat/fourth.patch")
    assert tree_id(work) == expected


def test_import_says_how_to_get_whole_patches_from_a_stored_series(beside):
    shutil.move(beside.patches / "two", beside.path / "theirs")
    path = beside.patches / "stack.toml"
    path.write_text(path.read_text().replace(', "two"', ""))
    refused = beside.run("import", "ours", beside.path / "theirs/series", code=2).err
    assert "fourth.patch:" in refused and "patchstack quilt" in refused


def test_a_missing_file_a_stray_file_and_a_path_out_of_the_tree_are_named(beside):
    file, patch = beside.patches / "two/files/pkg/new.py", beside.patches / "two/fourth.patch"
    stray = file.rename(file.with_name("New.py"))
    said = beside.run("apply", code=2).err
    assert f"{patch}:" in said and f"{file}, which is missing" in said
    file.write_text(NEW)
    assert f"no patch of the series two adds {stray}" in beside.run("apply", code=2).err
    stray.unlink()

    text = patch.read_text()
    for old, new in [("pkg/new.py", "../../stack.toml"), ("pkg/new.py", ".git/hooks/x"), ("in files/", "in ../one/")]:
        patch.write_text(text.replace(old, new))
        assert "points outside the tree" in beside.run("apply", code=2).err
    patch.write_text(text)
    file.unlink()
    file.symlink_to(beside.path / "adding/a.txt")
    assert "points outside" in beside.run("apply", code=2).err
