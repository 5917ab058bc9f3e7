"""The package's functions and layers by their names alone."""

import importlib
import math
from typing import ClassVar

import pytest
import torch

from helpers.autotuning import autotuners
from helpers.importing import separate_imports
from helpers.new_memory import fill_new_memory


class Code:
    """The package's public names, each imported on first use, with one config for each kernel."""

    MODULES: ClassVar = {
        "modules.mamba2": ["Mamba2"],
        "modules.mamba2_simple": ["Mamba2Simple"],
        "modules.mamba_simple": ["Mamba"],
        "modules.mha": ["MHA"],
        "ops.selective_scan_interface": ["mamba_inner_fn", "selective_scan_fn"],
        "ops.triton.layernorm_gated": ["layernorm_fn"],
        "ops.triton.selective_state_update": ["selective_state_update"],
        "ops.triton.ssd_chunk_scan": ["chunk_scan"],
        "ops.triton.ssd_combined": [
            "mamba_chunk_scan",
            "mamba_chunk_scan_combined",
            "mamba_split_conv1d_scan_combined",
        ],
    }

    def module(self, name):
        found = importlib.import_module("mamba_ssm." + name)
        for kernel in autotuners():
            if not hasattr(kernel, "all_configs"):
                kernel.all_configs = kernel.configs
                kernel.configs = [min(kernel.configs, key=lambda c: list(c.kwargs.values()))]
        return found

    def __getattr__(self, name):
        homes = [home for home, names in self.MODULES.items() if name in names]
        if not homes:
            raise AttributeError(name)
        return getattr(self.module(homes[0]), name)


_IMPORTED = {"causal_conv1d": None, "causal_conv1d_cuda": None}


@pytest.fixture
def triton_code(monkeypatch):
    """For tests of the Triton functions, which need neither CUDA extension."""
    torch.manual_seed(0)
    fill_new_memory(monkeypatch, math.nan)
    with separate_imports(_IMPORTED):
        yield Code()
