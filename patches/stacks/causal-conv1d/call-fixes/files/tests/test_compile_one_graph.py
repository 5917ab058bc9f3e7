"""torch.compile takes forward, backward and update in one graph."""

import torch
from reference import assert_close, on_each_device, randn

from causal_conv1d import causal_conv1d_fn, causal_conv1d_update


def step(x, weight, bias, state):
    tokens = causal_conv1d_update(x[:, :, :2].detach(), state, weight.detach())
    return causal_conv1d_fn(x, weight, bias, activation="silu"), tokens


@on_each_device
def test_channel_last(device):
    def results(function):
        torch.manual_seed(0)
        x, dout, state = [randn(1, 8, seqlen, device=device) for seqlen in (5, 5, 3)]
        leaves = [t.requires_grad_() for t in (x, torch.randn(8, 4, device=device), torch.randn(8, device=device))]
        out, tokens = function(*leaves, state)
        return out, tokens, state, *torch.autograd.grad(out, leaves, dout)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for got, want in zip(results(compiled), results(step)):
        assert_close(got, want)
