"""CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE builds this tree's Python files, with no torch and no network."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

BUILD = """
import sys, urllib.request
sys.modules["torch"] = None
urllib.request.urlretrieve = lambda url, *args: sys.exit(f"tried to download {url}")
from setuptools import build_meta
build_meta.build_wheel("dist")
"""


def test_wheel_builds_without_torch(tmp_path):
    shutil.copytree(ROOT / "causal_conv1d", tmp_path / "causal_conv1d", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["setup.py", "pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, tmp_path)
    env = dict(os.environ, CAUSAL_CONV1D_SKIP_CUDA_BUILD="TRUE", CAUSAL_CONV1D_FORCE_BUILD="FALSE")

    build = subprocess.run([sys.executable, "-c", BUILD], cwd=tmp_path, env=env, capture_output=True, text=True)

    assert build.returncode == 0, build.stderr
    (wheel,) = (tmp_path / "dist").iterdir()
    assert wheel.name.endswith("-py3-none-any.whl")
    for module in (ROOT / "causal_conv1d").rglob("*.py"):
        assert zipfile.ZipFile(wheel).read(module.relative_to(ROOT).as_posix()) == module.read_bytes()
