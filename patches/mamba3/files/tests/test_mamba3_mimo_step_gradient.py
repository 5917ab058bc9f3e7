"""A backward pass through MIMO's decoding step. A stand-in takes the place of CuTe's kernel."""

import pytest
from helpers.importing import load
from mamba3_testing import small_layer, tokens

pytest_plugins = ["mamba3_testing"]


def test_it_is_refused(mamba3_kernels, monkeypatch):
    module = load("modules.mamba3")
    monkeypatch.setattr(module, "mamba3_mimo_combined", object())
    monkeypatch.setattr(module, "mamba3_step_fn", lambda *_, out, **__: out.zero_())
    layer = small_layer(is_mimo=True, mimo_rank=2, headdim=64, expand=4)
    out, *_ = layer.step(tokens(1, 1)[0], *layer.allocate_inference_cache(1, 1))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()
