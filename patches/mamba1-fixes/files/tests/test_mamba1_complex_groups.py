"""The gradients of selective_scan_fn for a complex A with several groups."""

import torch
from layer_testing import assert_same_gradients, code_with, exact, selective_recurrence


def test_two_groups(device):
    torch.manual_seed(0)
    u, delta, B, C = [torch.rand(shape, device=device) for shape in [(2, 4, 9)] * 2 + [(2, 2, 5, 18)] * 2]
    leaves = [t.requires_grad_() for t in (u, delta, -torch.rand(4, 5, device=device, dtype=torch.complex64), B, C)]
    with code_with("installed" if device == "cuda" else "stand-in") as code:
        assert_same_gradients(code.selective_scan_fn(*leaves), selective_recurrence(*map(exact, leaves))[0], leaves)
