"""A pull request that the stack carries follows its source."""

import re

import pytest
from support import amend, commit, git, lines, snapshot

from patchstack.stack import store


def propose(upstream, *commits, number=7):
    git(upstream.path, "checkout", "-q", "--detach", "v1.0")
    for subject, files in commits:
        upstream.commit(files, subject)
    git(upstream.path, "update-ref", f"refs/pull/{number}/head", "HEAD")
    git(upstream.path, "checkout", "-q", "main")
    return git(upstream.path, "rev-parse", f"refs/pull/{number}/head")


@pytest.fixture
def carrying(upstream, project):
    """Pull request 7, of two commits, and a patch of ours behind it."""
    upstream.commit({name: lines() for name in "abc"}, tag="v1.0")
    propose(upstream, ("Fix", {"a": lines(l5="first try")}), ("Tidy", {"b": lines(l5="tidy")}))
    project.start(upstream, "v1.0").run("import", "prs", "--commit", "pull/7")
    project.add("prs", ("Ours\n\nDepends-On: tidy", {"a": lines(l5="first try", l15="ours")}))
    return project


def moves(project):
    return [row["moved_to"] for row in project.run("status", "--json").json["patches"]]


def test_status_says_that_it_has_moved_and_import_replaces_it_in_place(carrying, upstream):
    assert moves(carrying) == [None] * 3
    assert carrying.run("import", "prs", "--commit", "7").out == "present prs/fix.patch\npresent prs/tidy.patch\n"
    fix = carrying.patches / "prs/fix.patch"
    fix.write_text(fix.read_text().replace("Upstream-PR", "Test-Exempt: theirs\nUpstream-PR"))
    head = propose(upstream, ("Fix", {"a": lines(l25="reviewed")}))
    assert moves(carrying) == [head, head, None]
    assert "patchstack import prs --commit pull/7" in carrying.run("status").out
    assert carrying.run("import", "other", "--commit", "7").out == "updated prs/fix.patch\nremoved prs/tidy.patch\n"
    work, stack = carrying.apply(), store.load(carrying.patches)
    assert [(work / name).read_text() for name in "ab"] == [lines(l15="ours", l25="reviewed"), lines()]
    new, ours = stack.patches
    assert (new.trailers("Test-Exempt"), stack.needs(ours), moves(carrying)) == (["theirs"], [new], [None] * 2)


def test_a_patch_of_ours_that_the_new_version_breaks_waits_for_a_person(carrying, upstream):
    before = snapshot(carrying.patches)
    propose(upstream, ("Fix", {"a": lines(l15="reviewed")}))
    assert "prs/ours.patch conflicts" in carrying.run("import", "prs", "--commit", "7", code=3).err
    assert snapshot(carrying.patches) == before
    commit(carrying.path / "build/import", {"a": lines(l15="reviewed and ours")})
    carrying.run("import", "--continue")
    assert (carrying.apply() / "a").read_text() == lines(l15="reviewed and ours")


def test_lines_of_our_own_in_it_are_never_replaced(carrying, upstream):
    propose(upstream, ("Third", {"c": lines(l5="theirs")}), number=8)
    carrying.run("import", "prs", "--commit", "8")
    amend(work := carrying.apply(), {"c": lines(l5="theirs", l25="ours")})
    carrying.run("export", "--from", work)
    before = snapshot(carrying.patches)
    propose(upstream, ("Third", {"c": lines(l15="reviewed")}), number=8)
    assert "prs/third.patch stands for pull request 8" in carrying.run("import", "prs", "--commit", "8", code=2).err
    assert snapshot(carrying.patches) == before


def test_what_upstream_merged_replaces_it_also_as_the_first_release_stored_it(carrying, upstream):
    for path in carrying.patches.glob("prs/*.patch"):
        path.write_text(re.sub("Imported-From: .*\n", "", path.read_text()))
    upstream.commit({"a": lines(l25="merged")}, "Fix it well (#7)")
    carrying.run("import", "prs", "--commit", "7")
    assert (carrying.patches / "prs/series").read_text() == "fix-it-well-7.patch\nours.patch\n"
    assert (carrying.apply() / "a").read_text() == lines(l15="ours", l25="merged")
