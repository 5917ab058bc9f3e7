"""mamba_chunk_scan in fp16, where the states or their gradients pass 65504 and the results do not."""

import pytest
import torch
from helpers.closeness import assert_close, exact
from helpers.reference_ssd import recurrence


@pytest.mark.parametrize("sizes", [(200, 80, 1e-3, 1e-3), (1e-3, 1e-3, 80, 200)], ids=["states", "gradients"])
def test_large(code, device, sizes):
    x, B, C, dout = [((torch.rand(1, 32, 1, 4, device=device) + 0.5) * size).half().requires_grad_() for size in sizes]
    dt, A = torch.ones(1, 32, 1, device=device, requires_grad=True), torch.tensor([-1e-3], device=device)
    outs = code.mamba_chunk_scan(x, dt, A, B, C, 16), recurrence(*map(exact, (x, dt, A, B, C)))[0]
    for pair in zip(*[(out, *torch.autograd.grad(out, (x, dt, B, C), dout.to(out))) for out in outs]):
        assert_close(*pair, 1e-2)
