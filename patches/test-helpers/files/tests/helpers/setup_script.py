"""Running setup.py without a compiler."""

import shutil
from importlib.metadata import Distribution

from packaging.requirements import Requirement

from helpers import ROOT
from helpers.processes import run_python


def copy_sources(folder):
    shutil.copytree(ROOT / "mamba_ssm", folder / "mamba_ssm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["setup.py", "pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, folder)


def requirements(folder):
    """What pip reads from a wheel of this tree."""
    copy_sources(folder)
    run_python('import runpy; runpy.run_path("setup.py")', "-q", "egg_info", cwd=folder, **cuda_build(False))
    return [Requirement(line) for line in Distribution.at(folder / "mamba_ssm.egg-info").requires]


def cuda_build(wanted):
    """The variables by which setup.py is told, in every version, whether to compile the extension."""
    return {"MAMBA_KEEP_CUDA_BUILD": str(wanted).upper(), "MAMBA_SKIP_CUDA_BUILD": str(not wanted).upper()}


# Runs setup.py as on a machine with CUDA 12.8 and a matching torch, up to the call of setup()
CONFIGURE = """
import runpy, sys
from unittest import mock
import setuptools

torch = mock.Mock(__version__="2.8.0", version=mock.Mock(hip=None, cuda="12.8"))
sys.modules.update({"torch": torch, "torch.utils.cpp_extension": mock.Mock(CUDA_HOME="cuda", CUDAExtension=dict)})
with mock.patch("setuptools.setup") as setup:
    with mock.patch("subprocess.check_output", return_value="Cuda compilation tools, release 12.8, V12.8.61"):
        runpy.run_path("setup.py")
arguments = setup.call_args.kwargs
"""
