"""Steps that wipe the state, with small ones after them in the same chunk."""

import pytest
import torch
from helpers.closeness import assert_close, assert_same_gradients, exact
from helpers.reference_ssd import recurrence


def problem(device, seqlen, huge):
    """The huge steps' x is small enough for them to add a usual amount to the state. The second head has none."""
    x, (B, C) = torch.randn(1, seqlen, 2, 4, device=device), torch.randn(2, 1, seqlen, 1, 4, device=device)
    dt = 0.2 * torch.rand(1, seqlen, 2, device=device)
    dt[0, huge, 0] = 1e7
    x[0, huge, 0] *= 1e-7
    return [t.clone().requires_grad_() for t in (x, dt, torch.tensor([-0.2, -1.0], device=device), B, C)]


@pytest.mark.parametrize("scan", ["mamba_chunk_scan_combined", "mamba_chunk_scan"])
def test_later_tokens_of_the_same_document(code, device, scan):
    leaves = problem(device, 20, huge=3)
    assert_same_gradients(getattr(code, scan)(*leaves, 16), recurrence(*map(exact, leaves))[0], leaves)


def test_the_next_document_after_many(code, device):
    leaves, seq_idx = problem(device, 70, huge=slice(0, 50)), (torch.arange(70, device=device) >= 50).int()[None]
    got = code.mamba_chunk_scan_combined(*leaves, 64, seq_idx=seq_idx)[:, 50:]
    expected = recurrence(*map(exact, leaves), seq_idx=seq_idx)[0][:, 50:]
    assert_close(got, expected, 1e-5)
    assert_same_gradients(got, expected, leaves)
