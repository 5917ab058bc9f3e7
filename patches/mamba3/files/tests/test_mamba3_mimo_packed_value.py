"""The last value of each packed sequence. This is host code: TileLang's kernels do not run."""

import torch
from mamba3_testing import mimo_without_tilelang


def test_each_sequence_has_its_own_last_value():
    V = torch.randn(1, 9, 2, 32)
    with mimo_without_tilelang() as mimo:
        *_, last = mimo.call(V, return_state=True, cu_seqlens=torch.tensor([0, 4, 9]))
    assert torch.equal(last, V[0, [3, 8]])
