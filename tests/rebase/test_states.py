"""What a rebase says of each patch, and what it stores."""

import pytest
from support import git, lines

TEST = "from lib import width\n\n\ndef test_width():\n    assert width() == 64\n"
NARROW, WIDE = "def width():\n    return 32\n", "def width():\n    return 64\n"


def test_clean_patches_are_refreshed_only_where_their_files_changed(fork):
    fork.start({"a": lines(), "b": lines()}, one={"a": lines(l15="one")}, two={"b": lines(l15="two")})
    stored, old = fork.stored(), fork.files()
    fork.upstream.commit({"a": "top\n" + lines()}, tag="v1.1")
    assert fork.states("--onto", "v1.1") == {"one": "clean", "two": "clean"}
    assert fork.report["files"] == ["s/one.patch", "stack.toml"]
    moved = set(fork.stored()["s/one.patch"].splitlines()) - set(stored["s/one.patch"].splitlines())
    assert sorted(line[:5] for line in moved) == [b"@@ -1", b"index"]
    assert fork.stack.manifest.base == "1.1"
    assert fork.files() == {"a": "top\n" + lines(l15="one"), "b": lines(l15="two")}
    assert fork.files("1.0") == old
    assert fork.states("--onto", "v1.1") == {"one": "clean", "two": "clean"}
    assert fork.report["files"] == []


def test_a_squash_with_other_work_lands_and_older_pins_keep_the_patch(fork):
    fork.start({"a": lines(), "b": lines()}, one={"a": lines(l5="one"), "t": "test\n"}, two={"b": lines(l9="two")})
    series = fork.project.patches / "s/series"
    series.write_text("# first\none.patch # why\ntwo.patch\n")
    old, text = fork.files(), fork.stored()["s/one.patch"]
    fork.upstream.commit({"a": lines(l5="one", l20="other"), "t": "test\n"}, "Many things (#7)", tag="v1.1")
    assert fork.states("--onto", "v1.1") == {"one": "landed", "two": "clean"}
    assert series.read_text() == "# first\n1.0/one.patch # why\ntwo.patch\n"
    assert fork.stored()["s/1.0/one.patch"] == text
    assert fork.files("1.0") == old
    assert [patch["name"] for patch in fork.run("apply", "--json").json["patches"]] == ["s/two.patch"]


def test_patches_on_the_same_lines_land_in_one_squash(fork):
    fork.start(
        {"a": lines()},
        one={"a": lines(l5="one"), "new": "first\n"},
        apart={"a": lines(l5="one", l20="apart")},
        two={"a": lines(l5="two", l20="apart"), "new": "second\n"},
        three={"a": lines(l5="three", l20="apart")},
    )
    old = fork.files()
    fork.upstream.commit({"a": lines(l5="three"), "new": "second\n"}, tag="v1.1")
    assert fork.states() == {"one": "landed", "apart": "clean", "two": "landed", "three": "landed"}
    assert fork.files() == fork.files("1.0") == old


@pytest.mark.parametrize(
    ("ours", "theirs", "state"),
    [
        ({"l5": "fix"}, {"l5": "fix", "l6": "beside it"}, "landed"),
        ({"l5": "fix"}, {"l5": "# a comment\nfix"}, "landed"),
        ({"l5": "fix"}, {"l5": "fix  # edited"}, "conflict"),
        ({"l5": "fix"}, {"l5": "line 5\nfix"}, "conflict"),
        ({"l5": "fix"}, {"l6": "beside it"}, "conflict"),
        ({"l5": "fix\nmore"}, {"l5": "fix\nbetween\nmore"}, "conflict"),
        ({"l5": ""}, {"l5": "rewritten\n"}, "conflict"),
    ],
)
def test_an_edited_merge_lands_only_if_every_line_of_the_patch_is_there(fork, ours, theirs, state):
    fork.start({"a": lines()}, one={"a": lines(**ours)})
    fork.upstream.commit({"a": lines(**theirs)})
    assert fork.states("--dry-run", code=3 if state == "conflict" else 0) == {"one": state}


def test_merged_and_then_reverted_is_not_landed(fork):
    fork.start({"a": lines()}, one={"a": lines(l5="one")})
    git(fork.upstream.path, "revert", fork.upstream.commit({"a": lines(l5="one")}, "one"))
    assert fork.states() == {"one": "clean"}
    assert fork.files() == {"a": lines(l5="one")}


@pytest.mark.parametrize("beside", [{}, {"l16": "beside it"}])
def test_a_partial_merge_names_the_hunks_and_keeps_the_rest(fork, beside):
    fork.start({"a": lines()}, one={"a": lines(l3="same", l15="same", l27="same")})
    old = fork.files()
    fork.upstream.commit({"a": lines(l15="same", **beside)}, tag="v1.1")
    one = fork.rebase()["one"]
    assert (one["state"], one["taken"]) == ("partial", [{"file": "a", "hunk": 2, "line": 15}])
    assert fork.stored()["s/one.patch"].count(b"+same") == 2
    assert fork.files() == {"a": lines(l3="same", l15="same", l27="same", **beside)}
    assert fork.files("1.0") == old


def test_the_fix_without_its_test_is_partial(fork):
    fork.start({"lib.py": NARROW}, one={"lib.py": WIDE, "tests/test_width.py": TEST})
    old = fork.files()
    fork.upstream.commit({"lib.py": WIDE}, tag="v1.1")
    assert "partial  s/one.patch\n           upstream has lib.py\n" in fork.run("rebase").out
    assert fork.stack.patches[0].main.diff.paths == ["tests/test_width.py"]
    assert fork.files() == fork.files("1.0") == old


def test_patches_follow_renamed_files_and_folders(fork):
    other = lines(l1="other").replace("line", "row")
    fork.start(
        {"a": lines(), "pkg/b": other},
        one={"a": lines(l5="one")},
        two={"a": lines(l5="one", l12="two", l25="two")},
        three={"pkg/b": other + "three\n", "pkg/new": "new\n"},
    )
    old = fork.files()
    fork.upstream.commit({"a": None, "src/a": lines(l25="two"), "pkg/b": None, "lib/b": other}, tag="v1.1")
    patches = fork.rebase()
    assert [patch["state"] for patch in patches.values()] == ["clean", "partial", "clean"]
    assert patches["two"]["taken"] == [{"file": "src/a", "hunk": 2, "line": 25}]
    assert fork.files() == {"src/a": old["a"], "lib/b": old["pkg/b"], "lib/new": "new\n"}
    assert fork.files("1.0") == old


def test_deletions(fork):
    fork.start(
        {"a": lines(), "b": "b\n", "c": "c\n"}, edits={"a": lines(l5="x")}, same={"b": None}, deletes={"c": None}
    )
    gone = fork.upstream.commit({"a": None, "b": None})
    edited = fork.upstream.commit({"c": "edited\n"})
    patches = fork.rebase("--dry-run", code=3)
    assert [(patch["state"], patch["first_bad"]) for patch in patches.values()] == [
        ("conflict", gone),
        ("landed", None),
        ("conflict", edited),
    ]
    assert patches["edits"]["conflicts"] == [{"file": "a", "hunk": None, "line": None}]


def test_a_conflict_names_its_hunk_and_commit_and_the_other_patches_are_judged(fork):
    fork.start(
        {"a": lines(), "b": lines(), "c": lines()},
        broken={"a": lines(l3="fine", l15="ours")},
        on_top={"a": lines(l3="on top", l15="ours")},
        declared=("Depends-On: s/broken.patch", {"c": lines(l1="declared")}),
        apart={"a": lines(l3="on top", l15="ours", l28="apart")},
        taken={"b": lines(l5="taken")},
    )
    stored = fork.stored()
    fork.upstream.commit({"a": lines(l9="harmless")})
    fork.upstream.commit({"b": lines(l5="taken")})
    bad = fork.upstream.commit({"a": lines(l9="harmless", l15="theirs")}, "Rework line 15")
    fork.upstream.commit({"a": lines(l9="harmless", l15="theirs again")})
    fork.upstream.commit({"d": "d\n"})
    patches = fork.rebase("--dry-run", code=3)
    assert {name: (patch["state"], patch["waits_for"], patch["first_bad"]) for name, patch in patches.items()} == {
        "broken": ("conflict", [], bad),
        "on_top": ("conflict", ["s/broken.patch"], bad),
        "declared": ("conflict", ["s/broken.patch"], bad),
        "apart": ("clean", [], None),
        "taken": ("landed", [], None),
    }
    text = fork.run("rebase", "--dry-run", code=3).out
    assert f"conflicts in a:15 (hunk 2)\n           first broken by {bad[:12]} Rework line 15\n" in text
    assert fork.stored() == stored
    assert not fork.checkout.parent.exists()


def test_bisection_enters_a_merged_branch(fork):
    fork.start({"a": lines()}, one={"a": lines(l5="ours")})
    git(fork.upstream.path, "checkout", "-qb", "side")
    fork.upstream.commit({"b": "1\n"})
    bad = fork.upstream.commit({"a": lines(l5="theirs")})
    fork.upstream.commit({"b": "2\n"})
    git(fork.upstream.path, "checkout", "-q", "main")
    fork.upstream.commit({"c": "1\n"})
    git(fork.upstream.path, "merge", "-q", "side")
    fork.upstream.commit({"c": "2\n"})
    assert fork.rebase("--dry-run", code=3)["one"]["first_bad"] == bad


@pytest.mark.parametrize(("theirs", "passes"), [("2 * 32", True), ("16", False)])
def test_a_conflict_whose_tests_pass_upstream_is_left_to_a_person(fork, theirs, passes):
    fork.start({"lib.py": NARROW}, one={"lib.py": WIDE, "tests/test_width.py": TEST})
    stored = fork.stored()
    fork.upstream.commit({"lib.py": NARROW.replace("32", theirs)})
    ran = fork.run("rebase", code=3)
    assert ("seems to have fixed this another way" in ran.out) == passes
    assert fork.stored() == stored


def test_tests_that_cannot_run_prove_nothing(fork):
    fork.start({"lib.py": NARROW}, one={"lib.py": WIDE, "tests/test_width.py": TEST})
    with (fork.project.patches / "stack.toml").open("a") as manifest:
        manifest.write('[test]\nrequires = ["absent_package"]\n')
    fork.upstream.commit({"lib.py": NARROW.replace("32", "2 * 32")})
    ran = fork.run("rebase", "--json", code=3)
    assert ran.json["patches"][0]["tests_pass_upstream"] is None
    assert "were not tried" in ran.err


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--onto", "nowhere"], "no tag, branch or commit 'nowhere'"),
        (["--onto=--upload-pack=x"], "not a usable ref"),
        (["--onto", ""], "not a usable ref"),
        (["--git=-x"], "not a usable git URL"),
        (["--git", "absent"], "cannot fetch"),
        (["--continue"], "no rebase is in progress"),
        (["--abort"], "no rebase is in progress"),
        (["--continue", "--dry-run"], "--continue does not go with --dry-run"),
        (["--skip", "--abort"], "--skip does not go with --abort"),
    ],
)
def test_bad_input(fork, args, words):
    fork.upstream.commit({"a": "a\n"}, tag="v1.0")
    fork.project.start(fork.upstream, "v1.0")
    stored = fork.stored()
    assert words in fork.run("rebase", *args, code=2).err
    assert fork.stored() == stored
