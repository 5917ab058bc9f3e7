"""TORCH_CUDA_ARCH_LIST chooses the architectures that the extension is compiled for."""

from helpers.processes import run_python
from helpers.setup_script import CONFIGURE, cuda_build

PRINT_FLAGS = """
print(*arguments["ext_modules"][0]["extra_compile_args"]["nvcc"])
"""


def nvcc_flags(arch_list):
    return (
        run_python(CONFIGURE + PRINT_FLAGS, TORCH_CUDA_ARCH_LIST=arch_list, **cuda_build(True)).splitlines()[-1].split()
    )


def test_arch_list_is_left_to_torch():
    flags = nvcc_flags("9.0")
    assert "--use_fast_math" in flags
    # torch ignores the variable as soon as one flag contains "arch".
    assert [flag for flag in flags if "arch" in flag or flag == "-gencode"] == []


def test_default_architectures_are_kept():
    assert {"arch=compute_80,code=sm_80", "arch=compute_90,code=sm_90"} <= set(nvcc_flags(""))
