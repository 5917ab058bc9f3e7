"""A missing gradient raises in the backward passes that need it, and in no others."""

import gc
import weakref

import pytest
import torch
from helpers.importing import load
from torch.utils.checkpoint import checkpoint


@pytest.fixture
def square():
    @load("utils.gradients").first_derivative_only("square")
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.clone())  # A copy has no link to x in the graph
            return x * x

        @staticmethod
        def backward(ctx, dout):
            return 2 * ctx.saved_tensors[0] * dout

    return Square.apply


@pytest.mark.parametrize("checkpointed", [False, True])
def test_second_derivative(square, checkpointed):
    leaf, scale = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    x = 3 * leaf
    y = checkpoint(square, x, use_reentrant=False) if checkpointed else square(x)
    (slope,) = torch.autograd.grad((y * scale).sum(), x, create_graph=True)
    assert slope.tolist() == [6, 6, 6]
    for target in leaf, x, scale:
        with pytest.raises(NotImplementedError, match="square has no second derivative"):
            torch.autograd.grad((slope + target).sum(), target, retain_graph=True)


def test_inputs_are_not_kept_alive(square):
    x = 3 * torch.ones(3, requires_grad=True)
    y, alive = square(x), weakref.ref(x)
    del x
    gc.collect()
    assert y.requires_grad and alive() is None


def test_without_gradient():
    source, later = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    loss = (load("utils.gradients").without_gradient(torch.full((3,), 2.0), [source, None], "none here") * later).sum()
    assert torch.autograd.grad(loss, later, retain_graph=True)[0].tolist() == [2, 2, 2]
    with pytest.raises(NotImplementedError, match="none here"):
        loss.backward()
