"""`import` on other people's work: Debian's headers, backports, a fork's branch, and patches that do not fit."""

from pathlib import Path

import pytest
from support import commit, git, lines, snapshot

from patchstack.stack import store, upstreaming


def plain(name, old, new, line=1):
    return f"--- a/{name}\n+++ b/{name}\n@@ -{line},2 +{line},2 @@\n-{old}\n+{new}\n line {line + 1}\n"


@pytest.fixture
def stack(upstream, project):
    upstream.commit({name: lines() for name in "abc"}, tag="v1.0")
    return project.start(upstream, "v1.0")


def write(project, **texts):
    for name, text in texts.items():
        (project.path / f"{name}.patch").write_text(text, newline="")
    return [f"{name}.patch" for name in texts]


def patches(project):
    return store.load(project.patches).patches


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (
            "Origin: vendor\nFrom: V <v@example.org>\nSubject: [PATCH] Short\n Longer.\n .\n  More.\n\n",
            "Short\n\nLonger.\n\n More.\n\nOrigin: vendor\n",
        ),
        (
            "Description: Short\n Longer.\nAuthor: V <v@example.org>\nBug-Debian: 1\nCVE: 2\nAuthor: W\n",
            "Short\n\nLonger.\n\nBug-Debian: 1\nCVE: 2\nAuthor: W\n",
        ),
        ("# Description: Short\n# Author: V <v@example.org>\n", "Short\n"),
        ("author: V <v@example.org>\nforwarded: no\n\nShort\nLonger.\n\n", "Short\n\nLonger.\n\nforwarded: no\n"),
        (
            "From: V <v@example.org>\nDate: 1 Jan 2020 00:00 +0000\nSubject: One long\n line\nOrigin: x\n\nWhy.\n---\n",
            "One long line\n\nWhy.\n\nOrigin: x\n",
        ),
        ("Author: V <v@example.org>\n", "one\n"),
    ],
)
def test_debians_headers_become_the_message(stack, header, message):
    stack.run("import", "s", *write(stack, one=header + plain("a", "line 1", "A")))
    (patch,) = patches(stack)
    assert (patch.main.meta.name, patch.main.meta.message) == ("V", message)


def test_debians_word_on_forwarding_decides_what_is_sent(stack):
    said = {"a": "not-needed", "b": "https://example.org/list/1", "c": "no"}
    texts = {n: f"Description: {n}\nForwarded: {word}\n\n" + plain(n, "line 1", "x") for n, word in said.items()}
    stack.run("import", "s", *write(stack, **texts))
    result = stack.run("split", "--json").json
    assert [held["state"] for held in result["held"]] == ["fork-only", "forwarded"]
    assert [branch["files"] for branch in result["branches"]] == [["c"]]


def test_a_quilt_series_keeps_its_comments_and_passes_over_what_has_landed(stack):
    write(stack, old=plain("a", "bug", "line 1"), new=plain("b", "line 1", "B"))
    (stack.path / "series").write_text("# Heading\nold.patch\n\n# Why\nnew.patch -p1 # CVE\n#off.patch\n")
    assert stack.run("import", "s", "series", "--json").json["landed"] == ["old.patch"]
    assert (stack.patches / "s/series").read_text() == "# Heading\n\n# Why\nnew.patch # CVE\n#off.patch\n"
    before = snapshot(stack.patches)
    assert stack.run("import", "s", "series", "--json").json["skipped"] == ["s/new.patch"]
    assert snapshot(stack.patches) == before


def test_a_function_that_upstream_took_is_not_imported_a_second_time(upstream, project):
    end = "    pass\n    pass\n    pass\n"
    upstream.commit({"f": f"new\ndef a():\n{end}def b():\n{end}"}, tag="v1.0")
    text = "--- a/f\n+++ b/f\n@@ -2,3 +2,7 @@\n" + "     pass\n" * 3 + "+def b():\n" + "+    pass\n" * 3
    assert project.start(upstream, "v1.0").run("import", "s", *write(project, b=text)).out == "landed  b.patch\n"


def test_a_patch_that_fits_a_look_alike_of_the_place_where_it_landed_needs_a_person(upstream, project):
    upstream.commit({"f": "def a():\n  x\n  fixed\n  y\ndef b():\n  x\n  bug\n  y\n"}, tag="v1.0")
    text = "--- a/f\n+++ b/f\n@@ -2,3 +2,3 @@\n   x\n-  bug\n+  fixed\n   y\n"
    ran = project.start(upstream, "v1.0").run("import", "s", *write(project, a=text), code=3)
    assert "seems to be there already" in ran.err


@pytest.mark.parametrize(("in_file", "in_diff"), [("\r\n", "\n"), ("\r\n", "\r\n"), ("\n", "hunk")])
def test_a_diff_gets_the_line_ends_of_its_file(upstream, project, in_file, in_diff):
    upstream.commit({"a": f"one{in_file}two{in_file}end"}, tag="v1.0")
    head, hunk = "--- a/a\n+++ b/a\n@@ -1,3 +1,3 @@\n", "-one\n+ONE\n two\n"
    text = head + (hunk.replace("\n", "\r\n") if in_diff == "hunk" else hunk) + " end\n\\ No newline at end of file\n"
    text = text.replace("\n", "\r\n") if in_diff == "\r\n" else text
    project.start(upstream, "v1.0").run("import", "s", *write(project, one=text))
    assert (project.apply() / "a").read_bytes() == f"ONE{in_file}two{in_file}end".encode()


def test_colour_codes_and_utf_16_are_named(stack, upstream):
    upstream.commit({"a": lines(l1="A")})
    write(stack, one=git(upstream.path, "diff", "--color=always", "v1.0"))
    assert (
        "one.patch:1: the diff was saved with a terminal's colour" in stack.run("import", "s", "one.patch", code=2).err
    )
    (stack.path / "one.patch").write_text(plain("a", "line 1", "A"), encoding="utf-16")
    assert "UTF-16" in stack.run("import", "s", "one.patch", code=2).err


def test_what_git_show_prints_is_a_commit_but_a_log_or_a_context_diff_is_named(stack, upstream):
    fix = upstream.commit({"a": lines(l1="A")}, "Fix a\n\nWhy.\n\n    code\n")
    write(stack, shown=git(upstream.path, "show", "--stat", "-p") + "\n", log=git(upstream.path, "log", "-p"))
    stack.run("import", "s", "shown.patch")
    meta = patches(stack)[0].main.meta
    assert (meta.name, meta.date, meta.commit) == ("Test", "1767225600 +0000", fix)
    assert meta.message == "Fix a\n\nWhy.\n\n    code\n"
    assert "output of git log" in stack.run("import", "s", "log.patch", code=2).err
    write(stack, old=f"*** a/a\n--- b/a\n{'*' * 15}\n*** 1 ****\n! x\n--- 1 ----\n! y\n")
    assert "context diff" in stack.run("import", "s", "old.patch", code=2).err


def test_a_pipe_is_read_whole_or_refused(stack, monkeypatch):
    process = stack.spawn("import", "s", "-", stdin=-1)
    process.communicate(b"Subject: Piped\n\n" + plain("a", "line 1", "A").encode())
    assert [patch.name for patch in patches(stack)] == ["s/piped.patch"]
    assert "the limit for a patch" in stack.run("import", "s", "/dev/zero", code=2).err


def test_a_patch_that_does_not_fit_stops_the_import_until_it_is_mended_or_skipped(stack):
    half = plain("a", "line 1", "A") + plain("b", "other", "B")
    names = write(
        stack, first=plain("c", "line 1", "C"), half=half, gone=plain("z", "a", "b"), last=plain("a", "A", "AA")
    )
    before, there = snapshot(stack.patches), stack.path / "build/import"
    for _ in range(2):  # Nobody has worked on the first one, so the second takes its place.
        assert "patch 2 of 4: half.patch does not apply" in stack.run("import", "s", *names, code=3).err
    assert "b.rej still holds" in stack.run("import", "--continue", code=3).err
    (there / "b").write_text(lines(l1="B"))
    assert "in progress" in stack.run("import", "s", "first.patch", code=2).err
    (there / "b.rej").unlink()
    assert "git has not been given" in stack.run("import", "--continue", code=2).err
    git(there, "add", "-A")
    assert "patch 3 of 4" in stack.run("import", "--continue", code=3).err
    assert "holds nothing of gone.patch" in stack.run("import", "--continue", code=2).err
    assert snapshot(stack.patches) == before
    result = stack.run("import", "--skip", "--json").json
    assert (result["added"], result["left_out"]) == (["s/first.patch", "s/half.patch", "s/last.patch"], ["gone.patch"])
    assert not there.parent.exists()
    work = stack.apply()
    assert [(work / name).read_text() for name in "abc"] == [lines(l1=text) for text in ("AA", "B", "C")]


def test_an_import_that_would_break_a_later_series_stores_nothing(stack):
    stack.add("early", ("Early", {"c": lines(l1="C")}))
    stack.add("late", ("Late", {"a": lines(l1="late")}))
    before = snapshot(stack.patches)
    ran = stack.run("import", "early", *write(stack, one=plain("a", "line 1", "A")), code=3)
    assert "behind the new patches, late/late.patch conflicts" in ran.err
    assert snapshot(stack.patches) == before


def test_giving_up_an_import_keeps_what_was_done_in_its_checkout(stack):
    names, there = write(stack, one=plain("a", "other", "A")), stack.path / "build/import"
    stack.run("import", "s", *names, code=3)
    assert stack.run("import", "--abort", "--json").json["kept"] is None
    stack.run("import", "s", *names, code=3)
    (there / "a").write_text("an hour's work")
    kept = stack.run("import", "--abort", "--json").json["kept"]
    assert (Path(kept, "a").read_text(), there.exists()) == ("an hour's work", False)


def test_a_backport_is_merged_and_remembers_its_commit(stack, upstream):
    upstream.commit({"a": lines(l3="since", l20="since"), "b": None, "moved": lines()})
    clean = upstream.commit({"a": lines(l3="since", l20="since", l5="fix"), "moved": lines(l9="fix")}, "Fix one")
    hard = upstream.commit({"a": lines(l3="since", l20="fix", l5="fix")}, "Fix two")
    stack.run("import", "s", "--commit", clean[:8], "--commit", f"https://example.org/up/lib/commit/{hard}", code=3)
    there = stack.path / "build/import"
    git(there, "add", "a")
    assert "conflict markers" in stack.run("import", "--continue", code=3).err
    commit(there, {"a": lines(l5="fix", l20="fix")})
    stack.run("import", "--continue")
    assert [upstreaming.origins(patch.main.meta) for patch in patches(stack)] == [[clean], [hard]]
    work = stack.apply()
    assert ((work / "a").read_text(), (work / "b").read_text()) == (lines(l5="fix", l20="fix"), lines(l9="fix"))
    assert len(stack.run("import", "s", "--commit", f"{clean}^..{hard}", "--json").json["skipped"]) == 2
    assert "no tag, branch or commit" in stack.run("import", "s", "--commit", "absent", code=2).err


def test_a_backport_that_the_base_holds_goes_to_the_pins_that_lack_it(upstream, project):
    upstream.commit({"a": lines()}, tag="v1.0")
    fix = upstream.commit({"a": lines(l5="fix")}, "Fix", tag="v2.0")
    project.start(upstream, "v2.0", "v1.0").run("import", "s", "--commit", fix)
    assert (project.patches / "s/series").read_text() == "1.0/fix.patch\n"
    assert (project.apply("--upstream", "1.0") / "a").read_text() == lines(l5="fix")


def test_a_backport_is_landed_for_every_command_although_its_lines_changed_again(stack, upstream):
    fix = upstream.commit({"a": lines(l5="fix")}, "Fix")
    git(upstream.path, "format-patch", "-1", "-o", stack.path / "saved")
    upstream.commit({"a": lines(l5="fix, tidied")}, tag="v1.1")
    stack.run("import", "s", "--commit", fix)
    assert [held["reason"] for held in stack.run("split", "--json").json["held"]] == [f"upstream has {fix[:12]}"]
    (row,) = stack.run("status", "--offline", "--json").json["patches"]
    assert (row["upstream"], row["release"]) == ("landed", "1.1")
    stack.run("rebase", "--onto", "v1.1")
    assert stack.run("import", "other", "saved", "--json").json["landed"] == ["saved/0001-Fix.patch"]


def test_a_pull_request_is_taken_as_it_was_merged_or_else_as_it_stands(stack, upstream):
    git(upstream.path, "checkout", "-q", "--detach")
    upstream.commit({"a": lines(l1="draft")}, "Draft")
    git(upstream.path, "update-ref", "refs/pull/7/head", "HEAD")
    git(upstream.path, "checkout", "-q", "v1.0")
    upstream.commit({"b": lines(l1="one")}, "Step one")
    git(upstream.path, "update-ref", "refs/pull/8/head", upstream.commit({"b": lines(l1="two")}, "Step two"))
    git(upstream.path, "checkout", "-q", "main")
    upstream.commit({"c": lines(l1="no")}, "Another (#71)")
    squashed = upstream.commit({"a": lines(l1="reviewed")}, "Fix a (#7)")
    stack.run("import", "s", "--commit", "#7", "--commit", "pull/8")
    merged, *steps = patches(stack)
    assert upstreaming.origins(merged.main.meta) == [squashed]
    assert [[link.number for link in upstreaming.links(step)] for step in steps] == [[8], [8]]
    work = stack.apply()
    assert [(work / name).read_text() for name in "abc"] == [lines(l1="reviewed"), lines(l1="two"), lines()]
    assert "cannot fetch pull request 9" in stack.run("import", "s", "--commit", "9", code=2).err


@pytest.mark.parametrize("commits", ["theirs", "origin/main..theirs", "origin/main..HEAD"])
def test_a_forks_branch_is_adopted_without_what_it_merged_from_upstream(stack, upstream, tmp_path, commits):
    fork = tmp_path / "fork"
    git(tmp_path, "clone", "-q", upstream.path, fork)
    git(fork, "checkout", "-qb", "theirs")
    first = commit(fork, {"a": lines(l1="A")}, "Theirs one")
    upstream.commit({"c": lines(l1="upstream's")})
    git(fork, "pull", "-q", "--no-rebase", "origin", "main")
    second = commit(fork, {"b": lines(l1="B")}, "Theirs two")
    stack.run("import", "s", "--from", fork, commits)
    assert [patch.main.meta.commit for patch in patches(stack)] == [first, second]
    assert (stack.apply() / "c").read_text() == lines()


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["s"], "exactly one thing"),
        (["s", "x.patch", "--commit", "main"], "exactly one thing"),
        (["s", "--from", "fork"], "exactly one thing"),
        (["--commit", "main"], "name of a series"),
        (["s", "--from", "absent", "main"], "cannot fetch"),
        (["s", "--from", "../upstream", "v1.0..absent"], "no tag, branch or commit 'absent'"),
        (["s", "--commit", "v1.0"], "first commit"),
        (["s", "--commit=--all"], "not a usable ref"),
        (["--continue"], "no import is in progress"),
    ],
)
def test_a_wrong_request_is_named(stack, args, said):
    assert said in stack.run("import", *args, code=2).err


def test_a_backport_that_was_fitted_by_hand_is_taken_despite_its_index_line(stack, upstream):
    upstream.commit({"a": lines(l13="respelt"), "b": lines(l13="respelt")})
    upstream.commit({"a": lines(l13="respelt", l15="fix"), "b": lines(l13="respelt", l15="fix")}, "Fix")
    stack.run("rebase", "--dry-run")  # The files that the patch names are now at hand.
    text = git(upstream.path, "format-patch", "-1", "--stdout").replace(" respelt", " line 13", 1)
    stack.run("import", "s", *write(stack, fix=text))
    assert [(stack.apply() / name).read_text() for name in "ab"] == [lines(l15="fix")] * 2


def test_a_file_with_more_than_the_commit_that_it_names_is_neither_present_nor_landed(stack, upstream):
    upstream.commit({"a": lines(l5="fix")}, "Fix", tag="v1.1")
    text = git(upstream.path, "format-patch", "-1", "--stdout")
    names = write(stack, harder=text.replace("+fix", "+fix, and harder"))
    stack.run("import", "s", "--commit", "v1.1")
    stack.run("import", "s", *names, code=3)
    stack.run("import", "--abort")
    stack.run("rebase", "--onto", "v1.1")
    stack.run("import", "other", *names, code=3)


def test_what_another_of_our_patches_holds_has_not_landed(stack, upstream):
    stack.add("theirs", ("Fix\n\nApplies-To: <2", {"a": lines(l1="A")}))
    names = write(stack, same=plain("a", "line 1", "A"))
    assert stack.run("import", "ours", *names).out == "present theirs/fix.patch\n"
    upstream.commit({}, tag="v2.0")
    stack.run("pin", "v2.0")
    assert (
        "theirs/fix.patch has lines of same.patch already, but not for 2.0"
        in stack.run("import", "ours", *names, code=2).err
    )
