"""A NaN must stay in its own document and its own chunk."""

import math
from functools import partial

import pytest
import torch
from helpers.closeness import assert_close, exact
from helpers.reference_ssd import recurrence


@pytest.mark.parametrize(
    "spoilt, watched", [(3, slice(24, 34)), (33, slice(0, 24)), (20, slice(32, 34)), (28, slice(0, 16))], ids=str
)
def test_outputs_and_gradients_of_the_other_document(code, device, spoilt, watched):
    """Two documents meet at token 24, in the middle one of three chunks."""
    seq_idx = (torch.arange(34, device=device) >= 24).int()[None]
    x, B, C, dout = torch.randn(4, 1, 34, 1, 4, device=device)
    dt, start = torch.rand(1, 34, 1, device=device), torch.randn(1, 1, 4, 4, device=device)

    def results(scan):
        leaves = [t.clone().requires_grad_() for t in (x, dt, B, C, start)]
        out = scan(*leaves[:2], -x.new_ones(1), *leaves[2:4], initial_states=leaves[4], seq_idx=seq_idx)
        *of_tokens, dstart = out, *torch.autograd.grad(out, leaves, dout)
        return [t[:, watched] for t in of_tokens] + [dstart] * (spoilt >= 24)

    clean = results(lambda *inputs, **options: recurrence(*map(exact, inputs), **options)[0])
    for t in x, B, C, dout:
        t[0, spoilt] = math.nan
    for pair in zip(results(partial(code.mamba_chunk_scan_combined, chunk_size=16)), clean):
        assert_close(*pair)
