"""Packed documents in Mamba2Simple."""

import pytest
import torch

from kernel_testing import device  # noqa: F401
from layer_testing import assert_close, code, small_mamba2  # noqa: F401


@torch.no_grad()
def test_unfused_path(code, device):
    layer, u = small_mamba2(code.Mamba2Simple, device, use_mem_eff_path=False), torch.randn(1, 4, 8, device=device)
    assert_close(layer(u, torch.tensor([[0, 0, 1, 1]], dtype=torch.int32, device=device))[:, 2:], layer(u[:, 2:]))


def test_learned_state_is_refused(code, device):
    layer = small_mamba2(code.Mamba2Simple, device, learnable_init_states=True)
    with pytest.raises(ValueError, match="learnable_init_states"):
        layer(torch.randn(1, 2, 8, device=device), torch.tensor([[0, 1]], dtype=torch.int32, device=device))
