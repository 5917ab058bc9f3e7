"""Choosing the configs that the autotuned kernels run with."""

import sys

import pytest
import torch
from triton.runtime import Autotuner

from helpers.importing import _separate


def autotuners():
    """Every autotuned kernel that has been imported."""
    modules = [m for name, m in [*_separate.items(), *sys.modules.items()] if name.startswith("mamba_ssm.ops")]
    return list({id(k): k for m in modules for k in vars(m).values() if isinstance(k, Autotuner)}.values())


@pytest.fixture
def smallest_config(monkeypatch):
    """No tuning, and as many tiles as there can be."""
    torch.manual_seed(0)
    for kernel in autotuners():
        monkeypatch.setattr(kernel, "configs", [min(kernel.configs, key=lambda c: list(c.kwargs.values()))])


def tune(monkeypatch, kernel, configs):
    """Have the autotuner run each config once, and choose the last."""
    timings = iter(range(len(configs), 0, -1))
    monkeypatch.setattr(kernel, "configs", configs)
    monkeypatch.setattr(kernel, "cache", {})
    monkeypatch.setitem(vars(kernel), "do_bench", lambda call, quantiles: call() or [next(timings)] * 3)
