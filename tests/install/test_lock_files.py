"""Environments that a lock file or a list of requirements governs, with the real uv and pip."""

import shutil
import subprocess

import pytest
from environments import STOCK_MAMBA, UV, Venv, wheel
from support import snapshot

pytestmark = pytest.mark.skipif(not UV, reason="uv is not installed")

EXTENSION = "selective_scan_cuda.abi3.so"
PROJECT = """\
[project]
name = "train"
version = "1"
requires-python = ">=3.10"
dependencies = [
    "{needs}",  # the model
]

[tool.uv]
no-index = true
find-links = ["../links"]
"""


def uv(env, *args):
    done = subprocess.run([UV, *args, "--offline"], cwd=env.path.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def locked(env, tmp_path):
    def make(text):
        (tmp_path / "train").mkdir()
        (tmp_path / "train/pyproject.toml").write_bytes(text.encode())
        wheel(env.links, "mamba_ssm", "1.0", STOCK_MAMBA | {EXTENSION: "ELF"})
        wheel(env.links, "model", "1", {}, ["mamba-ssm"])
        made = Venv(tmp_path / "train/.venv")
        uv(made, "sync")
        return made

    return make


def project_files(env):
    return {path: data for path, data in snapshot(env.path.parent).items() if not path.startswith(".venv")}


@pytest.mark.parametrize(
    ("needs", "line_end"), [pytest.param("Mamba_SSM==1.0", "\n", marks=pytest.mark.slow), ("model", "\r\n")]
)
def test_the_fixes_outlast_uv_run_and_uv_sync(mamba, locked, needs, line_end):
    env = locked(PROJECT.format(needs=needs).replace("\n", line_end))
    files, state = project_files(env), env.state()
    assert "sets tool.uv.sources.mamba-ssm" in mamba.install(env, "--dry-run").out
    assert project_files(env) == files

    mamba.install(env)
    for command in (["run", "--locked", "true"], ["sync", "--reinstall"]):
        uv(env, *command)
        assert (env.wraps(), env.guard(), (env.site / EXTENSION).exists()) == (False, "", True)
    assert f"# the model{line_end}".encode() in project_files(env)["pyproject.toml"]
    assert not mamba.install(env, "--json").json["changed"]

    mamba.add("fix", ("More", {"mamba_ssm/more.py": ""}))
    assert "kept" not in mamba.install(env).err
    uv(env, "sync", "--locked")
    assert env.guard("import mamba_ssm.more") == ""
    assert len(list(env.path.parent.glob("patchstack-wheels/*"))) == 2

    mamba.install(env, "--undo")
    assert (project_files(env), env.state()) == (files, state)


def test_a_fresh_clone_gets_the_fixes_and_later_edits_are_not_undone(mamba, locked):
    env = locked(PROJECT.format(needs="mamba-ssm"))
    mamba.install(env)
    with (env.path.parent / "pyproject.toml").open("a") as settings:
        settings.write("# mine\n")
    files = project_files(env)
    assert "it has changed since" in mamba.install(env, "--undo").out
    assert project_files(env) == files
    shutil.rmtree(env.path)
    uv(env, "sync", "--locked", "--python", env.python.name)
    assert (env.wraps(), env.guard()) == (False, "")


def test_a_project_that_cannot_be_locked_is_left_as_it_was(mamba, locked):
    env = locked(PROJECT.format(needs="mamba-ssm"))
    (env.path.parent / "pyproject.toml").write_text(PROJECT.format(needs="absent"))
    files, state = project_files(env), env.state()
    assert "`uv lock` fails" in mamba.install(env, code=2).err
    assert (project_files(env), env.state()) == (files, state)


def test_uv_is_not_led_to_replace_a_foundation(demo, env, locked):
    wheel(env.links, "base", "2", {})
    train = locked(PROJECT.format(needs="mamba-ssm"))
    train.add("base", "1.5", {})
    assert "uv would put base==2 in place of 1.5" in demo.install(train, "--upstream", "1.0", code=2).err


@pytest.mark.slow
def test_build_all_replays_pip_freeze(mamba, env, tmp_path):
    mamba.install(env)
    (frozen := tmp_path / "frozen.txt").write_text(env.pip("freeze", "--exclude", "base"))
    built = mamba.run("build", "--all", "--out", "my wheels", "--json").json
    replayed, hashed = Venv(tmp_path / "replayed"), Venv(tmp_path / "hashed")
    replayed.pip("install", "--find-links", mamba.path / "my wheels", "-r", frozen)
    hashed.pip("install", "--require-hashes", "-r", built["requirements"])
    for other in (replayed, hashed):
        assert (other.wraps(), other.guard()) == (False, "")
    assert hashed.pip("freeze") == frozen.read_text()


def test_build_all_gives_requirements_with_hashes(mamba, env):
    built = mamba.run("build", "--all", "--out", "my wheels", "--json").json
    env.uv_pip("install", "--no-index", "--require-hashes", "-r", built["requirements"])
    assert (env.wraps(), env.guard()) == (False, "")
    (mamba.path / "requirements.txt").write_text("mine\n")
    assert "not patchstack's to overwrite" in mamba.run("build", "--all", "--out", ".", code=2).err


@pytest.mark.slow
def test_build_all_for_an_environment_takes_its_release_and_what_it_lacks(demo, env):
    wheel(env.links, "helper", "1", {})
    built = demo.run("build", "--all", "--python", env.path).out
    assert [line.rpartition("/")[2].split("+")[0][:8] for line in built.splitlines()] == ["demo-2.0", "helper-1"]
