"""The scan's backward pass, where B and C have another dtype than x."""

import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_ssd import recurrence


def test_fp16_x_with_fp32_B_and_C(code, device):
    x, B, C = [torch.randn(1, 3, 1, 4, device=device, requires_grad=True) for _ in range(3)]
    inputs = x.half(), torch.rand(1, 3, 1, device=device), -torch.rand(1, device=device), B, C
    assert_same_gradients(code.mamba_chunk_scan_combined(*inputs, 16), recurrence(*map(exact, inputs))[0], [B, C], 1e-2)
