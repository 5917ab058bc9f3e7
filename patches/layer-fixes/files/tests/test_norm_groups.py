"""The fused and the unfused path must normalise over the same groups."""

from types import SimpleNamespace

import pytest
import torch

from kernel_testing import device  # noqa: F401
from layer_testing import assert_close, code, small_mamba2  # noqa: F401


@torch.no_grad()
def test_mamba2_simple(code, device):
    layer, u = small_mamba2(code.Mamba2Simple, device, headdim=8, ngroups=2), torch.randn(1, 2, 8, device=device)
    fused, layer.use_mem_eff_path = layer(u), False
    assert_close(layer(u), fused)


def test_one_rank_of_mamba2(code):
    second_of_two = SimpleNamespace(size=lambda: 2, rank=lambda: 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "get_world_size", lambda group: group.size())
        patch.setattr(torch.distributed, "get_rank", lambda group: group.rank())
        layer = small_mamba2(code.Mamba2, "cpu", d_model=32, ngroups=4, process_group=second_of_two)
    assert layer.norm.group_size == small_mamba2(code.Mamba2, "cpu", d_model=32, ngroups=4).norm.group_size
