"""What is exported from a checkout of the base reaches the variants too."""

import pytest
from support import amend, commit, git, lines


@pytest.fixture
def varied(fork):
    """1.1 took the first hunk of both patches, so both have a variant for 1.0."""
    fork.start(
        {"a": lines(), "b": lines()}, one={"a": lines(l5="one", l25="one")}, two={"b": lines(l5="two", l25="two")}
    )
    fork.upstream.commit({"a": lines(l5="one"), "b": lines(l5="two")}, tag="v1.1")
    fork.rebase()
    fork.work = fork.project.apply()
    return fork


def export(fork, *args, code=0):
    return fork.run("export", "--from", fork.work, *args, code=code)


def test_an_edit_and_a_new_message(varied):
    amend(varied.work, {"b": lines(l5="two", l25="better")})
    git(varied.work, "commit", "-q", "--amend", "-m", "Better two")
    export(varied)
    assert varied.files("1.0")["b"] == varied.files("1.1")["b"] == lines(l5="two", l25="better")
    assert {one.meta.subject for one in varied.stack.by_name["s/two.patch"].variants} == {"Better two"}


@pytest.mark.parametrize("as_new_commit", [False, True])
def test_a_squash(varied, as_new_commit):
    before = varied.files("1.0")
    if as_new_commit:
        git(varied.work, "reset", "--soft", "upstream")
        commit(varied.work, {}, "Both", GIT_AUTHOR_DATE="2026-02-02T00:00:00Z")
    else:
        git(varied.work, "rebase", "-i", "upstream", GIT_SEQUENCE_EDITOR="sed -i 2s/pick/fixup/")
    export(varied)
    assert len(varied.stack.patches) == 1
    assert varied.files("1.0") == before


def test_a_dropped_patch_leaves_every_pin(varied):
    git(varied.work, "reset", "--hard", "HEAD~")
    amend(varied.work, {"a": lines(l5="one", l25="better")})
    export(varied)
    assert varied.files("1.0") == {"a": lines(l5="one", l25="better"), "b": lines()}


def test_an_edit_that_does_not_fit_a_variant_names_the_pin(fork):
    fork.start({"a": lines()}, one={"a": lines(l5="one")})
    fork.upstream.commit({"a": lines(l5="theirs")}, tag="v1.1")
    fork.rebase(code=3)
    fork.resolve({"a": lines(l5="theirs and one")})
    fork.rebase("--continue")
    fork.work, stored = fork.project.apply(), fork.stored()
    amend(fork.work, {"a": lines(l5="theirs and better")})
    assert "cannot reach 1.0" in export(fork, code=3).err
    assert fork.stored() == stored
    assert "s/one.patch is as it was for 1.0" in export(fork, "--skip-pin", "1.0").err
    assert [fork.files(pin)["a"] for pin in fork.pins] == [lines(l5="one"), lines(l5="theirs and better")]


def test_a_squash_into_a_patch_that_an_older_pin_does_not_get(fork):
    fork.upstream.commit({"a": lines(), "b": lines()}, tag="v0.9")
    fork.start({"c": "c\n"}, one=("Applies-To: >=1", {"a": lines(l5="one")}), two={"b": lines(l5="two")})
    fork.run("pin", "v0.9")
    fork.work = fork.project.apply()
    git(fork.work, "rebase", "-i", "upstream", GIT_SEQUENCE_EDITOR="sed -i 2s/pick/fixup/")
    assert "cannot reach 0.9" in export(fork, code=3).err


def test_a_variants_own_trailers_count(varied):
    varied.project.add("other", ("Needed\n", {"c": "c\n"}))
    path = varied.project.patches / "s/1.0/one.patch"
    text = path.read_text()
    path.write_text(text.replace("\n---\n", "\nDepends-On: other\n---\n"))
    assert (varied.project.apply("--upstream", "1.0", "--series", "s", dest="old") / "c").exists()
    assert not (varied.project.apply("--series", "s", dest="new") / "c").exists()
    path.write_text(text.replace("\n---\n", "\nApplies-To: <1\n---\n"))
    assert varied.files("1.0")["a"] == lines()


def test_an_order_that_the_series_cannot_store_is_refused(varied):
    varied.project.add("other", ("Last\n", {"c": "c\n"}))
    varied.work = varied.project.apply()
    git(varied.work, "rebase", "-i", "upstream", GIT_SEQUENCE_EDITOR="sed -i '1{h;d};3G'")
    assert "patchstack move s/one.patch --after other/last.patch" in export(varied, code=2).err


@pytest.fixture
def taken_for_a_while(fork):
    """Of three pins, only 0.9 has the patch's first hunk. The patch has no variant."""
    fork.upstream.commit({"a": lines()}, tag="v0.8")
    fork.upstream.commit({"a": lines(l5="one")}, tag="v0.9")
    fork.start({"a": lines()}, one={"a": lines(l5="one", l25="one")})
    for tag in ("v0.8", "v0.9"):
        fork.run("pin", tag)
    fork.work = fork.project.apply("--upstream", "0.9")
    return fork


def test_a_new_variant_does_not_take_from_the_older_pins_what_its_own_has(taken_for_a_while):
    fork = taken_for_a_while
    amend(fork.work, {"a": lines(l5="one", l25="better")})
    export(fork)
    assert fork.files("0.8")["a"] == fork.files("0.9")["a"] == lines(l5="one", l25="better")


def test_a_new_commit_stays_whole_on_its_pin_where_the_base_has_part_of_it(varied):
    varied.upstream.commit({"c": "c\n"}, tag="v1.2")
    varied.rebase()
    varied.work = varied.project.apply("--upstream", "1.0", dest="old")
    commit(varied.work, {"c": "c\n", "d": "d\n"}, "New")
    export(varied)
    assert varied.files("1.0").keys() == set("abcd")


@pytest.mark.parametrize(
    ("part", "less"),
    [
        pytest.param({"a": lines(l5="one")}, {}, id="a changed line"),
        pytest.param({"a": lines(l5="line 5\nfirst\nsecond")}, {"a": lines(l5="line 5\nfirst")}, id="half a run"),
        pytest.param({"new": "new\n"}, {}, id="a new file"),
        pytest.param({"a": b"\0binary"}, {}, id="a binary file"),
    ],
)
def test_what_is_taken_out_of_a_patch_stays_where_it_is_upstreams_own(fork, part, less):
    """Upstream took a part of the patch in 1.1. In 1.2 it reverted that, and took another."""
    fork.start({"a": lines(), "b": lines()}, one=part | {"b": lines(l5="one", l25="one")})
    for files, tag in ((part, "v1.1"), ({"a": lines(), "new": None, "b": lines(l25="one")}, "v1.2")):
        fork.upstream.commit(files, tag=tag)
        fork.rebase()
    fork.work, own = fork.project.apply(), fork.files("1.1")
    amend(fork.work, {"a": lines(), "new": None} | less)
    export(fork)
    assert fork.files("1.1") == own
    assert fork.files("1.0") == fork.files("1.2") == {"a": lines(), "b": lines(l5="one", l25="one")} | less


def test_an_edit_does_not_pass_over_a_variant_that_conflicts(fork):
    """The variant would be mended later, and would then lack the edit."""
    fork.start({"a": lines(), "b": lines()}, two={"a": lines(l5="two")})
    fork.upstream.commit({"a": lines(l6="theirs")}, tag="v1.1")
    fork.rebase(code=3)
    fork.resolve({"a": lines(l6="theirs", l25="two")})
    fork.rebase("--continue")
    fork.work = fork.project.apply()
    git(fork.work, "reset", "--hard", "upstream")
    commit(fork.work, {"a": lines(l4="one", l6="theirs")}, "one", GIT_AUTHOR_DATE="2026-02-02T00:00:00Z")
    commit(fork.work, {"a": lines(l4="one", l6="theirs", l25="two")}, "two")
    assert "conflicts with 1.0" in export(fork).err
    stored = fork.stored()
    amend(fork.work, {"b": lines(l5="more")})
    assert "cannot reach 1.0" in export(fork, code=3).err
    assert fork.stored() == stored


@pytest.mark.parametrize("oldest", ["theirs", "older"])
def test_a_resolution_does_not_take_from_the_older_pins_what_its_own_has(fork, oldest):
    """The patch's second hunk conflicts with both old pins. Only 0.9 has its first."""
    fork.upstream.commit({"a": lines(l25=oldest)}, tag="v0.8")
    fork.upstream.commit({"a": lines(l5="one", l25="theirs")}, tag="v0.9")
    fork.start({"a": lines()}, one={"a": lines(l5="one", l25="one")})
    for tag in ("v0.8", "v0.9"):
        fork.run("pin", tag)

    def mended(pin):
        fork.run("apply", "--upstream", pin, "--mend", "--dest", pin, code=3)
        commit(fork.project.path / pin, {"a": lines(l5="one", l25="mended")}, "one")
        return fork.project.path / pin

    fork.work = mended("0.9")
    if oldest == "older":
        assert "cannot reach 0.8" in export(fork, code=3).err
        fork.run("export", "--from", mended("0.8"))
    export(fork)
    assert fork.files("0.8")["a"] == fork.files("0.9")["a"] == lines(l5="one", l25="mended")
