"""A file system that really fills up, at one point of a command after another."""

import itertools
import os
import shutil
import subprocess
import tempfile

import pytest
from support import Project, amend, git, lines, snapshot, tree_id

PAGE = 4096


@pytest.fixture
def disk(forked, tmp_path, monkeypatch):
    """A small tmpfs that holds the project, the cache and the temporary folder."""
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    (folder / "tmp").mkdir()
    monkeypatch.setenv("PATCHSTACK_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "tmp"))
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("command", ["apply --dest old", "export --from work", "rebase --onto v3.0"])
def test_all_stays_whole_and_the_next_run_works(forked, upstream, disk, tmp_path, command, step):
    project = Project(disk / "project")
    shutil.copytree(forked.patches, project.patches)
    amend(project.apply(), {"big": lines(5000)})
    project.apply("--upstream", "1.0", dest="old")
    upstream.commit({"a.txt": lines(l25="new")}, tag="v3.0")
    shutil.copytree(project.path, tmp_path / "start")

    def state():
        checkouts = [project.path / name for name in ("work", "old")]
        return snapshot(project.patches), [(tree_id(one), git(one, "status", "--porcelain")) for one in checkouts]

    before = state()
    project.run(*command.split())
    after = state()
    assert after != before

    for pages in itertools.count(0, step):
        for folder in (project.path, disk / "cache"):
            shutil.rmtree(folder)
        shutil.copytree(tmp_path / "start", project.path)
        (disk / "ballast").write_bytes(bytes(os.statvfs(disk).f_bavail * PAGE - pages * PAGE))
        ran = project.run(*command.split(), code=None)
        (disk / "ballast").unlink()
        assert state() in (before, after)
        if ran.code == 0:
            break
        assert ran.code == 2
        assert "Free some space" in ran.err, ran.err
        project.run(*command.split())
        assert state() == after
    assert pages > step
    assert state() == after
