"""Without causal-conv1d, each layer says so, once."""

import importlib

import pytest
import torch

from kernel_testing import device  # noqa: F401
from layer_testing import code_with  # noqa: F401

UNFUSED = dict(headdim=16, d_state=4, chunk_size=16, use_mem_eff_path=False)


@pytest.mark.parametrize("name, options", dict(MHA=dict(num_heads=2, d_conv=4), Mamba={}, Mamba2=UNFUSED, Mamba2Simple=UNFUSED).items())
@torch.no_grad()
def test_one_warning(device, monkeypatch, name, options):
    with code_with("missing") as code, pytest.warns() as warnings:
        layer = getattr(code, name)(8, device=device, **options)
        monkeypatch.setattr(importlib.import_module("mamba_ssm.ops.conv1d_fallback"), "_warned", False)
        layer(layer(torch.randn(1, 2, 8, device=device)))
    assert sum("causal_conv1d" in str(warning.message) for warning in warnings) == 1
