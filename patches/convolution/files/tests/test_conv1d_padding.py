"""The convolution's output at padding is 0, so padding passes no gradient to its input, weight or bias."""

import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.layer_code import code_with
from helpers.reference_mamba2 import mamba2_mixer


def test_fused_call(device):
    """On a GPU, with causal-conv1d as it is installed."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 9, 88), (48, 4), (48,)]]
    rest = torch.zeros(8, device=device), -torch.ones(8, device=device), torch.ones(8, device=device)
    seq_idx = torch.tensor(
        [[0, 0, 0, 0, 0, -1, -1, -1, -1], [-1, -1, 1, 1, 1, -1, 3, 3, 3]], dtype=torch.int32, device=device
    )
    with code_with("installed" if device == "cuda" else "stand-in") as code:
        got = code.mamba_split_conv1d_scan_combined(*leaves, *rest, 16, seq_idx=seq_idx, headdim=4)
        assert_same_gradients(got, mamba2_mixer(*map(exact, (*leaves, *rest)), 4, seq_idx=seq_idx)[0], leaves)
