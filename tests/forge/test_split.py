"""`split`: which files share a branch, what is held back, and what may happen at --dest."""

import pytest
from support import Project, commit, git, lines, snapshot, tree_id

from patchstack.git.objects import Objects

TEST = "import {0}\n\n\ndef test_{0}():\n    assert {0}.f() == 2\n"


def function(value=1, name="f", signature=""):
    return f"def {name}({signature}):\n    return {value}\n"


@pytest.fixture
def stack(upstream, project):
    upstream.commit({f"{name}.py": function() for name in ("one", "two", "six")} | {"long.txt": lines()}, tag="v1.0")
    return project.start(upstream, "v1.0")


def split(project, *args, code=0):
    return project.run("split", "--dest", "out", "--json", *args, code=code).json


def files(result):
    return [branch["files"] for branch in result["branches"]]


def held(result):
    return {one["patch"]: (one["state"], one["reason"]) for one in result["held"]}


def test_each_file_gets_a_branch_on_upstreams_head_and_they_add_up(stack, upstream):
    tests = {f"tests/test_{name}.py": TEST.format(name) for name in ("one", "two")}
    stack.add("a", ("Both", {"one.py": function(2), "two.py": function(2), **tests}))
    stack.add("b", ("Top", {"long.txt": lines(l2="x")}), ("End", {"long.txt": lines(l2="x", l29="y")}))
    head = upstream.commit({"news.txt": "n\n"})
    result, out = split(stack), stack.path / "out"
    assert files(result) == [["one.py", "tests/test_one.py"], ["tests/test_two.py", "two.py"], ["long.txt"]]
    names = [branch["name"] for branch in result["branches"]]
    assert names == ["patchstack/a/both--one", "patchstack/a/both--two", "patchstack/b/top"]
    assert [git(out, "log", "--format=%s", f"{head}..{name}") for name in names] == ["Both", "Both", "End\nTop"]
    git(out, "merge", "-q", *names)
    work = stack.apply()
    commit(work, {"news.txt": "n\n"})
    assert tree_id(out) == tree_id(work)

    by_series = split(stack, "--by", "series")
    assert [(b["name"], len(b["files"])) for b in by_series["branches"]] == [
        ("patchstack/a/all", 4),
        ("patchstack/b/all", 1),
    ]
    assert sorted(by_series["removed"]) == names


@pytest.mark.parametrize(
    ("before", "after", "trailer"),
    [
        ({}, {"tests/test_both.py": "import one, two\n"}, ""),
        ({}, {"tests/test_one.py": "import one\n"}, ""),
        ({}, {"tests/test_one.py": "", "tests/test_two.py": "", "tests/data.bin": "?"}, ""),
        ({"two.py": function("g()")}, {"one.py": function(1, "g", "n"), "two.py": function("g(2)")}, ""),
        ({}, {"one.py": "LIMIT = 2\n" + function(), "two.py": function("LIMIT")}, ""),
        ({}, {"new.py": function(5, "h")}, ""),
        ({}, {}, "\n\nKeep-Together: one format"),
    ],
    ids=["one-test", "untested-file", "shared-data", "signature", "constant", "new-file", "trailer"],
)
def test_files_that_cannot_be_mended_apart_stay_together(upstream, project, before, after, trailer):
    upstream.commit({"one.py": function(1, "g"), "two.py": function()} | before, tag="v1.0")
    changed = {"one.py": function(2, "g"), "two.py": function(2)} | after
    project.start(upstream, "v1.0").add("a", (f"Both{trailer}", changed))
    assert files(split(project)) == [sorted(changed)]


def test_the_same_fix_in_two_files_is_divided_and_a_later_test_joins_its_fix(stack):
    cast = function("tl.program_id(0).to(tl.int64)")
    stack.add("a", ("Widen", {"one.py": cast, "two.py": cast}), ("Test", {"tests/test_two.py": "t\n"}))
    assert files(split(stack)) == [["one.py"], ["tests/test_two.py", "two.py"]]


def test_fork_only_patches_are_left_out_and_those_that_need_another_wait(stack, upstream):
    stack.add(
        "a",
        ("Ours\n\nupstream-status: inappropriate [branding]", {"long.txt": lines(l2="ours")}),
        ("Atop", {"long.txt": lines(l2="ours, again")}),
        ("First", {"one.py": function(2)}),
        ("Second\n\nWhy.\n\nDepends-On: first.patch\nSigned-off-by: T <t@example.org>", {"two.py": function(2)}),
        ("Third\n\nDepends-On: second.patch", {"one.py": function(2) + "\n" * 9 + "x\n"}),
    )
    result = split(stack)
    assert [branch["patches"] for branch in result["branches"]] == [["a/first.patch"]]
    assert held(result) == {
        "a/ours.patch": ("fork-only", "inappropriate [branding]"),
        "a/atop.patch": ("waiting", "builds on a/ours.patch"),
        "a/second.patch": ("waiting", "needs a/first.patch"),
        "a/third.patch": ("waiting", "needs a/second.patch"),
    }
    assert split(stack, "--by", "series")["branches"][0]["patches"] == [
        f"a/{n}.patch" for n in ("first", "second", "third")
    ]

    upstream.commit({"one.py": function(2)}, "Under another name")
    result = split(stack)
    assert [branch["name"] for branch in result["branches"]] == ["patchstack/a/second"]
    assert held(result)["a/first.patch"][0] == "landed"
    message = git(stack.path / "out", "log", "-1", "--format=%B", "patchstack/a/second")
    assert message == "Second\n\nWhy.\n\nSigned-off-by: T <t@example.org>"
    assert files(split(stack, "--onto", "v1.0")) == [["one.py"]]


def test_a_patch_that_undoes_part_of_a_held_one_waits_although_it_would_merge(stack):
    ours = ("Ours\n\nUpstream-Status: Inappropriate", {"long.txt": lines(l2="ours")})
    stack.add("a", ours, ("Undo", {"long.txt": lines(l20="new")}))
    result = split(stack)
    assert (files(result), held(result)["a/undo.patch"][0]) == ([], "waiting")


def test_a_fix_follows_its_renamed_file(stack, upstream):
    stack.add("a", ("Top", {"long.txt": lines(l2="x")}))
    upstream.commit({"long.txt": None, "moved.txt": lines()})
    assert files(split(stack)) == [["moved.txt"]]


def test_a_conflict_holds_up_only_its_patch_and_those_that_need_it(stack, upstream):
    stack.add(
        "a",
        ("Top", {"long.txt": lines(l2="x", l10="ten")}),
        ("Atop", {"long.txt": lines(l2="x, again", l10="ten")}),
        ("Undo", {"long.txt": lines(l2="x, again")}),
        ("Far", {"long.txt": lines(l2="x, again", l29="far")}),
        ("Needy\n\nDepends-On: top.patch", {"one.py": function(2)}),
        ("Free", {"two.py": function(2)}),
    )
    upstream.commit({"long.txt": lines(l2="theirs")})
    ran = stack.run("split", "--dest", "out", "--json", code=3)
    assert "a/top.patch conflicts in long.txt" in ran.err
    assert "patchstack rebase" in ran.err
    assert [branch["patches"] for branch in ran.json["branches"]] == [["a/far.patch"], ["a/free.patch"]]
    assert held(ran.json) == {
        "a/top.patch": ("conflict", "conflicts in long.txt:2 (hunk 1)"),
        "a/atop.patch": ("waiting", "builds on a/top.patch"),
        "a/undo.patch": ("waiting", "builds on a/top.patch"),
        "a/needy.patch": ("waiting", "needs a/top.patch"),
    }
    assert git(stack.path / "out", "show", "patchstack/a/far:long.txt") == lines(l2="theirs", l29="far").strip()
    assert split(stack, "--patch", "free")["held"] == []


def test_only_the_chosen_patches_are_sent_and_other_branches_stay(stack):
    stack.add("a", ("One", {"one.py": function(2)}), ("Two", {"two.py": function(2)}))
    stack.add("b", ("Six", {"six.py": function(2)}), ("Needy\n\nDepends-On: a/one", {"long.txt": lines(l2="x")}))
    split(stack)
    result = split(stack, "--series", "b", "--patch", "patches/a/two.patch")
    assert (files(result), result["removed"]) == ([["two.py"], ["six.py"]], [])
    assert held(result) == {"b/needy.patch": ("waiting", "needs a/one.patch")}
    assert "no patch 'ten'" in stack.run("split", "--patch", "ten", code=2).err
    assert "no series 'c'" in stack.run("split", "--series", "c", code=2).err


def test_a_shared_test_helper_goes_into_each_branch_that_needs_it(stack, upstream):
    helper = {"tests/shared.py": "TWO = 2\n"}
    test = "import {0}\nfrom shared import TWO\n\n\ndef test_{0}():\n    assert {0}.f() == TWO\n"
    stack.add("a", ("Share\n\nTest-Helper: for all tests", helper))
    stack.add(
        "b",
        ("One\n\nDepends-On: a/share.patch", {"one.py": function(2), "tests/test_one.py": test.format("one")}),
        ("Two", {"two.py": function(2), "tests/test_two.py": test.format("two")}),
        ("Six", {"six.py": function(2)}),
    )
    result, out = split(stack, "--test"), stack.path / "out"
    names = [branch["name"] for branch in result["branches"]]
    assert names == ["patchstack/b/one", "patchstack/b/two", "patchstack/b/six"]
    assert [branch["test"]["verdict"] for branch in result["branches"]] == ["passed", "passed", "untested"]
    assert git(out, "log", "--format=%B", f"HEAD..{names[0]}").split() == ["One", "Share"]
    git(out, "merge", "-q", *names)
    assert tree_id(out) == tree_id(stack.apply())
    assert split(stack, "--series", "b", "--by", "series")["branches"][0]["patches"][0] == "a/share.patch"
    assert held(split(stack, "--series", "a"))["a/share.patch"][0] == "helper"
    upstream.commit(helper)
    assert files(split(stack))[0] == ["one.py", "tests/test_one.py"]


CONFTEST = """import pytest


@pytest.fixture
def costly():
    import heavy
    return heavy.VALUE


@pytest.fixture
def costlier(costly):
    return costly
"""


def test_a_branch_gets_only_the_helper_files_that_its_tests_use(stack):
    shared = {"conftest": CONFTEST, "core": "TWO = 2\n", "heavy": "from core import TWO as VALUE\n", "spare": "X = 1\n"}
    stack.add("a", ("Share\n\nTest-Helper: for all tests", {f"tests/{name}.py": text for name, text in shared.items()}))
    needs = "\n\nDepends-On: a/share.patch"
    stack.add(
        "b",
        (f"One{needs}", {"one.py": function(2), "tests/test_one.py": TEST.format("one")}),
        (f"Two{needs}", {"two.py": function(2), "tests/test_two.py": "import core\n" + TEST.format("two")}),
        (f"Six{needs}", {"six.py": function(2), "tests/test_six.py": TEST.format("six")}),
        (f"More{needs}", {"six.py": function(3), "tests/test_six.py": "def test_it(costlier):\n    assert costlier\n"}),
    )
    result, out = split(stack, "--test"), stack.path / "out"
    assert [[path[6:-3] for path in paths if path[6:-3] in shared] for paths in files(result)] == [
        ["conftest"],
        ["conftest", "core"],
        ["conftest", "core", "heavy"],
    ]
    assert [branch["test"]["verdict"] for branch in result["branches"]] == ["passed"] * 3
    assert git(out, "log", "--format=%s", "HEAD..patchstack/b/six").split() == ["More", "Six", "Share"]
    git(out, "merge", "-q", *(branch["name"] for branch in result["branches"]))


def test_a_fixture_brings_the_helper_that_defines_it(stack):
    conftest = "from pathlib import Path\npytest_plugins = [one.stem for one in Path(__file__).parent.glob('for_*')]\n"
    shared = {f"tests/for_{n}.py": f"import pytest\n@pytest.fixture\ndef {n}():\n    return 1\n" for n in ("x", "y")}
    stack.add("a", ("Share\n\nTest-Helper: for all tests", {"tests/conftest.py": conftest, **shared}))
    stack.add("b", ("One", {"one.py": function(2), "tests/test_one.py": "def test_it(x):\n    y = x\n    assert y\n"}))
    result = split(stack, "--test")
    assert files(result) == [["one.py", "tests/conftest.py", "tests/for_x.py", "tests/test_one.py"]]
    assert result["branches"][0]["test"]["verdict"] == "passed"


THEIRS = "Upstream-Status: Pending\nUpstream-PR: https://github.com/o/r/pull/7 [open]"
OURS = "Upstream-Status: Submitted\nUpstream-PR: https://github.com/o/r/pull/{} [{}]"


@pytest.mark.parametrize(
    ("first", "second", "branches"),
    [
        ("", "Own-Branch: it is disputed", 2),
        ("Own-Branch: it is disputed", "", 2),
        (THEIRS, "", 2),
        ("", THEIRS, 2),
        (THEIRS, THEIRS, 1),
        (OURS.format(8, "open"), "", 1),
        (OURS.format(8, "closed"), "", 2),
        (OURS.format(8, "open"), OURS.format(9, "open"), 2),
    ],
)
def test_which_fixes_to_one_file_share_a_branch(stack, first, second, branches):
    top, end = {"long.txt": lines(l2="x")}, {"long.txt": lines(l2="x", l29="y")}
    stack.add("a", (f"Top\n\n{first}", top), (f"End\n\n{second}", end))
    for by in ("file", "series"):
        result = split(stack, "--by", by)
        assert (len(result["branches"]), result["held"]) == (branches, [])
    assert "Own-Branch" not in git(stack.path / "out", "log", "--all")


def test_a_title_names_every_change_on_its_branch(stack):
    subjects = [f"Mend line {n} " + "and more " * 10 + "of it" for n in (2, 12, 22)]
    edits = [{f"l{n}": "x" for n in (2, 12, 22)[: count + 1]} for count in range(3)]
    stack.add("a", *((subject, {"long.txt": lines(**edit)}) for subject, edit in zip(subjects, edits, strict=True)))
    stack.add("a", ("Test it", {"tests/test_long.py": "t\n"}))
    pulls = stack.run("open-prs", "--dry-run", "--json").json["pull_requests"]
    assert [pull["title"] for pull in pulls] == ["; ".join(subjects[:2]), subjects[2]]
    assert "python -m pytest tests/test_long.py" in pulls[1]["body"]


def test_branches_that_do_not_add_up_are_refused(stack, monkeypatch):
    stack.add("a", ("Fix", {"one.py": function(2), "tests/test_one.py": "t\n"}))
    real = Objects.commit

    def lossy(self, parent, steps):
        return real(self, parent, [(meta, dict(list(change.items())[:1])) for meta, change in steps])

    monkeypatch.setattr(Objects, "commit", lossy)
    assert "tests/test_one.py would differ" in stack.run("split", "--dest", "out", code=1).err
    assert not (stack.path / "out").exists()


def test_each_branch_is_tested_alone(stack):
    stack.add(
        "a",
        ("One", {"one.py": function(2), "tests/test_one.py": TEST.format("one")}),
        ("Needs one", {"two.py": "from one import f\n", "tests/test_two.py": TEST.format("two")}),
        ("No test", {"six.py": function(2)}),
    )
    result = split(stack, "--test", code=1)
    assert [branch["test"]["verdict"] for branch in result["branches"]] == ["passed", "failed", "untested"]


def test_ids_are_stable_and_only_an_edited_patchs_branch_moves(stack):
    stack.add("a", ("One", {"one.py": function(2)}), ("Two", {"two.py": function(2)}))
    first = split(stack)["branches"]
    assert stack.run("split", "--dest", "elsewhere", "--json").json["branches"] == first
    before = snapshot(stack.path / "out")
    assert [branch["changed"] for branch in split(stack)["branches"]] == [False, False]
    assert snapshot(stack.path / "out") == before
    stack.add("a", ("More", {"two.py": function(3)}))
    assert [branch["changed"] for branch in split(stack)["branches"]] == [False, True]


def test_nobodys_work_at_dest_is_overwritten(stack, upstream):
    stack.add("a", ("One", {"one.py": function(2)}), ("Two", {"two.py": function(2)}))
    out = stack.path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    assert "not a git repository" in stack.run("split", "--dest", out, code=2).err
    assert "inside the stack" in stack.run("split", "--dest", "patches/out", code=2).err

    git(out, "init", "-q", "-b", "mine")
    mine = commit(out, {"kept.txt": "k\n"})
    (out / "kept.txt").write_text("unsaved")
    split(stack)
    assert (git(out, "rev-parse", "HEAD"), git(out, "status", "--porcelain")) == (mine, "M kept.txt")

    git(out, "checkout", "-qf", "patchstack/a/two")
    upstream.commit({"news.txt": "n\n"})
    refs = git(out, "show-ref")
    assert "is checked out" in stack.run("split", "--dest", out, code=2).err
    assert git(out, "show-ref") == refs

    theirs = commit(out, {"two.py": function(9)})
    git(out, "checkout", "-q", "mine")
    refs = git(out, "show-ref")
    assert "commits that patchstack did not make" in stack.run("split", "--dest", out, code=2).err
    assert git(out, "show-ref") == refs
    assert split(stack, "--by", "series")["removed"] == ["patchstack/a/one"]
    assert git(out, "rev-parse", "patchstack/a/two") == theirs


def test_any_patch_name_gives_a_valid_branch_of_its_own(stack):
    stack.add("a", ("One", {"one.py": function(2)}), ("Two", {"two.py": function(2)}))
    names = {"one.patch": "-x@{1}~.lock", "two.patch": "X-1-lock.patch"}
    for old, new in names.items():
        (stack.patches / "a" / old).rename(stack.patches / "a" / new)
    (stack.patches / "a/series").write_text("\n".join(names.values()))
    assert len({branch["name"].lower() for branch in split(stack)["branches"]}) == 2
    assert "not a usable ref" in stack.run("split", "--onto=--all", code=2).err


BEFORE = {
    "dos.txt": b"a\r\nb\r\n",
    "mac.txt": b"a\rb\r",
    "feed.txt": b"a\n\x0c\nb\n",
    "latin.txt": b"caf\xe9\n",
    "bare.txt": "end",
    "image.bin": b"\0\1\2",
    "pair.bin": b"\0\1",
    "pair.txt": "a\n",
    "tool.sh": "true\n",
    "old.txt": lines(l1="old"),
    "was.txt": lines(40, l1="was", l9="p", l19="q"),
    "dash.sql": "-- a\n-- \n",
    "with space/a b.txt": "a\n",
    "größe/é.txt": "a\n",
    "gone.txt": "bye\n",
    **{f"{name}.txt": "a\n" for name in ("tag", "area", "rule", "quote", "other")},
}
SHAPES = {
    "CRLF": {"dos.txt": b"a\r\nc\r\n"},
    "Lone CR": {"mac.txt": b"a\rc\r"},
    "Form feed": {"feed.txt": b"a\n\x0c\nc \n"},
    "Latin-1": {"latin.txt": b"th\xe9\n"},
    "No final newline": {"bare.txt": "the end"},
    "Binary": {"image.bin": b"\0\3"},
    "Binary and text": {"pair.bin": b"\0\2", "pair.txt": "b\n"},
    "Mode": {"tool.sh": ("exec", "true\n")},
    "Rename": {"old.txt": None, "sub/new.txt": BEFORE["old.txt"]},
    "Rename and edit": {"was.txt": None, "is.txt": BEFORE["was.txt"] + "more\n"},
    "Dashes in a file": {"dash.sql": "--- b\n"},
    "Space": {"with space/a b.txt": "b\n"},
    "Größe ändern": {"größe/é.txt": "b\n"},
    "Link": {"link": ("link", "tool.sh")},
    "Empty file": {"pkg/__init__.py": ""},
    "Deletion": {"gone.txt": None},
    "Nothing\n\nBut a message.": {},
    "[ROCm] Tagged": {"tag.txt": "b\n"},
    "area: subject": {"area.txt": "b\n"},
    "Rule\n\nAbove\n---\nBelow\n\n# not a comment": {"rule.txt": "b\n"},
    "Quote\n\ndiff --git a/other.txt b/other.txt\n--- a/other.txt\n+++ b/other.txt\n@@ -1 +1 @@\n-a\n+b": {
        "quote.txt": "b\n"
    },
}
SETTINGS = """
[core]
autocrlf = true
hooksPath = {hooks}
[diff]
noprefix = true
renames = false
external = false
[commit]
gpgsign = true
[apply]
whitespace = error
[i18n]
commitEncoding = latin1
[init]
defaultBranch = patchstack
"""


def test_every_shape_of_patch_keeps_its_tree_author_and_message_under_any_settings(upstream, tmp_path, monkeypatch):
    upstream.commit(BEFORE, tag="v1.0")
    project = Project(tmp_path / "project").start(upstream, "v1.0")
    upstream.commit({"news.txt": "n\n"})
    work, expected = project.apply(), []
    author = {"GIT_AUTHOR_NAME": "Zoë O'Neil, Jr", "GIT_AUTHOR_DATE": "2020-02-03T04:05:06+05:30"}
    form = "--format=%an <%ae> %aI%n%B", "--raw", "--no-abbrev", "--no-renames", "-1"
    for message, changed in SHAPES.items():
        commit(work, changed, f"{message}\n", **author)
        expected.append(git(work, "log", *form))
    project.run("export", "--from", work, "--series", "shapes")
    plain = split(project)

    hooks = tmp_path / "hooks"
    hooks.mkdir()
    for name in ("reference-transaction", "post-checkout"):
        (hooks / name).write_text("#!/bin/sh\nexit 1\n")
        (hooks / name).chmod(0o755)
    (tmp_path / "home/.gitconfig").write_text(SETTINGS.format(hooks=hooks))
    monkeypatch.setenv("GIT_DIR", str(work / ".git"))
    assert project.run("split", "--dest", "set", "--json").json["branches"] == plain["branches"]
    out = project.path / "set"
    assert [git(out, "log", *form, branch["name"]) for branch in plain["branches"]] == expected
    assert {git(out, "rev-parse", f"{branch['name']}^") for branch in plain["branches"]} == {plain["onto"]}
    assert git(work, "for-each-ref", "refs/heads/patchstack") == ""
