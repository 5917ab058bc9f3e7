"""Patchstack installed outside its checkout, building the real mamba-ssm from the bundled stack."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import manual
import pytest
from environments import Venv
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


def follow(script, project, site):
    """Run a script from the docs, and answer yes. ~/train is activated, and has this environment's torch."""
    train = Venv(Path.home() / "train")
    (train.site / "torch.pth").write_text(sysconfig.get_path("platlib"))
    path = os.pathsep.join(
        map(str, [train.path / "bin", site / "bin", Path(sys.executable).parent, os.environ["PATH"]])
    )
    env = {"PATH": path, "VIRTUAL_ENV": str(train.path), "PIP_NO_DEPS": "1"}
    script = f'pip() {{ {sys.executable} -m pip --python {train.python} "$@"; }}\n{script}'
    said = run("sh", "-c", 'yes | sh -ec "$0"', script, cwd=project.path, site=site, **env)
    assert "+patchstack." in said
    assert "mamba_ssm and its Mamba-2 kernels load" in said
    assert "uses this install" in said


def test_from_a_wheel_to_a_working_mamba(source, project, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # through the sdist
    install(next(source.glob("dist/*.whl")), site)
    install_it, undo_it, *_ = manual.blocks("docs/training/install.md")
    (guard,) = manual.blocks("docs/training/doctor.md", "python")
    follow(f"{install_it}python -c '{guard}'\n{undo_it}", project, site)
    assert [path.name for path in Path.home().glob("train/lib/*/site-packages/*")] == ["torch.pth"]


def test_the_readmes_first_screen(real_sdists, project, tmp_path):
    """All but the line that runs these tests. The clone's .venv is taken as set up."""
    (project.path / "scripts").mkdir()
    (project.path / "scripts/setup").symlink_to(shutil.which("true"))
    (project.path / ".venv").symlink_to(sys.prefix)
    shutil.copy(ROOT / "scripts/patchstack", project.path / "scripts")
    shutil.copytree(ROOT / "patches", project.patches)
    follow("".join(manual.blocks("README.md")).replace("scripts/test", ""), project, tmp_path / "site")
    assert (project.path / "build/mamba-ssm-2.3.2.post1/mamba_ssm/ops/conv1d_guard.py").is_file()
