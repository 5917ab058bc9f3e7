"""`series` and stack.toml as people type them, and `init` and `pin`, which write them."""

import pytest
from support import git

from patchstack.stack import store


def names(project):
    return [patch.name for patch in store.load(project.patches).patches]


def test_series_and_manifest_as_people_type_them(forked):
    expected, head = names(forked), git(forked.apply(), "rev-parse", "HEAD")
    (forked.patches / "one/series").write_bytes(
        b"\xef\xbb\xbf# c\r\n\r\n  first.patch -p1 # why\r\n\x0c\r\n./second.patch\t "
    )
    (forked.patches / "two/series").write_bytes(b"# c\rthird.patch -p0\r")
    third = forked.patches / "two/third.patch"
    third.write_bytes(third.read_bytes().replace(b" a/", b" ").replace(b" b/", b" ").replace(b"\n", b"\r\n"))
    manifest = forked.patches / "stack.toml"
    text = manifest.read_text().replace('"2.0"', '"v2.0"')
    commit = store.load(forked.patches).manifest.base_pin.commit
    manifest.write_bytes(("\ufeff# mine\n" + text.replace(commit, commit.upper())).replace("\n", "\r\n").encode())
    assert names(forked) == expected
    assert git(forked.apply(dest="again"), "rev-parse", "HEAD") == head


def test_bad_series_lines_are_named(forked):
    for text, said in [
        ("first.patch\n\nfirst.patch\n", "series:3: first.patch is listed twice"),
        ("# c\nFirst.patch\n", "series:2: there is no file First.patch"),
        ("first.patch -R\n", "series:1: cannot read '-R'"),
        ("../two/third.patch\n", "series:1: '../two/third.patch' points outside"),
        ("/etc/hostname\n", "points outside"),
        ("".join(f"{n}.patch\n" for n in range(20_001)), "the limit is 20,000"),
    ]:
        (forked.patches / "one/series").write_text(text)
        assert said in forked.run("apply", code=2).err


def test_a_patch_that_links_out_of_the_stack_is_refused(forked):
    path = forked.patches / "one/first.patch"
    path.symlink_to(path.rename(forked.path / "outside.patch"))
    assert "points outside" in forked.run("apply", code=2).err


def test_bad_manifests_are_named(forked):
    manifest = forked.patches / "stack.toml"
    good = manifest.read_text()
    for old, new, said in [
        ("format = 1", "format = 2", "Upgrade patchstack"),
        ("format = 1", "format = ", "line 1"),
        ("branch", "Branch", "unknown field `Branch`"),
        ('version = "1.0"', "version = 1.0", "$.pins[1].version"),
        ('version = "1.0"', 'version = "2.0.0"', "listed twice"),
        ('base = "2.0"', 'base = "3.0"', "`base` must name"),
        ('"two"', '"three"', "three/series is missing"),
        ('git = "', 'git = "--upload-pack=', "not a usable git URL"),
    ]:
        assert old in good
        manifest.write_text(good.replace(old, new))
        assert said in forked.run("apply", code=2).err


def test_pin_keeps_comments_and_is_idempotent(forked, upstream):
    manifest = forked.patches / "stack.toml"
    manifest.write_text("# mine\n" + manifest.read_text())
    made = upstream.commit({"c": "c"})
    git(upstream.path, "tag", "-a", "release-2.1", "-m", "annotated")
    assert forked.run("pin", "release-2.1", "--json").json == {
        "version": "2.1",
        "commit": made,
        "sha256": None,
        "new": True,
    }
    assert not forked.run("pin", "main", "--json").json["new"]
    assert manifest.read_text().startswith("# mine\n")


def test_a_commit_between_releases_is_a_snapshot_outside_the_families(forked, upstream):
    made = upstream.commit({"c": "c"})
    assert forked.run("pin", "main", "--json").json["version"] == f"2.0+git.3.g{made[:9]}"
    assert forked.run("apply", "--upstream", "main", "--json").json["base"] == made
    assert forked.run("apply", "--upstream", "v2.x", "--json").json["version"] == "2.0"


def test_a_moved_tag_is_refused(forked, upstream):
    upstream.commit({"c": "c"})
    git(upstream.path, "tag", "-f", "v2.0")
    assert "moved the tag" in forked.run("pin", "v2.0", code=2).err


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("--upload-pack=x", "not a usable"),
        ("ext::x", "remote helper"),
        ("http://me:s3cret@127.0.0.1:1/x", "credentials"),
    ],
)
def test_unsafe_urls_are_refused(project, url, said):
    error = project.run("init", f"--git={url}", code=2).err
    assert said in error
    assert "s3cret" not in error
    assert not project.patches.exists()


def test_a_ref_that_reads_as_an_option_is_refused(forked):
    assert "not a usable ref" in forked.run("pin", "--", "--output=x", code=2).err


def test_init_keeps_an_existing_stack_and_the_bundled_one_is_read_only(upstream, project):
    assert "read-only" in project.run("pin", "v1", code=2).err
    upstream.commit({"a": "a"})
    git(upstream.path, "branch", "-m", "trunk")
    project.run("init", "--git", "../upstream")
    assert store.load(project.patches).manifest.upstream.branch == "trunk"
    assert "exists already" in project.run("init", "--git", "../upstream", code=2).err
    assert "patchstack pin" in project.run("apply", code=2).err
