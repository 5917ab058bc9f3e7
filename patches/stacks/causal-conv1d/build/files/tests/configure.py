"""Runs setup.py up to the call of setup(), with no compiler."""

import os
import subprocess
import sys
from pathlib import Path

# Runs setup.py with a stand-in for torch and nvcc, and prints nvcc's flags. The argument is CUDA_HOME.
NVCC_FLAGS = """
import runpy, sys
from unittest import mock
import setuptools

torch = mock.Mock(__version__="2.8.0", version=mock.Mock(hip=None, cuda="12.8"))
cpp_extension = mock.Mock(CUDA_HOME=sys.argv[1] or None, CUDAExtension=dict)
sys.modules.update({"torch": torch, "torch.utils.cpp_extension": cpp_extension})
with mock.patch("setuptools.setup") as setup:
    with mock.patch("subprocess.check_output", return_value="Cuda compilation tools, release 12.8, V12.8.61"):
        runpy.run_path("setup.py")
print(*setup.call_args.kwargs["ext_modules"][0]["extra_compile_args"]["nvcc"])
"""


def configure(cuda_home, arch_list):
    env = dict(os.environ, CAUSAL_CONV1D_SKIP_CUDA_BUILD="FALSE", TORCH_CUDA_ARCH_LIST=arch_list)
    command = [sys.executable, "-c", NVCC_FLAGS, cuda_home]
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True)
