"""Rows with padding must give what they give without it."""

import math

import pytest
import torch
from helpers.closeness import assert_close, assert_same_gradients, exact
from helpers.reference_ssd import recurrence


@pytest.mark.parametrize("padding, dt_limit", [(3, (0.0, math.inf)), (18, (0.5, 2.0))])
def test_padding_before_within_and_between_documents(code, device, padding, dt_limit):
    seq_idx = torch.tensor([[-1] * padding + [5, -1, 5, -1, 6]], dtype=torch.int32, device=device)
    real, seqlen = seq_idx[0] >= 0, padding + 5
    shapes = [(seqlen, 1, 4), (seqlen, 1), (), (seqlen, 1, 4), (seqlen, 1, 4), (1, 4, 4)]
    x, dt, A, B, C, start = leaves = [torch.randn(1, *shape, device=device, requires_grad=True) for shape in shapes]
    options = {"dt_softplus": True, "dt_limit": dt_limit}

    got = code.mamba_chunk_scan_combined(x, dt, -A.exp(), B, C, 16, initial_states=start, seq_idx=seq_idx, **options)

    x, dt, B, C = [exact(t[:, real]) for t in (x, dt, B, C)]
    expected, _ = recurrence(x, dt, -exact(A).exp(), B, C, initial_states=start, seq_idx=seq_idx[:, real], **options)
    assert_same_gradients(got[:, real], expected, leaves)


def test_a_row_of_padding_keeps_its_state(code, device):
    x, start = torch.randn(1, 2, 1, 4, device=device), torch.randn(1, 1, 4, 4, device=device)
    seq_idx = torch.full((1, 2), -1, dtype=torch.int32, device=device)
    _, final = code.mamba_chunk_scan_combined(
        x, x[..., 0].abs(), -x.new_ones(1), x, x, 16, initial_states=start, seq_idx=seq_idx, return_final_states=True
    )
    assert_close(final, start)
