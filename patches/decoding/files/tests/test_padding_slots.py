"""A slot of -1 in selective_state_update."""

import torch


def test_no_state_is_written(code, device):
    memory = torch.zeros(3, 8, 4, device=device)
    x, ones, slots = torch.ones(2, 8, device=device), torch.ones(8, 4, device=device), torch.tensor([-1, 1]).to(device)
    out = code.selective_state_update(
        memory[1:], x, x, -ones, ones[:2], ones[:2], D=0 * x[0], dt_bias=0 * x[0], state_batch_indices=slots
    )
    assert memory[:, 0, 0].tolist() == [0, 0, 1]
    assert out[:, 0].tolist() == [0, 4]
