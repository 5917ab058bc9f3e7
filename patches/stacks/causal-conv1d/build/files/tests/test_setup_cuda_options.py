"""Building the extension: for the architectures that are asked for, and not without nvcc."""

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


def test_arch_list_is_left_to_torch():
    flags = configure("cuda", "9.0").stdout
    assert "--use_fast_math" in flags and "arch=" not in flags


def test_default_architectures_are_kept():
    assert "arch=compute_90,code=sm_90" in configure("cuda", "").stdout


def test_no_nvcc_names_the_way_out():
    run = configure("", "")
    assert run.returncode != 0 and "CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE" in run.stderr.splitlines()[-1]
