import pytest
from support import git, lines, snapshot

HUNK = "@@ -1,2 +1,2 @@\n-line 1\n+one\n line 2\n"
DIFF = "diff --git a/d/f b/d/f\n--- a/d/f\n+++ b/d/f\n" + HUNK
HEAD = "From: Test <test@example.org>\nSubject: [PATCH v2 1/3] Mend\n\n"


@pytest.fixture
def empty(upstream, project):
    upstream.commit({"d/f": lines()}, tag="v1")
    return project.start(upstream, "v1")


def take(project, text, code=0):
    (project.path / "in.patch").write_bytes(text.encode())
    before = snapshot(project.patches)
    ran = project.run("import", "s", "in.patch", code=code)
    assert (snapshot(project.patches) == before) == bool(code)
    return ran


def test_an_mbox_with_a_cover_letter_once_or_twice(empty, upstream):
    upstream.commit({"a": "a\n"}, "Add a\n\nFrom now on it is there.")
    upstream.commit({"a": "b\n"}, "Change a")
    (empty.path / "all.mbox").write_text(git(upstream.path, "format-patch", "--stdout", "--cover-letter", "v1") + "\n")
    names = ["s/add-a.patch", "s/change-a.patch"]
    assert empty.run("import", "s", "all.mbox", "--json").json == {"added": names, "skipped": []}
    assert empty.run("import", "s", "all.mbox", "--json").json == {"added": [], "skipped": names}
    assert (empty.apply() / "a").read_text() == "b\n"


def test_a_quilt_folder(empty):
    quilt = empty.path / "quilt"
    (quilt / "sub").mkdir(parents=True)
    (quilt / "series").write_text("# ours\nsub/z.diff -p0\na.patch\n")
    (quilt / "sub/z.diff").write_text("--- d/f.orig\t2020-01-01\n+++ d/f\t2020-01-02\n" + HUNK)
    index = f"Index: pkg/d/f\n{'=' * 67}\n--- pkg.orig/d/f\n+++ pkg/d/f\n@@ -1,2 +1,2 @@\n-one\n+two\n line 2\n"
    (quilt / "a.patch").write_text("Description: Count on\nAuthor: Test <test@example.org>\n\n" + index)
    empty.run("import", "s", quilt)
    assert (empty.patches / "s/series").read_text() == "# ours\nz.patch\na.patch\n"
    work = empty.apply()
    assert (work / "d/f").read_text() == lines(l1="two")
    assert git(work, "log", "-1", "--format=%an %B").startswith("Test Count on")


@pytest.mark.parametrize(
    "text",
    [
        (HEAD + DIFF).replace("\n", "\r\n"),
        "\ufeff" + HEAD + DIFF,
        "From\u00a0a mangled envelope\n" + HEAD + DIFF,
        HEAD + DIFF.rstrip("\n"),
        "\n" + HEAD + DIFF + "\n\n",
        "From: List <list@example.org>\nSubject: [PATCH] Mend\n\nFrom: Test <test@example.org>\n\n" + DIFF,
        "Content-Transfer-Encoding: quoted-printable\n" + HEAD + DIFF.replace("+one", "+o=\nn=65"),
    ],
)
def test_a_patch_as_editors_and_mailers_save_it(empty, text):
    take(empty, text)
    work = empty.apply()
    assert (work / "d/f").read_text() == lines(l1="one")
    assert git(work, "log", "-1", "--format=%an: %B") == "Test: Mend"


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        ("", 2, "holds no diff"),
        (HEAD + DIFF[:-8], 2, "in.patch:10: the hunk on line 7 is cut off"),
        (HEAD + DIFF[:23], 2, "ends before its first hunk"),
        (HEAD + "---\n d/f | 2 +-\n", 2, "cut off"),
        (HEAD + DIFF + "+one more\n", 2, "in.patch:11: this line is outside any hunk"),
        (HEAD + DIFF + "That failed, so:\n\n" + DIFF, 2, "ambiguous"),
        (HEAD + DIFF + "\n" + DIFF, 2, "ambiguous"),
        (HEAD + "diff --git a/x b/x\nindex 1234567..89abcde 100644\nBinary files a/x and b/x differ\n", 2, "--binary"),
        ("Date: whenever\n" + HEAD + DIFF, 2, "mail headers"),
        (HEAD + DIFF.replace("line 2", "line two"), 3, "does not apply"),
    ],
)
def test_a_broken_patch_is_named_and_nothing_is_stored(empty, text, code, said):
    assert said in take(empty, text, code).err


@pytest.mark.parametrize("path", ["../out", "d/../../out", ".git/hooks/x", "d/.GIT/config", "git~1/x"])
def test_a_path_outside_the_tree_is_refused(empty, path):
    assert "outside the tree" in take(empty, f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+x\n", 2).err


def link(name, target):
    header = f"diff --git a/{name} b/{name}\nnew file mode 120000\n--- /dev/null\n+++ b/{name}\n"
    return header + f"@@ -0,0 +1 @@\n+{target}\n\\ No newline at end of file\n"


@pytest.mark.parametrize("target", ["../../out", "/out", "../.git"])
def test_a_link_out_of_the_tree_is_refused(empty, target):
    assert "outside the tree" in take(empty, link("d/l", target), 2).err


def test_a_file_behind_a_link_is_refused(empty):
    take(empty, link("l", "d"))
    assert "behind the link" in take(empty, "--- /dev/null\n+++ b/l/x\n@@ -0,0 +1 @@\n+x\n", 2).err


def test_a_huge_patch_is_refused_unread(empty):
    with (empty.path / "huge.patch").open("wb") as file:
        file.truncate(2**33)
    assert "the limit for a patch is 64 MiB" in empty.run("import", "s", "huge.patch", code=2).err


@pytest.mark.parametrize("name", ["../s", "a/b", ".git", "stack.toml"])
def test_a_series_name_is_a_plain_folder(empty, name):
    assert "cannot name a series" in empty.run("import", name, "in.patch", code=2).err
