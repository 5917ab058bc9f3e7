"""Which rows of the cache selective_state_update writes."""

import torch


def step(triton_code, state, **options):
    x, ones = torch.ones(2, 8, device=state.device), torch.ones(8, 4, device=state.device)
    triton_code.selective_state_update(state, x, x, -ones, ones[:2], ones[:2], D=x[0], dt_bias=x[0], **options)


def test_strided_indices(triton_code, device):
    state, table = torch.zeros(4, 8, 4, device=device), torch.tensor([[0, 1], [2, 3]], device=device)
    step(triton_code, state, state_batch_indices=table[:, 0])
    assert state[:, 0, 0].tolist() == [2, 0, 2, 0]
