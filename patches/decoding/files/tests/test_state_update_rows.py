"""selective_state_update with a state that has fewer rows than the batch."""

import pytest
import torch


def test_too_few_rows(triton_code, device):
    x, ones = torch.ones(2, 8, device=device), torch.ones(8, 4, device=device)
    state = torch.zeros(2, 8, 4, device=device)[:1]
    with pytest.raises(ValueError, match="too few"):
        triton_code.selective_state_update(state, x, x, -ones, ones[:2], ones[:2], D=x[0], dt_bias=x[0])
