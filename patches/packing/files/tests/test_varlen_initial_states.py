"""The state of each packed sequence, given an initial state."""

import torch
from helpers.closeness import assert_close, exact
from helpers.reference_ssd import recurrence


def test_short_first_sequence(triton_code, device):
    x, state = torch.randn(1, 5, 1, 4, device=device), torch.randn(1, 1, 4, 4, device=device)
    inputs = x, torch.rand(1, 5, 1, device=device), -torch.rand(1, device=device), x, x
    seq_idx, cu_seqlens = [torch.tensor(t, dtype=torch.int32, device=device) for t in ([[0, 0, 1, 1, 1]], [0, 0, 2, 5])]
    _, got = triton_code.mamba_chunk_scan_combined(
        *inputs, 16, initial_states=state, seq_idx=seq_idx, cu_seqlens=cu_seqlens, return_varlen_states=True
    )
    _, states = recurrence(*map(exact, inputs), initial_states=exact(state), seq_idx=seq_idx)
    assert_close(got, torch.cat([states[0] * 0, states[1], states[4]]))
