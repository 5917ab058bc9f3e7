"""mamba_chunk_scan, for a length that is no multiple of the chunk size."""

import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_ssd import recurrence


def test_part_of_a_chunk(triton_code, device):
    x, B, C, z = leaves = [torch.randn(1, 19, 1, 4, device=device, requires_grad=True) for _ in range(4)]
    dt, A = torch.rand(1, 19, 1, device=device), -torch.rand(1, device=device)
    expected, _ = recurrence(*map(exact, (x, dt, A, B, C, None, z)))
    assert_same_gradients(triton_code.mamba_chunk_scan(x, dt, A, B, C, 16, z=z), expected, leaves)


def test_the_padding_takes_no_steps(triton_code, device):
    """Else the bias would make a state with a positive A overflow there."""
    x, B, C = leaves = [torch.randn(1, 17, 1, 4, device=device, requires_grad=True) for _ in range(3)]
    A, dt_bias = torch.tensor([[1.0], [10.0]], device=device)
    dt = torch.full((1, 17, 1), 2**-20 - 10, device=device)
    expected, _ = recurrence(*map(exact, (x, dt, A, B, C, None, None, dt_bias)))
    assert_same_gradients(triton_code.mamba_chunk_scan(x, dt, A, B, C, 16, dt_bias=dt_bias), expected, leaves)
