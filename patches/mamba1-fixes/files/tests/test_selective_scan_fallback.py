"""Mamba-1's scan is right where selective_scan_cuda is missing, refuses the call or would get it wrong."""

import pytest
import torch
from helpers.closeness import assert_same_gradients, exact
from helpers.gpu_memory import reserve
from helpers.importing import load, separate_imports
from helpers.layer_code import code_with
from helpers.reference_scan import selective_recurrence


@pytest.fixture
def ops():
    torch.manual_seed(0)
    with separate_imports({"selective_scan_cuda": None, "causal_conv1d": None}):
        yield load("ops.selective_scan_interface")


def make_inputs(batch, dim, seqlen, dstate, form="groups", dtype=torch.float32, device="cpu"):
    weights = {"dtype": torch.complex64 if "complex" in form else torch.float32, "device": device}
    tokens = seqlen * (2 if "complex" in form else 1)
    u, delta, z = torch.randn(3, batch, dim, seqlen, dtype=dtype, device=device)
    if "constant" in form:
        B, C = torch.randn(2, dim, dstate, **weights)
    else:
        B, C = torch.randn(2, batch, *([2] if "groups" in form else []), dstate, tokens, dtype=dtype, device=device)
    D, delta_bias = torch.randn(2, dim, device=device)
    return [u, delta, -0.3 * torch.rand(dim, dstate, **weights), B, C, D, z, delta_bias]


def with_gradients(function, inputs, softplus=True):
    leaves = [t.detach().requires_grad_() for t in inputs]
    out, last_state = function(*leaves, delta_softplus=softplus, return_last_state=True)
    dout = torch.arange(out.numel(), device=out.device).view(out.shape).cos().to(out.dtype)
    return out, last_state, *torch.autograd.grad(out, leaves, dout)


def assert_close(results, expected, tolerance):
    for got, right in zip(results, expected):
        assert got.shape == right.shape and got.dtype == right.dtype
        assert (got - right).abs().float().norm() <= tolerance * right.abs().float().norm()


@pytest.mark.parametrize("seqlen", [1, 64, 139])
@pytest.mark.parametrize("form", ["one group", "groups", "constant", "complex groups", "complex constant"])
def test_against_the_reference(ops, monkeypatch, form, seqlen):
    inputs = make_inputs(2, 4, seqlen, 3, form)
    expected = with_gradients(ops.selective_scan_ref, inputs)
    assert_close(with_gradients(ops.selective_scan_fn, inputs), expected, 3e-5)
    monkeypatch.setattr(load("ops.selective_scan_fallback"), "SEGMENT_NUMEL", 0)  # Segments of 64 tokens
    assert_close(with_gradients(ops.selective_scan_fn, inputs), expected, 3e-5)


def test_without_options_in_bfloat16(ops):
    u, delta, A, B, C, *_ = make_inputs(2, 4, 40, 3, dtype=torch.bfloat16)
    inputs = u, delta.abs(), A, B, C
    assert_close(*[with_gradients(f, inputs, False) for f in (ops.selective_scan_fn, ops.selective_scan_ref)], 1e-2)


def test_the_backward_pass_of_the_fused_layer(ops):
    """It has dz written in place, and wants the gated output again."""
    inputs = make_inputs(2, 4, 40, 3)
    out, states, out_z = ops.selective_scan_cuda.fwd(*inputs, True)
    dz = torch.full_like(out_z, torch.nan)
    *_, again = ops.selective_scan_cuda.bwd(
        *inputs, torch.arange(320).view(2, 4, 40).cos(), states, out, dz, True, True
    )
    assert_close([again, dz], [out_z, with_gradients(ops.selective_scan_ref, inputs)[-2]], 1e-5)


def assert_right_with_the_extension(device, *leaves):
    with code_with("installed" if device == "cuda" else "stand-in") as code:
        got = code.selective_scan_fn(*[t.requires_grad_() for t in leaves])
        assert_same_gradients(got, selective_recurrence(*map(exact, leaves))[0], leaves)


@pytest.mark.parametrize("B_shape", [(4, 5), (2, 5, 9), (2, 4, 5, 9)], ids=str)
def test_a_C_whose_groups_are_not_those_of_B(device, B_shape):
    torch.manual_seed(0)
    u, delta, A, B, C = [
        torch.rand(shape, device=device) for shape in [(2, 4, 9)] * 2 + [(4, 5), B_shape, (2, 2, 5, 9)]
    ]
    assert_right_with_the_extension(device, u, delta, -A, B, C)


def test_a_complex_A_with_two_groups(device):
    torch.manual_seed(0)
    u, delta, A, B, C, *_ = make_inputs(2, 4, 9, 5, "complex groups", device=device)
    assert_right_with_the_extension(device, u.clone(), delta.abs(), A, B.clone(), C.clone())


def test_gpu_long_sequence(ops):
    """The 2.8B model's widths. A state for every token would take 10 GiB, several times over."""
    reserve(8)
    inputs = make_inputs(1, 5120, 32768, 16, dtype=torch.bfloat16, device="cuda")
    inputs[2] -= 0.5  # So that the last tokens do not depend on the early ones
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, last_state, *_ = with_gradients(ops.selective_scan_fn, inputs)
    assert torch.cuda.max_memory_allocated() - before < 5 << 30
    tail = [t[..., -1024:] if t.dim() > 2 else t for t in inputs]
    expected, expected_state = ops.selective_scan_ref(*tail, delta_softplus=True, return_last_state=True)
    assert_close([out[..., -512:], last_state], [expected[..., -512:], expected_state], 1e-2)
