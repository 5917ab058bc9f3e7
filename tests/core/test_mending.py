"""Whatever keeps a stack from applying, `apply --mend` and `export` mend it."""

import shutil

import pytest
from support import Project, amend, commit, git, lines, tree_id


@pytest.fixture
def merged(upstream, project):
    """As after a git merge of patches/: the patch under ours has changed, so the files that ours names are gone."""
    upstream.commit({"a": lines(), "b": b"\0old"}, tag="v1.0")
    project.start(upstream, "v1.0").add("vendor", ("Vendor", {"a": lines(l10="vendor")}))
    project.add("ours", ("Ours", {"a": lines(l10="vendor", l12="ours", l25="too"), "b": b"\0new"}))
    return project


def edit(project, name, old, new):
    path = project.patches / name
    path.write_text(path.read_text().replace(old, new))


def test_a_patch_is_merged_if_its_context_gives_back_the_file_that_it_names(merged):
    edit(merged, "vendor/vendor.patch", "+vendor", "+again")
    assert (merged.apply() / "a").read_text() == lines(l10="again", l12="ours", l25="too")


def test_any_other_is_stored_once_a_person_agrees_with_gits_merge(merged):
    edit(merged, "vendor/vendor.patch", "+vendor", "+again")
    edit(merged, "ours/ours.patch", "a/a b/a\nindex ", "a/a b/a\nindex 0")
    assert "--mend" in merged.run("apply", code=3).err
    assert "Git merged it" in merged.run("apply", "--mend", "--dest", "mend", code=3).err
    assert "by itself" in merged.run("export", "--from", "mend", code=2).err
    merged.run("export", "--from", "mend", "--yes")
    work = merged.apply()
    assert (work / "a").read_text() == lines(l10="again", l12="ours", l25="too")
    assert (work / "b").read_bytes() == b"\0new"


def test_a_patch_whose_own_line_is_gone_is_a_conflict_at_that_line(merged):
    edit(merged, "ours/ours.patch", "-line 12", "-never there")
    merged.run("apply", "--mend", "--dest", "mend", code=3)
    there = merged.path / "mend"
    assert "line 11\n<<<<<<<" in (there / "a").read_text() and "\ntoo\n" in (there / "a").read_text()
    commit(there, {"a": lines(l10="vendor", l12="ours", l25="too")}, "Ours")
    merged.run("export", "--from", there)
    assert (merged.apply() / "a").read_text() == lines(l10="vendor", l12="ours", l25="too")


@pytest.mark.parametrize(
    "vendor",
    [
        {"a": None},
        {"a": ("link", "b")},
        {"b": b"\0theirs"},
        {"n": "theirs\n"},
    ],
    ids=["deletes", "links", "changes a binary", "adds the same file"],
)
def test_whatever_the_patch_beneath_does_to_our_files(merged, upstream, tmp_path, vendor):
    merged.add("ours", ("New", {"n": "ours\n"}))
    theirs = Project(tmp_path / "theirs").start(upstream, "v1.0")
    theirs.add("vendor", ("Vendor", vendor))
    shutil.copytree(theirs.patches / "vendor", merged.patches / "vendor", dirs_exist_ok=True)
    merged.run("apply", "--mend", "--dest", "mend", code=3)
    there = merged.path / "mend"
    while subject := git(there, "log", "-1", "--format=%s", "CHERRY_PICK_HEAD", check=False):
        commit(there, {subject: "mended\n"}, subject)
        git(there, "cherry-pick", "--continue", check=False)
    merged.run("export", "--from", there, "--yes")
    assert tree_id(merged.apply()) == tree_id(there)


def test_a_rebase_stops_at_a_patch_that_cannot_be_read(merged, upstream):
    edit(merged, "ours/ours.patch", "-line 12", "-never there")
    upstream.commit({"c": "c\n"}, tag="v1.1")
    merged.run("rebase", "--no-explain", code=3)
    commit(merged.path / "build/rebase", {"a": lines(l10="vendor", l12="ours", l25="too")})
    merged.run("rebase", "--continue")
    assert (merged.apply() / "a").read_text() == lines(l10="vendor", l12="ours", l25="too")


def test_git_takes_no_line_of_a_message_for_a_comment(upstream, project):
    upstream.commit({"a": lines(l5="old")}, tag="v1.0")
    upstream.commit({"a": lines()}, tag="v2.0")
    message = "#123 Fix it\n\n# Why\n; and how"
    project.start(upstream, "v2.0", "v1.0").add("s", (message, {"a": lines(l5="fix")}))
    project.run("apply", "--upstream", "1.0", "--mend", "--dest", "old", code=3)
    git(there := project.path / "old", "checkout", "--theirs", "a")
    git(there, "add", "a")
    git(there, "cherry-pick", "--continue")
    git(there, "commit", "--amend")
    assert git(there, "log", "-1", "--format=%B") == message


def test_a_series_that_builds_on_one_that_is_left_out_is_told_so(project, upstream):
    upstream.commit({"a": lines()}, tag="v1.0")
    project.start(upstream, "v1.0").add("first", ("One", {"a": lines(l5="one")}))
    project.add("second", ("Two", {"a": lines(l5="two")}))
    said = project.run("apply", "--series", "second", code=3).err
    assert "changed by first/one.patch" in said and "Depends-On" in said


def test_an_edit_in_the_context_of_a_patch_that_names_no_known_file_is_exported(merged):
    edit(merged, "ours/ours.patch", "a/a b/a\nindex ", "a/a b/a\nindex 0")
    work = merged.apply()
    git(work, "checkout", "-q", "HEAD~")
    amend(work, {"a": lines(l10="again")})
    git(work, "rebase", "-q", "--onto", "HEAD", "patched~", "patched")
    merged.run("export", "--from", work)
    assert (merged.apply(dest="new") / "a").read_text() == lines(l10="again", l12="ours", l25="too")


def test_a_later_release_with_the_very_file_of_a_variant_can_be_pinned(upstream, project):
    for tag, line in ("v1.0", "old"), ("v2.0", "new"), ("v3.0", "old"):
        upstream.commit({"a": lines(l5=line)}, tag=tag)
    project.start(upstream, "v2.0", "v1.0").add("s", ("Fix", {"a": lines(l5="new, mended")}))
    project.run("apply", "--upstream", "1.0", "--mend", "--dest", "old", code=3)
    commit(project.path / "old", {"a": lines(l5="old, mended")}, "Fix")
    project.run("export", "--from", "old")
    project.run("pin", "v3.0")
    for pin, line in ("2.0", "new, mended"), ("3.0", "old, mended"):
        assert (project.apply("--upstream", pin) / "a").read_text() == lines(l5=line)
