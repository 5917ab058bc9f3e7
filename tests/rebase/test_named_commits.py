"""A patch that names the upstream commit which it was taken from, or which supersedes it."""

import pytest
from support import git, lines

REPLACES, INSERTS = {"l5": "fix"}, {"l5": "line 5\nthe fix"}


def backport(fork, fix, ours=None):
    """A stack with a backport of upstream's next commit. Returns that commit."""
    fork.start({"a": lines(), "b": lines()})
    origin = fork.upstream.commit({"a": lines(**fix)})
    fork.add(one=(f"(cherry picked from commit {origin})", ours or {"a": lines(**fix)}))
    return origin


@pytest.mark.parametrize("fix", [REPLACES, INSERTS])
def test_a_backport_has_landed_although_upstream_changed_its_lines_again(fork, fix):
    origin = backport(fork, fix)
    fork.upstream.commit({"a": lines(l5="line 5\ntidied")}, tag="v1.1")
    one = fork.rebase()["one"]
    assert (one["state"], one["landed_in"]) == ("landed", origin)
    assert fork.files("1.0")["a"] == lines(**fix)
    fork.upstream.commit({"b": "later\n"})
    assert fork.states() == {}


def test_an_adapted_backport_is_not_added_beside_upstreams_own(fork):
    backport(
        fork,
        {"l5": "line 5\nfirst step\nsecond step\nnew way"},
        {"a": lines(l7="first step\nsecond step\nold way\nline 7")},
    )
    assert fork.states("--no-explain", code=3) == {"one": "conflict"}


def test_a_backport_that_changes_the_same_words_in_an_older_line_has_landed(fork):
    fork.start({"a": lines(l5="copy(old, n)")})
    fork.upstream.commit({"a": lines(l5="copy(new, n)")})
    origin = fork.upstream.commit({"a": lines(l5="copy(new, n + 1)")})
    fork.add(one=(f"Origin: backport, {origin}", {"a": lines(l5="copy(old, n + 1)")}))
    assert fork.states() == {"one": "landed"}


CHECKED = "line 5\ncheck_size(n)"
# What the origin writes, what the backport writes, and what upstream writes later.
MORE_THAN_THE_ORIGIN = {
    "a line": ({"a": lines(l5=CHECKED)}, {"a": lines(l5=f"{CHECKED}\ncheck_sign(n)")}, {}),
    "a word": ({"a": lines(l5="fix(n)")}, {"a": lines(l5="fix(n, strict)")}, {}),
    "a removal": ({"a": lines(l5="fix")}, {"a": lines(l5="fix").replace("line 6\n", "")}, {}),
    "a removal, where the origin has another": (
        {"a": lines(l5="fix", l25="fix too")},
        {"a": lines(l5="fix").replace("line 6\n", "")},
        {},
    ),
    "a removal of a line that the origin leaves": (
        {"a": lines(l5="fix").replace("line 4\n", "")},
        {"a": lines(l5="fix").replace("line 6\n", "")},
        {},
    ),
    "another order": ({"a": lines(l5="use(p)\nfree(p)")}, {"a": lines(l5="free(p)\nuse(p)")}, {}),
    "another depth": ({"a": lines(l5="if n:\n  a()\n  b()")}, {"a": lines(l5="if n:\n  a()\nb()")}, {}),
    "a second place": ({"a": lines(l5=CHECKED)}, {"a": lines(l5=CHECKED, l25="line 25\ncheck_size(n)")}, {}),
    "a hunk": ({"a": lines(l5="fix")}, {"a": lines(l5="fix", l25="ours")}, {"a": lines(l5="fix", l25="theirs")}),
    "in a new file": ({"t": "test\n"}, {"t": "test\nours\n"}, {"t": None}),
    "in a binary file": ({"b": b"\0theirs"}, {"b": b"\0ours"}, {}),
    "in a deleted file": ({"a": lines(l5="fix")}, {"a": lines(l5="fix", l25="ours")}, {"a": None}),
}


@pytest.mark.parametrize(("theirs", "ours", "later"), MORE_THAN_THE_ORIGIN.values(), ids=MORE_THAN_THE_ORIGIN)
def test_a_backport_that_holds_more_than_its_origin_is_never_retired(fork, theirs, ours, later):
    fork.start({"a": lines(), "b": lines()})
    fork.add(one=(f"Origin: backport, {fork.upstream.commit(theirs)}", ours))
    fork.upstream.commit(later)
    assert fork.states("--dry-run", "--no-explain", code=None)["one"] != "landed"


@pytest.mark.parametrize("fix", [REPLACES, INSERTS])
@pytest.mark.parametrize("says_so", [True, False])
def test_a_reverted_origin_does_not_count(fork, fix, says_so):
    origin = backport(fork, fix)
    fork.upstream.commit({"a": lines(), "b": "more\n"}, f"This reverts commit {origin}." if says_so else "Tidy up")
    assert fork.states("--dry-run") == {"one": "clean"}
    fork.upstream.commit({"a": lines(l5="rewritten")})
    assert fork.states("--dry-run", "--no-explain", code=3) == {"one": "conflict"}


def test_a_revert_that_was_reverted_does_not_count(fork):
    git(fork.upstream.path, "revert", backport(fork, REPLACES))
    git(fork.upstream.path, "revert", "HEAD")
    fork.upstream.commit({"a": lines(l5="tidied")})
    assert fork.states() == {"one": "landed"}


def test_what_we_added_to_a_backport_is_kept_and_judged_by_its_lines_from_then_on(fork):
    backport(fork, REPLACES, {"a": lines(l5="fix", l25="ours")})
    fork.upstream.commit({"a": lines(l5="tidied")}, tag="v1.1")
    assert fork.states() == {"one": "partial"}
    assert fork.files()["a"] == lines(l5="tidied", l25="ours")
    fork.upstream.commit({"a": lines(l5="tidied", l25="theirs")})
    assert fork.states("--no-explain", code=3) == {"one": "conflict"}


@pytest.mark.parametrize("theirs", [{"a": lines(l5="their way")}, {"b": "their way\n"}], ids=["conflict", "clean"])
def test_a_superseded_patch_retires_where_the_commit_is_and_returns_after_a_revert(fork, theirs):
    fork.start({"a": lines(), "b": lines()})
    fork.upstream.commit({"c": "c\n"}, tag="v1.1")
    better = fork.upstream.commit(theirs, tag="v1.2")
    fork.add(one=(f"Superseded-By: {better[:9]} (their way)", {"a": lines(l5="fix")}))
    assert fork.run("apply", "--upstream", "main", "--json").json["landed"] == ["s/one.patch"]
    assert fork.states("--onto", "v1.1") == {"one": "clean"}
    assert fork.rebase("--onto", "v1.2")["one"]["landed_in"] == better
    assert [fork.files(pin)["a"] == lines(l5="fix") for pin in fork.pins] == [True, True, False]
    fork.upstream.commit({"c": "later\n"})
    assert fork.states() == {}
    git(fork.upstream.path, "revert", better)
    assert fork.rebase()["one"]["restored"]
    assert fork.files()["a"] == lines(l5="fix")
