"""Do torch, Triton, the two packages and their compiled extensions load?"""

from __future__ import annotations

import importlib.metadata
import os
import re
import sys

from doctor_checks.protocol import PYTHON, Answer, brief, cure, load_error, patched, pip, present


def check_torch() -> Answer:
    if error := load_error("torch"):
        return "fail", error, show_error("torch") if present("torch") else pip("install", "torch")
    import torch

    if not torch.cuda.is_available():
        return "warn", f"{torch.__version__} sees no GPU, which the kernels need", ""
    return "ok", f"{torch.__version__} on {torch.cuda.get_device_name()}", ""


def check_triton() -> Answer:
    pinned = re.search(r"(?m)^triton ?\(?==([\w.]+)", "\n".join(_requirements("torch")))
    fix = pip("install", f"triton=={pinned[1]}" if pinned else "triton")
    if error := load_error("triton"):
        return "fail", error, show_error("triton") if present("triton") else fix
    import triton

    if not load_error("torch") and sys.modules["torch"].cuda.is_available():
        try:
            triton.runtime.driver.active.get_current_target()  # Triton compiles its launcher here, with the C compiler.
        except Exception as problem:
            needs = "apt-get install gcc libc6-dev python3-dev  # or your system's C compiler and Python headers"
            return "fail", f"{triton.__version__} cannot launch a kernel: {brief(problem)}", needs
    if pinned and triton.__version__.split(".")[:2] != pinned[1].split(".")[:2]:
        return "warn", f"{triton.__version__}, but this torch was built for {pinned[1]}: torch.compile may fail", fix
    return "ok", triton.__version__, ""


def _requirements(project: str) -> list[str]:
    return next((found.requires or [] for found in importlib.metadata.distributions(name=project)), [])


def import_cure(package: str) -> str:
    """For a package that does not load."""
    if absent := [name for name in ("torch", "triton", "einops", "packaging") if not present(name)]:
        return pip("install", *absent)
    return show_error(package) if patched(package) else cure(package)


def show_error(package: str) -> str:
    return f"{PYTHON} -c 'import {package}'  # shows the whole error"


def check_scan_extension() -> Answer:
    error = load_error("torch", "selective_scan_cuda") if present("selective_scan_cuda") else None
    if error or not present("selective_scan_cuda"):
        return _without_scan_extension(f"it does not load ({error})" if error else "absent")
    if getattr(sys.modules["selective_scan_cuda"], "HAS_64BIT_OFFSETS", False):
        return "ok", "it loads, and is built from the patched source", ""
    if patched("mamba_ssm"):
        return "ok", "it loads, and gets no call at whose size this stock build would wrap", ""
    return "warn", "it loads, but nothing guards its 32-bit offsets", cure("mamba_ssm")


def _without_scan_extension(state: str) -> Answer:
    if not patched("mamba_ssm") or load_error("triton"):  # Other checks say what to do
        return "ok", f"{state}; the patched mamba_ssm does not need it", ""
    slow = f"{state}, so Mamba-1's scan runs in PyTorch, which is much slower"
    if tuple(map(int, sys.modules["triton"].__version__.split(".")[:2])) < (3, 5):
        return "warn", f"{slow}: its own kernels need Triton 3.5", pip("install", "--upgrade", "torch")
    if os.environ.get("MAMBA_FAST_SCAN", "").strip().lower() in ("0", "false", "no", "off"):
        return "warn", f"{slow}: MAMBA_FAST_SCAN turns its own kernels off", "unset MAMBA_FAST_SCAN"
    return "ok", f"{state}; Mamba-1 runs on its Triton kernels", ""


def check_conv() -> Answer:
    if not present("causal_conv1d"):
        return "warn", "absent: the convolution takes a slower path", cure("causal_conv1d")
    if error := load_error("torch", "causal_conv1d"):
        return "fail", f"installed, but it does not load: {error}", import_cure("causal_conv1d")
    if not patched("causal_conv1d"):
        return (
            "warn",
            "only calls made through the patched mamba_ssm are guarded past 2^32 elements",
            cure("causal_conv1d"),
        )
    if getattr(sys.modules.get("causal_conv1d.cpp_functions"), "causal_conv1d_cuda", None):
        return "ok", "its compiled extension runs, and its Triton kernels where that would wrap", ""
    unused = "; its compiled extension does not fit this environment" if present("causal_conv1d_cuda") else ""
    return "ok", f"its Triton kernels run{unused}", ""
