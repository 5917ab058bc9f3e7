"""A selective_scan_cuda with 32-bit offsets gets the calls that it can reach, and no others."""

import sys
from unittest import mock

import pytest
import torch
from helpers.huge_strides import spread
from helpers.importing import load, module, separate_imports


@pytest.fixture
def extension():
    """Stands for the compiled extension. It gives zeros, as for the wrong addresses that it would read."""

    def fwd(u, delta, A, *args):
        return [torch.zeros_like(u), u.new_zeros(*u.shape[:2], 1, 2 * A.shape[1])]

    def bwd(*args):
        return [t if t is None else torch.zeros_like(t) for t in (*args[:6], args[7])]

    torch.manual_seed(0)
    stand_in = module("selective_scan_cuda", fwd=mock.Mock(wraps=fwd), bwd=mock.Mock(wraps=bwd))
    with separate_imports({"selective_scan_cuda": stand_in}):
        sys.modules["mamba_ssm"].__version__ = "2.3.1"
        yield stand_in


def make_inputs(batch=3, dim=4):
    u, delta, dout = torch.rand(3, batch, dim, 5)
    B, C = torch.randn(2, batch, 2, 5)
    return {"u": u, "delta": delta, "A": -torch.rand(dim, 2), "B": B, "C": C, "dout": dout}


def scan(name, dout, **inputs):
    leaves = [t.detach().requires_grad_() for t in inputs.values()]
    out, last_state = getattr(load("ops.selective_scan_interface"), name)(*leaves, return_last_state=True)
    return out, last_state, *torch.autograd.grad(out, leaves, dout)


def assert_right(inputs, start=0):
    got, expected = scan("selective_scan_fn", **inputs), scan("selective_scan_ref", **inputs)
    torch.testing.assert_close(got[start:], expected[start:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("far", ["u", "delta", "C", "dout"])
def test_far_rows(extension, far):
    inputs = make_inputs()
    inputs[far] = spread(inputs[far], {3: 2**31})
    assert_right(inputs, start=2 if far == "dout" else 0)  # A far dout leaves the forward pass to the extension


def test_more_channels_than_its_grid_holds(extension):
    assert_right(make_inputs(1, 65536))


def test_more_states_than_it_can_number(extension, monkeypatch):
    monkeypatch.setattr(load("ops.selective_scan_guard"), "MAX_STATES", 3 * 4 * 2 - 1)
    assert_right(make_inputs())


def test_saved_tensors_that_come_back_compact(extension):
    inputs = make_inputs()
    inputs["u"] = spread(inputs["u"], {3: 2**31})
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_right(inputs)


@pytest.mark.parametrize("why", ["small", "64-bit strides", "has the fix"])
def test_what_it_can_reach_goes_to_the_extension(extension, why):
    inputs = make_inputs(1, 65536) if why == "has the fix" else make_inputs()
    extension.HAS_64BIT_OFFSETS = why == "has the fix"
    if why == "64-bit strides":
        sys.modules["mamba_ssm"].__version__ = "2.3.2.post1"
        inputs["u"] = spread(inputs["u"], {3: 2**31})
    scan("selective_scan_fn", **inputs)
    assert extension.fwd.call_count == extension.bwd.call_count == 1
