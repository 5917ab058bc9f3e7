"""What each release stored still opens, and what the latest promised programs still holds. Files go by its commit."""

import json
import tarfile
from pathlib import Path

import pytest
from github_fake.fixture import hub  # noqa: F401
from release import scenes
from support import Project, git, lines, snapshot

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "cfc2170.json").read_text())


@pytest.fixture(params=["4554d41", "cfc2170"])
def stored(isolated, tmp_path, request):
    with tarfile.open(HERE / f"{request.param}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Project(tmp_path / "project")


def test_every_flag_is_still_there():
    now = scenes.flags()
    assert {name: set(flags.split()) - set(now[name].split()) for name, flags in RECORDED["flags"].items()} == {
        name: set() for name in RECORDED["flags"]
    }


def assert_kept(recorded, now):
    for command, then in recorded.items():
        lost = set(then["keys"].split()) - set(now[command]["keys"].split())
        assert (now[command]["exit"], lost) == (then["exit"], set()), command


def test_exit_codes_and_json_keys(stored):
    assert {answer["exit"] for answer in RECORDED["answers"].values()} == {0, 1, 2, 3}
    assert_kept(RECORDED["answers"], scenes.answers(stored))


def test_those_of_the_commands_for_a_package_and_for_github(hub, tmp_path):  # noqa: F811
    assert all(answer["keys"] for answer in RECORDED["package_answers"].values())
    assert_kept(RECORDED["package_answers"], scenes.package_answers(tmp_path, hub))


def test_its_stack_gives_the_same_commits(stored):
    before = snapshot(stored.patches)
    made = json.loads((stored.path / "work/.git/patchstack.json").read_text())
    assert stored.run("apply", "--json").json["head"] == made["head"]
    old = stored.apply("--upstream", "1.0", dest="old")
    assert [(old / name).read_text() for name in "ab"] == [lines(l5="fix", l25="fix"), lines(l5="fix")]
    assert snapshot(stored.patches) == before


def test_its_checkout_is_exported_and_then_replaced(stored):
    assert stored.run("export", "--from", "work", "--json").json["files"] == ["s/wide.patch"]
    assert (stored.apply("--upstream", "1.0") / "edited").exists()


def test_its_waiting_rebase_goes_on(stored):
    (stored.path / "build/rebase/d").write_text(lines(l5="both again"))
    git(stored.path / "build/rebase", "add", "d")
    stored.run("rebase", "--continue")
    new = stored.apply(dest="new")
    assert [(new / name).read_text() for name in "cd"] == [lines(l5="both"), lines(l5="both again")]


def test_a_waiting_import_goes_on(isolated, tmp_path):
    with tarfile.open(HERE / "waiting-import.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    project = Project(tmp_path / "project")
    (project.path / "build/import/c").write_text(lines(l5="resolved too"))
    git(project.path / "build/import", "add", "c")
    assert project.run("import", "--continue", "--json").json["added"] == ["s/fix-a.patch", "s/fix-c.patch"]
    work = project.apply()
    assert [(work / name).read_text() for name in "abc"] == [lines(l5="resolved"), lines(), lines(l5="resolved too")]
