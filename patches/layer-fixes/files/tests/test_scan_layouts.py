"""The combined scan's backward pass, for a B, C or D whose last axis is strided."""

import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_ssd import recurrence


def test_combined_backward(triton_code, device):
    x, dt, A = torch.randn(1, 3, 2, 4, device=device), torch.rand(1, 3, 2, device=device), -torch.rand(2, device=device)
    B, C, D = leaves = [
        torch.randn(shape, device=device).mT.requires_grad_() for shape in [(1, 3, 5, 2), (1, 3, 5, 2), (4, 2)]
    ]
    expected, _ = recurrence(*map(exact, (x, dt, A, B, C, D)))
    assert_same_gradients(triton_code.mamba_chunk_scan_combined(x, dt, A, B, C, 16, D), expected, leaves)


def test_strided_D_of_one_head(triton_code, device):
    x, D = torch.rand(1, 2, 1, 4, device=device), torch.rand(2, device=device)[::2].requires_grad_()
    inputs = x, x[..., 0], -x[0, 0, :, 0], x, x
    assert_same_gradients(
        triton_code.mamba_chunk_scan_combined(*inputs, 16, D), recurrence(*map(exact, (*inputs, D)))[0], [D]
    )
