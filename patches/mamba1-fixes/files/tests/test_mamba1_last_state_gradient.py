"""A gradient through selective_scan_fn's last state must raise, not count as zero."""

import pytest
import torch


def test_last_state(code, device):
    u, A = torch.rand(1, 4, 3, device=device, requires_grad=True), -torch.rand(4, 2, device=device)
    out, state = code.selective_scan_fn(u, u, A, A, A, return_last_state=True)
    out.sum().backward(retain_graph=True)
    with pytest.raises(NotImplementedError, match="last state"):
        (out.sum() + state.sum()).backward()
