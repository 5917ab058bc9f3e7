"""A NaN in a chunk that lies within one document must stay in that document."""

import math

import pytest
import torch
from layer_testing import assert_close


@pytest.mark.parametrize("spoilt", ["first", "last"])
def test_outputs_and_gradients_of_the_other_document(code, device, spoilt):
    """Two documents meet in the middle one of three chunks."""
    seq_idx = (torch.arange(34, device=device) >= 24).int()[None]
    x, B, C, dout = torch.randn(4, 1, 34, 1, 4, device=device)
    dt, start = torch.rand(1, 34, 1, device=device), torch.randn(1, 1, 4, 4, device=device)

    def results():
        leaves = [t.clone().requires_grad_() for t in (x, dt, B, C, start)]
        out = code.mamba_chunk_scan_combined(
            *leaves[:2], -x.new_ones(1), *leaves[2:4], 16, initial_states=leaves[4], seq_idx=seq_idx
        )
        *of_tokens, dstart = out, *torch.autograd.grad(out, leaves, dout)
        return [t[:, 24:] for t in of_tokens] if spoilt == "first" else [dstart, *[t[:, :24] for t in of_tokens]]

    clean = results()
    x[0, 3 if spoilt == "first" else 33] = dout[0, 3 if spoilt == "first" else 33] = math.nan
    for pair in zip(results(), clean):
        assert_close(*pair, 1e-6)
