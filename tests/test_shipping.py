"""Patchstack installed outside its checkout, building the real mamba-ssm from the bundled stack."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, commit, git


def run(*command, cwd, site=None, code=0, **env):
    env = os.environ | env | ({"PYTHONPATH": str(site)} if site else {})
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def install(what, site):
    options = ["-q", "--no-deps", "--no-index", "--no-compile", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, what, cwd=site.parent)


@pytest.fixture
def source(real_sdists, tmp_path):
    folder = tmp_path / "source"
    for name in ("patchstack", "patches"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git(folder, "init", "-q")
    commit(folder, {})
    return folder


def test_from_a_git_url(source, project, tmp_path):
    site = tmp_path / "site"
    install(f"git+{source.as_uri()}", site)
    command, where = site / "bin/patchstack", {"cwd": project.path, "site": site}
    assert "on 2.3.2.post1 (sdist)" in run(command, "apply", "--upstream", "v2.3.x", **where)
    assert str(site / "patchstack/patches") in next(project.path.glob("build/*/.git/patchstack.json")).read_text()
    assert run(command, "--version", **where).startswith("patchstack 0.")
    asking = {"_PATCHSTACK_COMPLETE": "complete_bash", "COMP_WORDS": "patchstack ap", "COMP_CWORD": "1"}
    assert run(command, **where, **asking).split() == ["apply"]


def test_from_a_wheel_to_a_working_mamba(source, project, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # through the sdist
    install(next(source.glob("dist/*.whl")), site)
    command, where = site / "bin/patchstack", {"cwd": project.path, "site": site}
    wheel = run(command, "build", "--upstream", "v2.x", **where).strip()
    assert "+patchstack." in wheel
    install(wheel, site)
    checks = run(command, "doctor", **where)
    assert "mamba_ssm and its Mamba-2 kernels load" in checks
    assert "uses this install" in checks
