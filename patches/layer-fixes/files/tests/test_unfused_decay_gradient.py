"""mamba_chunk_scan's gradient of A, where the state decays fast."""

import torch
from helpers.closeness import assert_close, exact
from helpers.reference_ssd import recurrence


def test_gradient_of_A(code, device):
    x, B, C, dout = torch.randn(4, 1, 32, 1, 16, device=device).half()
    dt, A = torch.rand(1, 32, 1, device=device) + 0.2, torch.tensor([-16.0], device=device, requires_grad=True)
    outs = code.mamba_chunk_scan(x, dt, A, B, C, 32), recurrence(*map(exact, (x, dt, A, B, C)))[0]
    assert_close(*[torch.autograd.grad(out, A, dout.to(out))[0] for out in outs], 2e-2)
