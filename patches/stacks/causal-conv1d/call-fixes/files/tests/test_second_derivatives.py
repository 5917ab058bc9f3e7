"""Second derivatives, against finite differences and on each device."""

import torch
from reference import on_each_device, randn

from causal_conv1d import causal_conv1d_fn


def convolve(x, weight, bias, initial_states):
    return causal_conv1d_fn(x, weight, bias, None, initial_states, return_final_states=True, activation="silu")


def make_inputs(**options):
    torch.manual_seed(0)
    x, initial_states = randn(1, 8, 4).to(**options), randn(1, 8, 2).to(**options)
    weight, strided_bias = torch.randn(8, 3).to(**options), torch.randn(16).to(**options)[::2]
    return [t.requires_grad_() for t in (x, weight, strided_bias, initial_states)]


def test_against_finite_differences():
    assert torch.autograd.gradgradcheck(convolve, make_inputs(dtype=torch.float64), fast_mode=True)


@on_each_device
def test_gradient_penalty(device):
    def gradients(inputs):
        loss = sum(t.square().sum() for t in convolve(*inputs))
        (slope,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        return [t.double().cpu() for t in (slope, *torch.autograd.grad(loss + slope.square().sum(), inputs))]

    inputs = make_inputs(device=device)
    expected = gradients(make_inputs(dtype=torch.float64))
    torch.testing.assert_close(gradients(inputs), expected, rtol=1e-3, atol=1e-3)
    loss = sum(t.square().sum() for t in convolve(*inputs))
    torch.testing.assert_close(
        torch.autograd.grad(loss, inputs[0])[0].double().cpu(), expected[0], rtol=1e-3, atol=1e-3
    )
