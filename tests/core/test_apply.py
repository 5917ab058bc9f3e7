import pytest
from support import amend, commit, git, lines, snapshot, tree_id


def subjects(work):
    return git(work, "log", "--reverse", "--format=%s", "upstream..").splitlines()


def test_one_commit_per_patch_on_upstreams_own_commit(forked, upstream):
    result = forked.run("apply", "--json").json
    work = forked.path / "build/upstream-2.0"
    assert result["dest"] == str(work)
    assert [patch["name"] for patch in result["patches"]] == ["one/first.patch", "one/second.patch", "two/third.patch"]
    assert subjects(work) == ["First", "Second", "Third"]
    assert git(work, "rev-parse", "HEAD~3") == git(upstream.path, "rev-parse", "v2.0") == result["base"]
    assert (work / "a.txt").read_text() == lines(l10="first", l8="third")
    assert git(work, "status", "--porcelain") == git(work, "fsck", "--no-dangling") == ""


def test_plain_git_am_gives_the_same_tree(forked, upstream):
    git(upstream.path, "am", *(forked.patches / f"{name}.patch" for name in ("one/first", "one/second", "two/third")))
    assert tree_id(upstream.path) == tree_id(forked.apply())


@pytest.mark.parametrize("spec", ["v1.0", "1.0", "1.0.0", "v1.x", "V1.0.X"])
def test_another_pin_gets_the_patches_by_merge(forked, spec):
    assert (forked.apply("--upstream", spec) / "a.txt").read_text() == lines(l12="old", l10="first", l8="third")


def test_a_series_applies_without_the_one_before_it(forked):
    assert (forked.apply("--series", "two") / "a.txt").read_text() == lines(l8="third")


def test_a_series_brings_what_it_depends_on(forked):
    forked.add("three", ("Fourth\n\nDepends-On: one/second.patch", {"b.txt": lines(l5="fourth")}))
    assert subjects(forked.apply("--series", "three")) == ["Second", "Fourth"]


def test_applies_to_limits_a_patch(forked):
    forked.add("two", ("New only\n\napplies-to: >=2", {"c.txt": "c\n"}))
    assert (forked.apply() / "c.txt").exists()
    assert not (forked.apply("--upstream", "1.0") / "c.txt").exists()


def test_a_pin_that_holds_a_patch_gets_no_commit_for_it(forked, upstream):
    upstream.commit({"b.txt": lines(l5="second", l20="more")}, tag="v3.0")
    forked.run("pin", "v3.0")
    result = forked.run("apply", "--json").json
    assert (result["version"], result["landed"], len(result["patches"])) == ("3.0", ["one/second.patch"], 2)


def test_a_patch_follows_a_renamed_file_and_folder(upstream, project):
    upstream.commit({"old/a.txt": lines()}, tag="v1")
    upstream.commit({"old/a.txt": None, "new/a.txt": lines(l1="moved")}, tag="v2")
    project.start(upstream, "v1", "v2").add("s", ("Fix", {"old/a.txt": lines(l9="fix")}), ("Add", {"old/b.txt": "b"}))
    work = project.apply()
    assert git(work, "ls-files").split() == ["new/a.txt", "new/b.txt"]
    assert (work / "new/a.txt").read_text() == lines(l1="moved", l9="fix")


def test_a_deleted_file_is_not_mistaken_for_its_look_alike(upstream, project):
    upstream.commit({"a.txt": lines(), "b.txt": lines(l1="b")}, tag="v1")
    upstream.commit({"a.txt": None}, tag="v2")
    project.start(upstream, "v1", "v2").add("s", ("Fix", {"a.txt": lines(l9="fix")}))
    assert "a.txt" in project.run("apply", code=3).err


def kernels(*names, mended=None):
    body = "    a\n    b\n    c\n    offset = {}\n    d\n    e\n    f\n"
    return "".join(f"def {name}():\n" + body.format("wide" if name == mended else "pid") for name in names)


def test_a_hunk_never_lands_in_a_look_alike_function(upstream, project):
    upstream.commit({"k.py": kernels("fwd", "bwd")}, tag="v1")
    upstream.commit({"k.py": kernels("new", "fwd", "bwd")}, tag="v2")
    project.start(upstream, "v1", "v2").add("s", ("Fix", {"k.py": kernels("fwd", "bwd", mended="bwd")}))
    assert (project.apply() / "k.py").read_text() == kernels("new", "fwd", "bwd", mended="bwd")
    git(upstream.path, "apply", project.patches / "s/fix.patch")
    assert (upstream.path / "k.py").read_text() == kernels("new", "fwd", "bwd", mended="fwd")  # what plain git does


def test_a_bare_hunk_that_fits_two_places_is_refused(upstream, project):
    upstream.commit({"k.py": kernels("fwd", "bwd")}, tag="v1")
    patch = project.path / "bare.patch"
    patch.write_text("--- a/k.py\n+++ b/k.py\n@@ -7,3 +7,3 @@\n     c\n-    offset = pid\n+    offset = wide\n     d\n")
    assert "fits several" in project.start(upstream, "v1").run("import", "s", patch, code=3).err


def test_a_patch_edited_by_hand_gives_what_its_text_says(forked):
    path = forked.patches / "one/first.patch"
    path.write_text(path.read_text().replace("+first", "+by hand"))
    work = forked.apply("--series", "one")
    assert git(work, "show", "HEAD~:a.txt") + "\n" == lines(l10="by hand")


def test_a_conflict_leaves_nothing_and_mend_makes_a_variant(forked, upstream):
    git(upstream.path, "checkout", "-q", "v1.0")
    upstream.commit({"b.txt": lines(l5="ancient")}, tag="v0.9")
    forked.run("pin", "v0.9")
    newest = tree_id(forked.apply(dest="newest"))
    assert "one/second.patch conflicts with 0.9 in b.txt:5" in forked.run("apply", "--upstream", "0.9", code=3).err
    assert not (forked.path / "build").exists()

    forked.run("apply", "--upstream", "0.9", "--mend", "--dest", "work", code=3)
    work = forked.path / "work"
    assert "cherry-pick" in forked.run("export", "--from", work, code=2).err
    (work / "b.txt").write_text(lines(l5="ancient second"))
    git(work, "add", "b.txt")
    git(work, "cherry-pick", "--continue")
    assert forked.run("export", "--from", work, "--json").json["files"] == ["one/0.9/second.patch"]
    assert tree_id(forked.apply("--upstream", "0.9", dest="again")) == tree_id(work)
    assert tree_id(forked.apply(dest="newest")) == newest


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--upstream", "v9.x"], "the pins are 1.0, 2.0"),
        (["--series", "nope"], "The series are: one, two"),
        (["--source", "sdist"], "has no sdist"),
        (["--git", "nowhere"], "cannot fetch"),
        (["--dest", "patches/one/work"], "inside the stack"),
    ],
)
def test_bad_input_gets_one_message(forked, args, said):
    before = snapshot(forked.path)
    assert said in forked.run("apply", *args, code=2).err
    assert snapshot(forked.path) == before


def test_a_warm_cache_needs_no_remote(forked, upstream):
    upstream.path.rename(upstream.path.with_name("moved"))
    assert subjects(forked.apply()) == ["First", "Second", "Third"]


def stash(work):
    (work / "a.txt").write_text("mine")
    git(work, "stash")


@pytest.mark.parametrize(
    "work_on",
    [
        lambda work: (work / "a.txt").write_text("mine"),
        lambda work: (work / "notes").write_text("mine"),
        lambda work: commit(work, {"c.txt": "mine"}),
        lambda work: amend(work, {"c.txt": "mine"}),
        lambda work: git(work, "branch", "mine"),
        lambda work: (work / ".git/patchstack.json").unlink(),
        stash,
    ],
)
def test_someones_work_is_never_overwritten(forked, work_on):
    work = forked.apply()
    work_on(work)
    before = snapshot(work)
    assert str(work) in forked.run("apply", "--upstream", "1.0", "--dest", work, code=2).err
    assert snapshot(work) == before


def test_an_empty_folder_may_be_the_one_we_stand_in(forked):
    (forked.path / "here").mkdir()
    inode = (forked.path / "here").stat().st_ino
    forked.path = forked.path / "here"
    assert (forked.apply(dest=".") / "a.txt").exists()
    assert forked.path.stat().st_ino == inode
