"""The combined scan in fp16, where the states between chunks pass 65504 and the results do not."""

import math

import pytest
import torch
from helpers.importing import load

pytestmark = pytest.mark.usefixtures("smallest_config")

ssd_state_passing = load("ops.triton.ssd_state_passing")
scan = load("ops.triton.ssd_combined").mamba_chunk_scan_combined


def recurrence(x, dt, A, B, C, state):
    out = []
    for i in range(x.shape[1]):
        state = (
            state * (dt[:, i] * A).exp()[..., None, None] + (dt[:, i, :, None] * x[:, i])[..., None] * B[:, i, :, None]
        )
        out.append((state * C[:, i, :, None]).sum(-1))
    return torch.stack(out, dim=1), state


def test_large_varlen_states(device):
    """The first chunk's state overflows, and has decayed into range by the end of the sequence."""
    x, B = torch.full((2, 1, 64, 1, 16), 100.0, dtype=torch.float16, device=device)
    x[:, 32:] = 0
    dt, A = torch.ones(1, 64, 1, device=device), torch.full((1,), -0.1, device=device)
    cu_seqlens = torch.tensor([0, 64], dtype=torch.int32, device=device)
    _, states = scan(x, dt, A, B, B * 0, 32, cu_seqlens=cu_seqlens, return_varlen_states=True)
    _, expected = recurrence(x.float(), dt, A, B.float(), B.float(), 0)
    assert torch.allclose(states.float(), expected, rtol=1e-2)


def test_large_states_and_gradients(device):
    """Head 0 has states near 5e5, and head 1 has such gradients of its states. Each chunk needs another scale."""
    x, B, C, dout = torch.rand(4, 2, 48, 2, 16, device=device) + 0.5
    for head, large, small in (0, (x, B), (dout, C)), (1, (dout, C), (x, B)):
        for t, factor in zip(large + small, (200, 80, 1e-3, 1e-3)):
            t[:, :, head] *= factor
    dt, A = torch.rand(2, 48, 2, device=device) + 0.5, torch.full((2,), -1e-3, device=device)
    inputs = [
        t.requires_grad_() for t in (x.half(), dt, A, B.half(), C.half(), torch.rand(2, 2, 16, 16, device=device))
    ]
    exact = [t.detach().double().requires_grad_() for t in inputs]
    expected = recurrence(*exact)
    expected += torch.autograd.grad(expected[0], exact, dout.half().double())
    assert min(expected[1][0, 0].min(), expected[-1][0, 1].min()) > 2 * 65504

    got = scan(*inputs[:5], 16, initial_states=inputs[5], return_final_states=True)
    got += torch.autograd.grad(got[0], inputs, dout.half())
    names = ["out", "final_states", "dx", "ddt", "dA", "dB", "dC", "dinitial_states"]
    assert [name for name, a, b in zip(names, got, expected) if not torch.allclose(a.double(), b, rtol=1e-2)] == []


def test_small_document_between_large_ones(device):
    """It shares a chunk with each of them. Neither may change a bit of its output or its gradients."""
    small, seq_idx = slice(18, 36), torch.tensor([[0] * 18 + [1] * 18 + [2] * 14], device=device)
    values = torch.rand(3, 1, 50, 1, 16, device=device) + 0.5

    def results(size):
        scales = torch.tensor([size, size, 1e-6], device=device)[:, None].repeat(1, 50)
        scales[:, small] = torch.tensor([2e-3, 2e-3, 100], device=device)[:, None]
        x, B, C = inputs = [t.half().requires_grad_() for t in values * scales[:, None, :, None, None]]
        out = scan(
            x, torch.ones(1, 50, 1, device=device), torch.tensor([-1e-3], device=device), B, C, 16, seq_idx=seq_idx
        )
        return torch.stack([out, *torch.autograd.grad(out[:, small].sum(), inputs)])[:, :, small]

    assert torch.equal(results(1000.0), results(1.0))


def test_only_rows_that_overflow_are_scaled(device):
    """Row 1 overflows, across two blocks. Row 2 holds inf, which no scale can mend."""
    states, dA = torch.rand(1, 2, 1, 3, 96, device=device), torch.zeros(1, 1, 2, device=device)
    states[0, 0, 0, :, 90] = torch.tensor([65504, -(2.0**20), math.inf])
    scale = torch.ones(1, 1, 2, 3, device=device)
    out, _ = ssd_state_passing._state_passing_fwd(states.flatten(-2), dA, out_dtype=torch.float16, fp16_scale=scale)
    assert scale.tolist() == [[[[1, 1, 1], [1, 64, 1]]]]
    assert torch.equal(out[0, 1, 0], (states[0, 0, 0] / scale[0, 0, 1, :, None]).half().flatten())
