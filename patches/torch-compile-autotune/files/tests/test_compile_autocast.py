"""torch.compile of a function that turns autocast on and then calls one of the package's autograd functions."""

import torch
from helpers.closeness import assert_same_gradients
from helpers.importing import load


def test_a_backward_pass_that_asks_for_strides(importable, monkeypatch):
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    amp = load("utils.torch")

    class Double(torch.autograd.Function):
        @staticmethod
        @amp.custom_fwd
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        @amp.custom_bwd
        def backward(ctx, dout):
            return 2 * (dout if dout.stride(-1) == 1 else dout.contiguous())

    @torch.compile(backend="aot_eager")
    def compiled(x):
        with torch.autocast("cuda", torch.float16):
            return Double.apply(x)

    x = torch.ones(3, requires_grad=True)
    assert_same_gradients(compiled(x), 2 * x, [x])
    assert not torch.is_autocast_enabled()
