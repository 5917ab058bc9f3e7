"""The recipes of docs/training/install.md, run as they stand on the real stacks. test_shipping.py runs the rest."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import manual
import pytest
from environments import Venv
from support import ROOT

_, _, WHEELS, REQUIREMENTS, UV, PACK, UNPACK = manual.blocks("docs/training/install.md")


@pytest.fixture
def train(real_sdists):
    """~/train, which has this environment's packages, torch among them."""
    made = Venv(Path.home() / "train")
    (made.site / "torch.pth").write_text(sysconfig.get_path("platlib"))
    return made


def follow(script, folder, **env):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path} | env
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_guard_passes(python):
    subprocess.run([python, "-B", "-c", "import guard; guard.check()"], cwd=ROOT / "patches/hooks", check=True)


def test_requirements_txt(train, project):
    follow(WHEELS, project.path)
    follow(REQUIREMENTS, project.path, PIP_PYTHON=str(train.python), PIP_NO_INDEX="1", PIP_NO_COMPILE="0")
    assert_guard_passes(train.python)
    assert not (train.site / "torch").exists()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="uv is not installed")
def test_uv(real_sdists, project):
    # The overrides only spare this test the download of torch.
    left_out = [f"{name}; sys_platform == 'none'" for name in ("torch", "triton", "transformers", "huggingface_hub")]
    settings = f'[project]\nname = "train"\nversion = "1"\n[tool.uv]\noverride-dependencies = {left_out}\n'
    (project.path / "pyproject.toml").write_text(settings)
    follow(f"{WHEELS}{UV}rm -r .venv\nuv sync --locked", project.path, UV_PYTHON=sys.executable)
    assert_guard_passes(project.path / ".venv/bin/python")


@pytest.mark.slow
def test_a_cluster_with_no_network(train, project, tmp_path):
    for name in ("patchstack", "patches"):
        shutil.copytree(ROOT / name, project.path / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, project.path)
    follow(PACK, project.path)
    shutil.copytree(project.path / "bundle", tmp_path / "cluster/bundle")
    said = follow(UNPACK, tmp_path / "cluster", PYTHONPATH="", GIT_ALLOW_PROTOCOL="none")
    assert "uses this install" in said
    assert_guard_passes(train.python)
