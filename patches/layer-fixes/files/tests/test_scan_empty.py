"""A scan of no tokens."""

import pytest
import torch


def test_no_tokens(triton_code, device, monkeypatch):
    scan, x = triton_code.mamba_chunk_scan_combined, torch.zeros(1, 0, 1, 4, device=device)
    monkeypatch.setitem(
        scan.__globals__, "_state_passing_fwd", lambda *_, **__: pytest.fail("it would write out of bounds")
    )
    with pytest.raises(ValueError, match="at least one token"):
        scan(x, x[..., 0], -torch.ones(1, device=device), x, x, 16, return_final_states=True)
