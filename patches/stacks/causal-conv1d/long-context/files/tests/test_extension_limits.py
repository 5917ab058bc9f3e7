"""With the extension installed, it gets the calls that it can address, and the Triton kernels get the rest.

The extension has no CPU kernels, so most of these tests only note who is called. The last ones run it.
"""

from unittest import mock

import pytest
import torch
from dispatch import who_runs
from reference import assert_close, convolve, needs_gpu, needs_interpreter, on_each_device, randn, spread

import causal_conv1d
from causal_conv1d import cpp_functions, triton_kernels

needs_extension = pytest.mark.skipif(cpp_functions.causal_conv1d_cuda is None, reason="needs causal_conv1d_cuda")

STRIDED = {
    "fwd": ["x", "initial_states", "out", "final_states_out"],
    "bwd": ["x", "dout", "initial_states", "dfinal_states", "dx", "dinitial_states"],
    "update": ["x", "conv_state", "out"],
}


@needs_interpreter
@pytest.mark.parametrize("operator, name", [(operator, name) for operator in STRIDED for name in STRIDED[operator]])
def test_each_tensor_is_held_to_32_bits(operator, name):
    tensor = randn(2, 8, 3, dtype=torch.float16)  # Its last element is 23 after the start of its second row
    assert who_runs(operator, **{name: spread(tensor, 0, 2**32 - 24)}) == "extension"
    assert who_runs(operator, **{name: spread(tensor, 0, 2**32 - 16)}) == "triton"


@needs_interpreter
@pytest.mark.parametrize(
    "operator, shape, strides, axis",
    [
        ("fwd", (1, 8, 65535 * 64), (8, 1, 8), 2),
        ("bwd", (1, 65535, 2), (1, 1, 1), 1),
        ("update", (1, 65535 * 64, 1), (1, 1, 1), 1),
        ("bwd", (2**27, 8, 1), (0, 1, 1), 0),
    ],
    ids=["channel-last-grid", "channel-first-grid", "update-grid", "deterministic-workspace"],
)
def test_each_launch_is_held_to_its_limit(operator, shape, strides, axis):
    memory, larger = torch.empty(2**25, dtype=torch.float16), [size + (i == axis) for i, size in enumerate(shape)]
    assert who_runs(operator, x=memory.as_strided(shape, strides)) == "extension"
    assert who_runs(operator, x=memory.as_strided(larger, strides)) == "triton"


@needs_interpreter
def test_an_expanded_gradient_counts_as_its_copy():
    assert who_runs("bwd", dout=torch.zeros(1, dtype=torch.float16).expand(2, 2**16, 2**16)) == "triton"


@on_each_device
def test_a_wide_view_is_right_beside_an_extension(device, monkeypatch):
    if cpp_functions.causal_conv1d_cuda is None or device == "cpu":
        monkeypatch.setattr(cpp_functions, "causal_conv1d_cuda", mock.Mock())  # It writes nothing
    x = spread(randn(1, 8, 6, device=device, dtype=torch.float16), 2, 2**30).requires_grad_()
    weight, dout = torch.randn(8, 4, device=device, requires_grad=True), torch.randn_like(x)
    out, (want, _) = causal_conv1d.causal_conv1d_fn(x, weight, activation="silu"), convolve(x, weight, silu=True)
    assert_close(out, want)
    for got, expected in zip(*[torch.autograd.grad(y, (x, weight), dout.to(y.dtype)) for y in (out, want)]):
        assert_close(got, expected)
    assert causal_conv1d.HAS_64BIT_OFFSETS


@needs_gpu
@needs_extension
@pytest.mark.parametrize("channel_last", [False, True])
def test_gpu_the_extension_and_the_triton_kernels_agree(channel_last, monkeypatch):
    like = {"device": "cuda", "dtype": torch.bfloat16}
    x, dout, state = [randn(2, 264, seqlen, channel_last, **like) for seqlen in (1001, 1001, 4)]
    leaves = [t.requires_grad_() for t in (x, torch.randn(264, 4, **like), torch.randn(264, **like))]
    seq_idx = (torch.rand(2, 1001, device="cuda") < 0.2).cumsum(1, dtype=torch.int32) if channel_last else None

    def results():
        out, new_state = causal_conv1d.causal_conv1d_fn(*leaves, seq_idx, activation="silu"), state.clone()
        token = causal_conv1d.causal_conv1d_update(x[:, :, 0], new_state, *leaves[1:], "silu")
        return out, token, new_state, *torch.autograd.grad(out, leaves, dout)

    with mock.patch.object(triton_kernels, "causal_conv1d_fwd", side_effect=AssertionError("Triton ran")):
        by_extension = results()
    monkeypatch.setattr(cpp_functions, "causal_conv1d_cuda", None)
    for got, want in zip(results(), by_extension):
        assert_close(got, want)
