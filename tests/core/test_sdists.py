import hashlib
import shutil
import tarfile

import pytest
from package_index import archive
from support import git, lines, tree_id

from patchstack import limits

NAME = "demo-1.0.tar.gz"


@pytest.fixture
def pinned(upstream, project, index, tmp_path):
    """A stack on a published release, with a cold cache. Its setup.py would leave a trace if it ran."""
    files = {"a.txt": lines(), "setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')\n"}
    upstream.commit(files, tag="v1.0")
    index.files[NAME] = archive(files)
    project.run("init", "--git", upstream.path, "--pypi", "demo")
    assert project.run("pin", "v1.0", "--json").json["sha256"] == hashlib.sha256(index.files[NAME]).hexdigest()
    project.add("s", ("Fix", {"a.txt": lines(l3="fix")}))
    shutil.rmtree(tmp_path / "cache")
    return project


def cached(tmp_path):
    return list((tmp_path / "cache/sdists").iterdir())


def test_the_sdist_is_downloaded_once_and_never_run(pinned, index, tmp_path):
    first = pinned.run("apply", "--json").json
    index.requests.clear()
    again = pinned.run("apply", "--json", "--dest", "again").json
    assert (first["source"], first["head"], index.requests) == ("sdist", again["head"], [])
    assert not (tmp_path / "ran").exists()


def test_git_gives_the_same_tree_on_the_pinned_commit(pinned, upstream):
    work = pinned.apply("--source", "git", dest="from-git")
    assert git(work, "rev-parse", "upstream") == git(upstream.path, "rev-parse", "v1.0")
    assert tree_id(work) == tree_id(pinned.apply())


def test_a_wrong_checksum_keeps_nothing(pinned, index, tmp_path):
    index.files[NAME] = archive({"a.txt": "other"})
    assert "wrong checksum" in pinned.run("apply", code=2).err
    assert cached(tmp_path) == []
    assert not (pinned.path / "build").exists()


def test_a_cut_off_download_keeps_nothing_and_the_next_works(pinned, index, tmp_path):
    index.cut_after = 50
    assert "cannot download" in pinned.run("apply", code=2).err
    assert cached(tmp_path) == []
    index.cut_after = None
    pinned.run("apply")


def test_a_damaged_cache_is_downloaded_again(pinned, index, tmp_path):
    pinned.run("apply")
    cached(tmp_path)[0].write_bytes(b"damaged")
    pinned.run("apply")
    assert cached(tmp_path)[0].read_bytes() == index.files[NAME]


def test_no_network_is_said_without_the_password(pinned, index, monkeypatch):
    index.__exit__()
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//me:s3cret@"))
    error = pinned.run("apply", code=2).err
    assert "there is no connection" in error
    assert "s3cret" not in error


def member(name, kind=tarfile.REGTYPE, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def test_unsafe_archives_are_refused(pinned, index):
    manifest = pinned.patches / "stack.toml"
    for extra, said in [
        ([member("demo-1.0/../../out")], "outside the tree"),
        ([member("/out")], "outside the tree"),
        ([member("demo-1.0/.git/config")], "into .git"),
        ([member("demo-1.0/l", tarfile.SYMTYPE, "../out")], "outside the tree"),
        ([member("demo-1.0/l", tarfile.LNKTYPE, "../out")], "outside the tree"),
        ([member("demo-1.0/l", tarfile.SYMTYPE, "d"), member("demo-1.0/l/x/y")], "behind a link"),
        ([member("demo-1.0/pipe", tarfile.FIFOTYPE)], "is not a file"),
    ]:
        old = hashlib.sha256(index.files[NAME]).hexdigest()
        index.files[NAME] = archive({"a.txt": lines()}, extra=extra)
        manifest.write_text(manifest.read_text().replace(old, hashlib.sha256(index.files[NAME]).hexdigest()))
        assert said in pinned.run("apply", code=2).err


@pytest.mark.parametrize("limit", ["DOWNLOAD_BYTES", "UNPACKED_BYTES", "ARCHIVE_MEMBERS"])
def test_limits(pinned, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    assert "passes the limit" in pinned.run("apply", code=2).err
