"""Decoding with dt_limit."""

import pytest
import torch
from helpers.closeness import assert_close
from helpers.small_layers import in_pieces, small_mamba2


@pytest.mark.parametrize("dt_limit", [(0.5, 1.0), (0.0, 1e-5)])
@torch.no_grad()
def test_step_matches_forward(code, device, dt_limit):
    layer, u = small_mamba2(code.Mamba2, device, dt_limit=dt_limit, dt_min=0.1), torch.randn(1, 3, 8, device=device)
    layer.D.zero_()
    assert_close(in_pieces(layer, u, [2, 1]), layer(u))
