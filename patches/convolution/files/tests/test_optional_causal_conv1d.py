"""Without causal-conv1d, all that would call it gives the right result, and says so once."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers.autotuning import autotuners
from helpers.equality import assert_equal, integers
from helpers.gpu_memory import reserve
from helpers.importing import load, module, separate_imports


@pytest.fixture(autouse=True)
def without_the_package(monkeypatch):
    torch.manual_seed(0)
    with separate_imports({"causal_conv1d": None, "selective_scan_cuda": module("selective_scan_cuda")}):
        load("modules.mamba2")
        for kernel in autotuners():
            monkeypatch.setattr(kernel, "configs", kernel.configs[-1:])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "causal_conv1d cannot")
            yield


def conv(x, weight, bias, lengths, activation):
    """Each sequence by itself."""
    out = torch.cat(
        [
            F.conv1d(F.pad(part, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))
            for part in x.split(lengths, dim=2)
        ],
        dim=2,
    )
    return F.silu(out) if activation else out


def packed(lengths, device="cpu"):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).int()[None].to(device)


def with_gradients(function, inputs, leaves=()):
    inputs = [t if t is None else t.detach().requires_grad_() for t in inputs]
    out = function(*inputs)
    dout = torch.arange(out.numel(), device=out.device).view(out.shape).cos().to(out.dtype)
    return out, *torch.autograd.grad(out, [t for t in (*inputs, *leaves) if t is not None], dout)


@pytest.mark.parametrize("caller", ["ops.triton.ssd_combined", "ops.selective_scan_interface"])
@pytest.mark.parametrize(
    "width, lengths, has_bias, activation",
    [
        (4, [9], True, "silu"),
        (4, [5, 1, 2, 3], True, "silu"),
        (5, [2], False, None),
        (1, [2, 3], False, "silu"),
    ],
)
def test_convolution(monkeypatch, caller, width, lengths, has_bias, activation):
    function = load(caller).causal_conv1d_fn
    x, weight, bias = torch.randn(2, sum(lengths), 7).transpose(1, 2), torch.randn(7, width), torch.randn(7)
    inputs, seq_idx = (x, weight, bias if has_bias else None), packed(lengths).repeat(2, 1) if lengths[1:] else None
    expected = with_gradients(lambda *t: conv(*t, lengths, activation), inputs)
    for _ in "whole", "in pieces of three channels":
        torch.testing.assert_close(
            with_gradients(lambda *t: function(*t, seq_idx, activation=activation), inputs), expected
        )
        monkeypatch.setattr(load("ops.conv1d_fallback"), "PIECE_NUMEL", 3 * 2 * sum(lengths))


def test_padding_gives_and_takes_nothing():
    function = load("ops.triton.ssd_combined").causal_conv1d_fn
    x, weight, bias = torch.randn(1, 3, 6), torch.randn(3, 4), torch.randn(3)
    x[..., 4:] = torch.nan
    seq_idx = torch.tensor([[0, 0, 0, 0, -1, -1]])
    torch.testing.assert_close(
        with_gradients(lambda *t: function(*t, seq_idx, activation="silu"), (x, weight, bias)),
        with_gradients(lambda x, *t: F.pad(conv(x[..., :4], *t, [4], "silu"), (0, 2)), (x, weight, bias)),
    )


def test_it_says_so_once_and_compiles_as_one_graph():
    function = load("ops.triton.ssd_combined").causal_conv1d_fn
    inputs = integers(1, 3, 6), integers(3, 4), integers(3)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        compiled = with_gradients(torch.compile(function, fullgraph=True, backend="eager"), inputs)
        assert_equal(compiled, with_gradients(function, inputs))
    assert sum("pip install --no-build-isolation causal-conv1d" in str(warning.message) for warning in said) == 1


@pytest.mark.parametrize("fused", [True, False])
def test_packed_layer(device, fused):
    layer = load("modules.mamba2").Mamba2(
        8, d_state=16, headdim=16, chunk_size=16, use_mem_eff_path=fused, device=device
    )
    u, lengths = torch.randn(1, 12, 8, device=device), [10, 2]
    got = with_gradients(lambda u: layer(u, seq_idx=packed(lengths, device)), [u], layer.parameters())
    layer.use_mem_eff_path = False
    alone = with_gradients(
        lambda u: torch.cat([layer(part) for part in u.split(lengths, 1)], 1), [u], layer.parameters()
    )
    for a, b in zip(got, alone):
        assert (a - b).norm() <= (1e-4 if device == "cpu" else 1e-2) * b.norm()


def test_attention_says_so_too():
    with pytest.warns(UserWarning, match="causal_conv1d cannot"):
        load("modules.mha").MHA(8, 2, d_conv=4)(torch.randn(1, 2, 8))


def test_states_of_packed_prompts():
    x = torch.randn(8, 3)
    states = load("modules.mamba2").causal_conv1d_varlen_states(
        x, torch.tensor([0, 2, 2, 8], dtype=torch.int32), state_len=4
    )
    assert_equal(states, [F.pad(x[:2].T, (2, 0)), torch.zeros(3, 4), x[4:].T])


def test_gpu_past_32_bits():
    """Nemotron 3 Ultra's projection at 131,072 tokens."""
    reserve(26)
    function = load("ops.triton.ssd_combined").causal_conv1d_fn
    x = (
        integers(1, 131072, 35072, dtype=torch.bfloat16, device="cuda")[..., 16384:-256]
        .transpose(1, 2)
        .requires_grad_()
    )
    weight, bias = integers(18432, 4, device="cuda"), integers(18432, device="cuda")
    out = function(x, weight, bias)
    (dx,) = torch.autograd.grad(out, x, out)
    tail = x[..., -64:].detach().float().requires_grad_()
    expected = conv(tail, weight, bias, [64], None)
    (dtail,) = torch.autograd.grad(expected, tail, expected)
    assert_equal([out[..., -60:], dx[..., -60:]], [expected[..., -60:].bfloat16(), dtail[..., -60:].bfloat16()])
