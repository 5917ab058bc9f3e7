"""Releases by their tags, sdists and tarballs; upstream's branch; dropping a pin."""

import io
import lzma
import shutil
import tarfile
import zlib

import pytest
from package_index import archive
from support import ROOT, git, lines, snapshot, tree_id

from patchstack.engine.replay import replaying
from patchstack.stack import store, versions


@pytest.mark.parametrize(
    "tags",
    [
        "3.2a 3.3-rc 3.3 3.3a 3.3b 3.4",
        "OpenSSL_1_0_2z OpenSSL_1_0_2za OpenSSL_1_1_1-pre9 OpenSSL_1_1_1 OpenSSL_1_1_1w",
        "OpenSSL_1_1_1w openssl-3.0.0-alpha1 openssl-3.0.0",
        "V_9_6 V_9_6_P1 V_9_6_P2 V_9_9_P1 V_10_0_P1",
        "2023c 2024a 2024b",
        "release-2023-12 release-2023-12-31 release-2024-01 release-2024-01-05 release-2024-10-01",
        "RELEASE.2024-01-16T16-07-38Z RELEASE.2024-01-16T18-00-00Z RELEASE.2024-02-01T01-00-00Z",
        "libssh2-1.9.0 libssh2-1.10.0 libssh2-1.11.0",
        "REL9_6_1 REL_10_BETA1 REL_10_0 REL_15_2",
        "v1.0a1 v1.0b2 v1.0rc1 v1.0 v1.0.post1 v1.0.1",
        "jq-1.6 jq-1.7rc1 jq-1.7 jq-1.7.1",
        "v4.1.9.Final v4.1.10.Final",
    ],
)
def test_tags_are_ordered_as_their_projects_mean_them(tags):
    orders = [versions.order(versions.from_tag(tag)) for tag in tags.split()]
    assert orders == sorted(set(orders))


@pytest.mark.parametrize(
    ("tag", "version"),
    [
        ("OpenSSL_1_1_1w", "1.1.1w"),
        ("V_9_6_P1", "9.6p1"),
        ("pcre2-10.42", "10.42"),
        ("go1.21", "1.21"),
        ("nightly", None),
    ],
)
def test_the_version_in_a_tag(tag, version):
    assert versions.from_tag(tag) == version


def test_a_project_on_pypi_keeps_pythons_meaning():
    assert versions.from_tag("v1.0b", on_pypi=True) == "1.0b0"


def test_a_letter_release_is_known_by_its_tag_its_version_and_its_range(upstream, project):
    for tag in ("tmux-3.3", "tmux-3.3a"):
        upstream.commit({"release": tag, "a": lines()}, tag=tag)
    project.start(upstream, "tmux-3.3a", "3.3").add("s", ("Fix\n\nApplies-To: >=3.3a", {"a": lines(l1="fix")}))
    for spec, version, patches in [(None, "3.3a", 1), ("tmux-3.3", "3.3", 0), ("3.3A", "3.3a", 1), ("3.x", "3.3a", 1)]:
        applied = project.run("apply", "--json", *(["--upstream", spec] if spec else [])).json
        assert (applied["version"], len(applied["patches"])) == (version, patches)


def test_as_names_a_tag_that_holds_no_version_or_anothers(upstream, project):
    for tag in ("curl-8_4_0", "tiny-curl-8_4_0", "spring"):
        upstream.commit({"release": tag}, tag=tag)
    project.start(upstream, "curl-8_4_0")
    assert "--as VERSION" in project.run("pin", "tiny-curl-8_4_0", code=2).err
    assert "is not a version" in project.run("pin", "spring", "--as", "../x", code=2).err
    assert project.run("pin", "spring", "--as", "9", "--json").json["version"] == "9"
    assert project.run("pin", "spring", "--json").json["new"] is False
    assert "pinned already, as 9" in project.run("pin", "spring", "--as", "10", code=2).err
    assert (project.apply("--upstream", "spring") / "release").read_text() == "spring"
    with replaying(store.load(project.patches)) as replay:
        assert list(replay.sources.releases().values()) == ["curl-8_4_0", "spring"]


def test_a_branch_is_not_taken_for_the_release_in_its_name(upstream, project):
    upstream.commit({"a": ""}, tag="release-2.0")
    project.start(upstream, "release-2.0")
    manifest = project.patches / "stack.toml"
    manifest.write_text(manifest.read_text().replace('tag = "release-2.0"', ""))
    git(upstream.path, "branch", "stable-2.0", head := upstream.commit({"a": "later"}))
    assert project.run("apply", "--upstream", "release-2.0", "--json").json["version"] == "2.0"
    assert "no pin matches" in project.run("apply", "--upstream", "stable-2.0", code=2).err
    assert project.run("rebase", "--onto", "stable-2.0", "--json").json["commit"] == head


def test_tarballs_are_enough_where_upstreams_repository_cannot_be_reached(project, tmp_path):
    taken = lines(l3="taken")
    releases = {"1": (lines(), lines()), "2": (taken, lines()), "3": (taken, lines(l3="theirs"))}
    for version, (a, b) in releases.items():
        (project.path / f"x-{version}.tar.gz").write_bytes(archive({"a": a, "b": b}))
    project.run("init", "--git", tmp_path / "nowhere", "--branch", "main")
    project.run("pin", "x-1.tar.gz")
    project.add("s", ("Taken", {"a": lines(l3="taken")}), ("Mine", {"b": lines(l3="mine")}))
    for version, code, states in (("2", 0, ["landed", "clean"]), ("3", 3, ["conflict"])):
        project.run("pin", f"x-{version}.tar.gz")
        patches = project.run("rebase", "--onto", version, "--json", code=code).json["patches"]
        assert [patch["state"] for patch in patches][-len(states) :] == states


def test_a_release_without_a_tag_stands_on_its_sdist(upstream, project, index):
    upstream.commit({"a": lines()})
    index.files["demo-1.0.tar.gz"] = archive({"a": lines()})
    project.run("init", "--git", upstream.path, "--pypi", "demo")
    assert project.run("pin", "1.0", "--json").json["commit"] is None
    project.add("s", ("Fix", {"a": lines(l3="fix")}))
    assert "no tag for it" in project.run("apply", "--source", "git", code=2).err
    upstream.commit({"a": lines(l20="later")})
    assert project.run("status", "--json", "--offline").json["patches"][0]["pins"] == {"1.0": "applies"}
    assert project.run("rebase", "--json").json["onto"].startswith("1.0+git.")
    assert (project.apply("--upstream", "1.0") / "a").read_text() == lines(l3="fix")


def test_a_tarball_is_pinned_by_its_content_and_travels_with_the_project(upstream, project, index, tmp_path):
    upstream.commit({"a": lines()}, tag="v1.0")
    upstream.commit({"a": lines(l20="new")}, tag="v1.1")
    index.files["demo-1.1.tar.gz"] = archive({"a": lines(l20="new"), "configure": "generated"})
    tarball = project.path / "demo_1.0.orig.tar.xz"
    tarball.write_bytes(lzma.compress(zlib.decompress(archive({"a": lines()}), 31)))
    project.start(upstream, tarball.name).add("s", ("Fix", {"a": lines(l3="fix")}))
    pinned = project.run("pin", "v1.1", "--tarball", index.url.replace("simple/", "demo-1.1.tar.gz"), "--json").json
    assert pinned["commit"] == git(upstream.path, "rev-parse", "v1.1")
    project.run("rebase", "--onto", "1.1")
    assert (project.apply() / "configure").read_text() == "generated"

    shutil.rmtree(tmp_path / "cache")
    project.path = project.path.rename(tmp_path / "moved")
    assert project.run("apply", "--upstream", "1.0", "--json").json["source"] == "tarball"
    shutil.rmtree(tmp_path / "cache")
    (project.path / tarball.name).write_bytes(archive({"a": "other"}))
    assert "wrong checksum" in project.run("apply", "--upstream", "1.0", code=2).err
    assert "not to this tarball" in project.run("pin", tarball.name, code=2).err


def test_what_is_no_tarball_is_not_pinned(upstream, project):
    upstream.commit({"a": ""})
    project.start(upstream)
    before = snapshot(project.patches)
    (project.path / "page-1.0.tar.gz").write_text("<html>")
    with tarfile.open(project.path / "latest.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("top/a"), io.BytesIO())
    assert "not a readable archive" in project.run("pin", "page-1.0.tar.gz", code=2).err
    assert "no version in the name" in project.run("pin", "latest.tar", code=2).err
    assert "there is no tarball" in project.run("pin", "absent-1.0.tar.gz", code=2).err
    assert snapshot(project.patches) == before


def test_main_is_upstreams_branch_as_it_is_now(forked, upstream):
    before = snapshot(forked.patches)
    assert forked.run("apply", "--upstream", "main", "--json").json["version"] == "2.0"
    git(upstream.path, "tag", "v2.1", upstream.commit({"on a branch": ""}))
    git(upstream.path, "reset", "--hard", "v2.0")
    for text in ("monday", "tuesday"):
        head = upstream.commit({"news": text})
        work = forked.apply("--upstream", "main")
        assert [(work / name).read_text() for name in ("news", "b.txt")] == [text, lines(l5="second")]
    assert tree_id(forked.apply("--upstream", head, dest="again")) == tree_id(work)
    assert snapshot(forked.patches) == before


def trees(project):
    stack = store.load(project.patches)
    with replaying(stack) as replay:
        return {pin.version: replay.apply(pin).tree for pin in stack.manifest.pins}


def test_unpin_hands_variants_down_and_drops_what_no_pin_needs(upstream, project):
    upstream.commit({"a": lines(l15="old"), "b": lines(), "c": lines()}, tag="v1")
    upstream.commit({"a": lines()}, tag="v2")
    project.start(upstream, "v2", "v1").add(
        "s",
        ("Partly", {"a": lines(l3="one", l27="two")}),
        ("Taken", {"b": lines(l3="taken")}),
        ("User\n\nDepends-On: taken, partly", {"c": lines(l3="user")}),
    )
    upstream.commit({"a": lines(l3="one"), "b": lines(l3="taken")}, tag="v3")
    project.run("rebase", "--onto", "v3")
    expected = trees(project)
    assert "is the base" in project.run("unpin", "3", code=2).err

    assert project.run("unpin", "v2", "--json").json["removed"] == []
    del expected["2"]
    assert trees(project) == expected
    assert sorted(snapshot(project.patches / "s")) == [
        "1/partly.patch",
        "1/taken.patch",
        "partly.patch",
        "series",
        "user.patch",
    ]

    assert "removed s/taken.patch" in project.run("unpin", "1").out
    assert trees(project) == {"3": expected["3"]}
    assert "Depends-On: partly\n" in (project.patches / "s/user.patch").read_text()
    project.run("apply", "--series", "s")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.2.4", "2.2.6.post3", "2.3.1"])
def test_unpin_on_the_real_stack(project, real_sdists, version):
    shutil.copytree(ROOT / "patches", project.patches)
    expected = trees(project)
    project.run("unpin", version)
    del expected[version]
    assert trees(project) == expected
    assert not list(project.patches.glob(f"*/{version}"))
