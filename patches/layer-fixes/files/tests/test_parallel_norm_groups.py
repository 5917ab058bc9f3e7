"""Under tensor parallelism, a group of Mamba2's norm is as wide as without it."""

from types import SimpleNamespace

import pytest
import torch
from helpers.small_layers import small_mamba2


def test_one_rank_of_mamba2(code):
    second_of_two = SimpleNamespace(size=lambda: 2, rank=lambda: 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "get_world_size", lambda group: group.size())
        patch.setattr(torch.distributed, "get_rank", lambda group: group.rank())
        layer = small_mamba2(code.Mamba2, "cpu", d_model=32, ngroups=4, process_group=second_of_two)
    assert layer.norm.group_size == small_mamba2(code.Mamba2, "cpu", d_model=32, ngroups=4).norm.group_size
