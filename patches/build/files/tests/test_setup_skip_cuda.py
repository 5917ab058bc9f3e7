"""Without the CUDA extension, a wheel of this tree builds with no torch."""

import zipfile

from helpers import ROOT
from helpers.processes import run_python
from helpers.setup_script import copy_sources, cuda_build

BUILD = """
import sys
sys.modules["torch"] = None
from setuptools import build_meta
build_meta.build_wheel("dist")
"""


def test_wheel_builds_without_torch(tmp_path):
    copy_sources(tmp_path)
    run_python(BUILD, cwd=tmp_path, MAMBA_FORCE_BUILD="TRUE", MAMBA_LOCAL_VERSION="local.1", **cuda_build(False))
    (wheel,) = (tmp_path / "dist").iterdir()
    assert wheel.name.endswith("+local.1-py3-none-any.whl")
    kernels = "mamba_ssm/ops/triton/ssd_combined.py"
    assert zipfile.ZipFile(wheel).read(kernels) == (ROOT / kernels).read_bytes()
