"""Every pin keeps its tree, and no new pin lacks a patch."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from package_index import Index, archive
from support import Project, Upstream, commit, git, lines

BOTH = {"a": lines(l5="fix", l25="fix")}


def release_from(fork, start, tag):
    """Cut a release on a branch of its own."""
    git(fork.upstream.path, "checkout", "-q", "--detach", start)
    fork.upstream.commit({"VERSION": f"{tag}\n"}, tag=tag)
    git(fork.upstream.path, "checkout", "-q", "main")


def test_snapshots_do_not_pile_up_but_one_that_a_person_pinned_stays(fork):
    fork.start({"a": lines()}, one=BOTH)
    kept = fork.upstream.commit({"b": "0\n"})
    fork.run("pin", "main")
    fork.rebase()
    for week in range(1, 4):
        last = fork.upstream.commit({"a": "top\n" * week + lines()})
        fork.rebase()
    assert fork.pins == ["1.0", f"1.0+git.2.g{kept[:9]}", f"1.0+git.5.g{last[:9]}"]
    assert sorted(fork.stored()) == ["s/one.patch", "s/series", "stack.toml"]
    assert fork.files()["a"] == "top\n" * 3 + BOTH["a"]


@pytest.mark.parametrize("command", [("rebase", "--onto", "v1.1"), ("pin", "v1.1")])
@pytest.mark.parametrize("taken", [BOTH["a"], lines(l5="fix")], ids=["landed", "shrank"])
def test_a_release_cut_before_upstream_took_the_patch_still_gets_it(fork, taken, command):
    fork.start({"a": lines()}, one=BOTH)
    early = fork.upstream.commit({"b": "b\n"})
    fork.upstream.commit({"a": taken})
    assert fork.states()["one"] in ("landed", "partial")
    fork.upstream.commit({"b": "a week later\n"})
    fork.rebase()
    release_from(fork, early, "v1.1")
    fork.run(*command)
    assert {fork.files(pin)["a"] for pin in fork.pins} == {BOTH["a"]}
    fork.upstream.commit({"b": "and another\n"})
    fork.rebase()
    assert fork.pins[:2] == ["1.0", "1.1"]
    assert fork.pins[2:] == [fork.stack.manifest.base]
    assert {fork.files(pin)["a"] for pin in fork.pins} == {BOTH["a"]}


def test_an_early_release_that_conflicts_with_a_retired_patch_needs_a_person(fork):
    fork.start({"a": lines()}, one=BOTH)
    early = fork.upstream.commit({"a": lines(l5="other")})
    fork.upstream.commit(BOTH)
    assert fork.states() == {"one": "landed"}
    release_from(fork, early, "v1.1")
    assert "rebase --onto 1.1" in fork.run("pin", "v1.1", code=3).err
    assert fork.rebase("--onto", "v1.1", code=3)["one"]["first_bad"] == early
    fork.resolve(BOTH)
    fork.rebase("--continue")
    assert fork.files("1.1")["a"] == BOTH["a"]


@pytest.mark.parametrize("decision", ["--continue", "--skip"])
def test_an_early_release_gets_the_patch_as_it_was_before_a_conflict(fork, decision):
    fork.start({"a": lines()}, one=BOTH)
    early = fork.upstream.commit({"b": "b\n"})
    fork.upstream.commit({"a": lines(l5="theirs")})
    fork.rebase(code=3)
    fork.resolve({"a": lines(l5="theirs, fixed", l25="fix")})
    fork.rebase(decision)
    release_from(fork, early, "v1.1")
    assert fork.rebase("--onto", "v1.1")["one"]["restored"]
    assert fork.files("1.1")["a"] == BOTH["a"]


@pytest.mark.parametrize("tag", [None, "v1.1"])
@pytest.mark.parametrize("taken", [BOTH["a"], lines(l5="fix")], ids=["landed", "shrank"])
def test_what_upstream_reverts_later_comes_back(fork, taken, tag):
    fork.start({"a": lines()}, one=BOTH)
    merged = fork.upstream.commit({"a": taken}, tag=tag)
    fork.rebase()
    git(fork.upstream.path, "revert", merged)
    one = fork.rebase()["one"]
    assert (one["state"], one["restored"]) == ("clean", True)
    assert {fork.files(pin)["a"] for pin in fork.pins} == {BOTH["a"]}


def test_a_retired_patch_stays_so_when_upstream_rewrites_it_or_moves_its_test(fork):
    fork.start({"a": lines()}, one={"a": lines(l5="fix"), "t": "test\n"})
    fork.upstream.commit({"a": lines(l5="fix"), "t": "test\n"})
    fork.rebase()
    fork.upstream.commit({"t": None, "tests/t": "test\n"})
    assert fork.states() == {}
    fork.upstream.commit({"a": lines(l5="a better fix")}, tag="v1.1")
    assert fork.states() == {}
    assert fork.files() == {"a": lines(l5="a better fix"), "tests/t": "test\n"}


def test_a_patch_that_a_person_retired_is_not_brought_back(fork):
    fork.start({"a": lines()}, one=BOTH)
    folder = fork.project.patches / "s"
    (folder / "1.0").mkdir()
    (folder / "one.patch").rename(folder / "1.0/one.patch")
    (folder / "series").write_text("1.0/one.patch\n")
    fork.upstream.commit({"b": "b\n"})
    assert "s/one.patch is retired, but" in fork.run("rebase").err
    assert fork.files()["a"] == lines()


def test_a_landed_patch_serves_the_pins_between_the_old_base_and_the_new(fork):
    fork.start({"a": lines()}, one=BOTH)
    fork.upstream.commit({"a": lines(l15="between")}, tag="v1.1")
    fork.run("pin", "v1.1")
    old = {pin: fork.files(pin) for pin in fork.pins}
    fork.upstream.commit(old["1.1"], tag="v1.2")
    assert fork.states() == {"one": "landed"}
    assert fork.stored()["s/series"] == b"1.1/one.patch\n"
    assert {pin: fork.files(pin) for pin in old} == old


def test_a_patch_that_only_a_snapshot_needs_keeps_that_snapshot(fork):
    fork.start({"a": lines(l25="fix")}, one=BOTH)
    early = fork.upstream.commit({"a": lines()})
    fork.rebase()
    fork.add(two=BOTH)
    home = fork.stack.manifest.base
    fork.upstream.commit(BOTH)
    assert fork.states() == {"one": "landed", "two": "landed"}
    assert home in fork.pins
    release_from(fork, early, "v1.1")
    fork.rebase("--onto", "v1.1")
    assert fork.pins == ["1.0", "1.1"]
    assert fork.files()["a"] == BOTH["a"]


def test_a_patch_that_is_not_meant_for_the_target_waits_for_one_that_it_is_meant_for(fork):
    fork.start({"a": lines()}, one=("Applies-To: !=1.1", BOTH))
    fork.upstream.commit({"a": "gone for now\n"}, tag="v1.1")
    fork.upstream.commit({"a": lines(l15="back")}, tag="v1.2")
    assert fork.states("--onto", "v1.1") == {}
    assert (fork.files("1.0"), fork.files("1.1")) == (BOTH, {"a": "gone for now\n"})
    assert fork.states("--onto", "v1.2") == {"one": "clean"}
    assert (fork.files("1.0"), fork.files("1.2")) == (BOTH, {"a": lines(l5="fix", l15="back", l25="fix")})


def test_a_variant_for_the_target_becomes_the_main_edition_and_back(fork):
    fork.start({"a": lines()}, one=BOTH)
    fork.upstream.commit({"a": lines(l5="theirs")}, tag="v1.1")
    fork.run("pin", "v1.1")
    fork.run("apply", "--mend", "--dest", "mend", code=3)
    (fork.project.path / "mend/a").write_text(lines(l5="theirs, fixed", l25="fix"))
    git(fork.project.path / "mend", "add", "a")
    git(fork.project.path / "mend", "cherry-pick", "--continue")
    fork.run("export", "--from", "mend")
    stored = fork.stored()
    assert fork.states("--onto", "v1.x") == {"one": "clean"}
    assert fork.stored()["s/one.patch"] == stored["s/1.1/one.patch"]
    assert fork.stored()["s/1.0/one.patch"] == stored["s/one.patch"]
    fork.rebase("--onto", "1.0")
    assert fork.stored() == stored


def test_a_repository_without_the_pinned_commits_serves_by_its_tags(fork, tmp_path):
    fork.start({"a": lines()}, one=BOTH)
    other = Upstream(tmp_path / "other")
    other.commit({"a": lines()}, "Another history", tag="release-1.0")
    bad = other.commit({"a": lines(l5="theirs")})
    other.commit({"b": "b\n"})
    shutil.rmtree(fork.upstream.path)
    assert fork.rebase("--git", other.path, code=3)["one"]["first_bad"] == bad
    fork.resolve(BOTH)
    assert fork.states("--continue") == {"one": "clean"}


# For each of five lines, a patch's or upstream's version. Lines 14 and 15 touch.
EDITS = st.dictionaries(st.sampled_from(["l4", "l8", "l14", "l15", "l26"]), st.sampled_from(["x", "y"]), max_size=3)


@settings(max_examples=5)
@given(st.lists(EDITS.filter(bool), min_size=1, max_size=3), st.lists(st.tuples(EDITS, st.booleans()), max_size=3))
def test_whatever_upstream_does_the_older_releases_keep_their_trees(fork, tmp_path_factory, patches, history):
    folder = tmp_path_factory.mktemp("example")
    fork = type(fork)(Project(folder / "project"), Upstream(folder / "upstream"))
    ours = {}
    texts = [lines(**(ours := ours | edits)) for edits in patches]
    fork.start({"a": lines()}, **{f"p{number}": {"a": text} for number, text in enumerate(texts)})
    trees = {"1.0": fork.files()}
    for number, (edits, released) in enumerate(history, 1):
        fork.upstream.commit({"a": lines(**edits)}, tag=f"v1.{number}" if released else None)
        ran = fork.run("rebase", code=None)
        while ran.code == 3:
            ran = fork.run("rebase", "--skip", code=None)
        assert ran.code == 0, ran.err
        assert {pin: fork.files(pin) for pin in trees} == trees
        if released:
            trees[f"1.{number}"] = fork.files()


def test_pins_with_sdists_take_no_git(fork, monkeypatch):
    with Index() as index:
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        fork.run("init", "--git", fork.upstream.path, "--pypi", "demo")
        for version, text in (("1.0", lines()), ("1.1", lines(l15="moved on")), ("1.2", lines(l5="theirs"))):
            fork.upstream.commit({"a": text}, tag=f"v{version}")
            index.files[f"demo-{version}.tar.gz"] = archive({"a": text}, f"demo-{version}/")
            fork.run("pin", version)
    fork.add(one=BOTH)
    shutil.rmtree(fork.upstream.path)
    shutil.rmtree(fork.upstream.path.with_name("cache") / "git")
    assert fork.states("--onto", "v1.1") == {"one": "clean"}
    assert fork.rebase("--onto", "v1.2", code=3)["one"]["first_bad"] is None
    fork.resolve(BOTH)
    fork.rebase("--continue")
    assert fork.files("1.0") == fork.files("1.2") == BOTH


def test_a_conflict_shows_the_part_that_upstream_reverted_meanwhile(fork):
    fork.start({"a": lines()}, one={"a": lines(l5="fix", l25="fix")})
    fork.upstream.commit({"a": lines(l5="fix")}, tag="v1.1")
    fork.rebase()
    fork.upstream.commit({"a": lines(l25="theirs")}, tag="v1.2")
    one = fork.rebase(code=3)["one"]
    assert (one["state"], one["restored"]) == ("conflict", True)
    assert (fork.checkout / "a").read_text().splitlines()[4] == "fix"


@pytest.mark.parametrize("holds", [{"l25": "fix"}, {"l5": "theirs", "l25": "fix"}])
def test_a_pin_with_a_conflict_keeps_what_a_pin_added_behind_it_has_no_need_of(fork, holds):
    fork.start({"a": lines(l25="ancient")})
    fork.upstream.commit({"a": lines(**holds)}, tag="v1.1")
    fork.upstream.commit({"a": lines()}, tag="v1.2")
    fork.rebase()
    fork.add(one=BOTH)
    before, command = fork.stored(), ("rebase", "--onto", "v1.1")
    if "l5" in holds:
        fork.run(*command, code=3)
        fork.resolve(BOTH)
        command = ("rebase", "--continue")
    assert "--upstream 1.0 --mend" in fork.run(*command, code=3).err
    assert fork.stored() == before
    fork.run("apply", "--upstream", "1.0", "--mend", "--dest", "old", code=3)
    commit(fork.project.path / "old", BOTH, "one")
    fork.run("export", "--from", "old")
    fork.run(*command)
    assert fork.files("1.0") == fork.files("1.1") == fork.files("1.2") == BOTH


@pytest.mark.parametrize("needs_more", [False, True])
def test_a_pin_between_two_variants_gets_the_older_one_if_that_is_all_that_it_needs(fork, needs_more):
    fork.upstream.commit({"a": lines(l5="old", l25="absent")}, tag="v0.1")
    fork.upstream.commit({"a": lines(l5="old", l25="line 25" if needs_more else "absent")}, tag="v0.2")
    fork.start({"a": lines()}, one=BOTH)
    fork.run("pin", "v0.1")
    fork.run("apply", "--upstream", "0.1", "--mend", "--dest", "old", code=3)
    commit(fork.project.path / "old", {"a": lines(l5="old fix", l25="absent")}, "one")
    fork.run("export", "--from", "old")
    fork.run("pin", "v0.2")
    assert fork.stack.manifest.base == "1.0"
    if needs_more:
        assert "--upstream 0.2 --mend" in fork.run("apply", "--upstream", "0.2", code=3).err
    else:
        assert fork.files("0.2") == fork.files("0.1")
