"""The recipes of docs/training/install.md, run as they stand on the real stacks. test_shipping.py runs the rest."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import manual
import pytest
from environments import GUARD, Venv
from support import ROOT

PAGE = "docs/training/install.md"
_, _, UV, WHEELS, PACK, UNPACK = manual.blocks(PAGE)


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
    subprocess.run([python, "-B", "-c", GUARD], check=True)


@pytest.mark.slow
def test_requirements_txt_and_the_dockerfile(train, project):
    settings = {"PIP_PYTHON": str(train.python), "PIP_NO_INDEX": "1", "PIP_NO_COMPILE": "0"}
    follow(WHEELS, project.path, **settings)
    assert_guard_passes(train.python)
    assert not (train.site / "torch").exists()

    train.pip("uninstall", "--yes", "mamba-ssm", "patchstack-guard")
    lines = re.findall(r"(?m)^RUN (.*\n)", manual.block(PAGE, "RUN", "dockerfile"))
    follow("".join([f'python() {{ {train.python} "$@"; }}\n', *lines]), project.path, **settings)


@pytest.mark.slow
def test_uv(real_sdists, project):
    # The overrides only spare this test the download of torch.
    left_out = [f"{name}; sys_platform == 'none'" for name in ("torch", "triton", "transformers", "huggingface_hub")]
    settings = f'[project]\nname = "train"\nversion = "1"\n[tool.uv]\noverride-dependencies = {left_out}\n'
    (project.path / "pyproject.toml").write_text(settings)
    follow("uv sync", project.path, UV_PYTHON=sys.executable)
    (next(project.path.glob(".venv/lib/*/site-packages")) / "torch.pth").write_text(sysconfig.get_path("platlib"))
    follow(f"{UV}rm -r .venv\nuv sync --locked", project.path, UV_PYTHON=sys.executable)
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
