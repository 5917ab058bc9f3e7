"""The scans where dt * A is positive, so that the state grows."""

import math

import pytest
import torch
from helpers.closeness import assert_close, assert_same_gradients, exact
from helpers.reference_ssd import recurrence

SCANS = ["mamba_chunk_scan_combined", "mamba_chunk_scan"]


def problem(device, seqlen=21):
    """One head that grows and one that decays, over a whole chunk of 16 and a ragged one."""
    x, (B, C) = torch.randn(1, seqlen, 2, 4, device=device), torch.randn(2, 1, seqlen, 1, 4, device=device)
    return x, torch.rand(1, seqlen, 2, device=device), torch.tensor([0.3, -1.0], device=device), B, C


@pytest.mark.parametrize("scan", SCANS)
def test_positive_A(triton_code, device, scan):
    leaves = [t.clone().requires_grad_() for t in problem(device)]
    assert_same_gradients(getattr(triton_code, scan)(*leaves, 16), recurrence(*map(exact, leaves))[0], leaves)


def test_positive_A_in_packed_sequences(triton_code, device):
    inputs, cu_seqlens = problem(device), torch.tensor([0, 5, 21], dtype=torch.int32, device=device)
    seq_idx = (torch.arange(21, device=device) >= 5).int()[None]
    out, got = triton_code.mamba_chunk_scan_combined(
        *inputs, 16, seq_idx=seq_idx, cu_seqlens=cu_seqlens, return_varlen_states=True
    )
    expected, states = recurrence(*map(exact, inputs), seq_idx=seq_idx)
    assert_close(out, expected)
    assert_close(got, torch.cat([states[4], states[20]]))


@pytest.mark.parametrize("scan, options", [(SCANS[0], {"dt_limit": (-math.inf, math.inf)}), (SCANS[1], {})], ids=SCANS)
def test_dt_that_changes_sign(triton_code, device, scan, options):
    x, dt, *rest = problem(device)
    leaves = [t.clone().requires_grad_() for t in (x, dt - 0.5, *rest)]
    expected, _ = recurrence(*map(exact, leaves), dt_limit=(-math.inf, math.inf))
    assert_same_gradients(getattr(triton_code, scan)(*leaves, 16, **options), expected, leaves)


def test_the_rounding_of_a_large_running_sum_is_no_growth(triton_code, device):
    """A GPU adds in a tree, so its sum can rise by a last bit where no step is taken."""
    x, dt = torch.randn(1, 16, 1, 4, device=device), torch.ones(1, 1, 1, 16, device=device)
    flat = torch.full_like(dt, -(2.0**31))
    rounded = flat + 256 * (torch.arange(16, device=device) >= 8)
    states = torch.zeros(1, 1, 1, 4, 4, device=device)
    assert_close(
        triton_code.chunk_scan(x, x, x, dt, rounded, states), triton_code.chunk_scan(x, x, x, dt, flat, states)
    )
