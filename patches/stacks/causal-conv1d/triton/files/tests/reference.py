"""What the tests of the Triton kernels share: inputs in each layout, and the convolution in float64.

With TRITON_INTERPRET=1 the tests run on the CPU. Those with "gpu" in their id need a GPU.
"""

import mmap
import os

import pytest
import torch
import torch.nn.functional as F

INTERPRETED = os.getenv("TRITON_INTERPRET") == "1"
needs_gpu = pytest.mark.skipif(INTERPRETED or not torch.cuda.is_available(), reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_interpreter), pytest.param("cuda", id="gpu", marks=needs_gpu)]
)


def randn(batch, dim, seqlen, channel_last=True, **kwargs):
    if channel_last:
        return torch.randn(batch, seqlen, dim, **kwargs).transpose(1, 2)
    return torch.randn(batch, dim, seqlen, **kwargs)


def spread(tensor, axis, stride):
    """The same values, with a huge stride along one axis. On the CPU, only the pages that hold them take memory.

    There are 2**31 zeros before the first, so that a wrapped offset gives a wrong value and no crash.
    """
    strides = list(torch.empty_like(tensor).stride())
    strides[axis] = stride
    numel = 2**31 + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides))
    if tensor.is_cuda:
        memory = tensor.new_zeros(numel)
    else:
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
        pages = mmap.mmap(-1, numel * tensor.element_size(), mmap.MAP_PRIVATE | no_reserve)
        memory = torch.frombuffer(pages, dtype=tensor.dtype)
    return memory.as_strided(tensor.shape, strides, 2**31).copy_(tensor)


def convolve(x, weight, bias=None, seq_idx=None, initial_states=None, silu=False):
    """The output and the final states, in float64."""
    (batch, dim, seqlen), width = x.shape, weight.shape[1]
    if initial_states is None:
        initial_states = x.new_zeros(batch, dim, width - 1)
    if seq_idx is None:
        seq_idx = x.new_zeros(batch, seqlen, dtype=torch.int32)
    inputs = torch.cat([initial_states.double(), x.double()], dim=2)
    owners = torch.cat([seq_idx[:, :1]] * (width - 1) + [seq_idx], dim=1)
    out = 0 if bias is None else bias.double()[:, None]
    for tap in range(width):
        same = (owners[:, tap : tap + seqlen] == seq_idx)[:, None]
        out = out + weight.double()[:, tap, None] * torch.where(same, inputs[:, :, tap : tap + seqlen], 0)
    return torch.where(seq_idx[:, None] >= 0, F.silu(out) if silu else out, 0), inputs[:, :, seqlen:]


def assert_close(got, want, name=""):
    """Within a few roundings of got's type, measured against the largest value."""
    assert got.shape == want.shape, name
    if want.numel() > 0:
        tolerance = max(2 * torch.finfo(got.dtype).eps, 2e-5) * want.abs().max().item()
        assert (got.double() - want.double()).abs().max().item() <= tolerance, name


def check_training_step(
    package,
    x,
    width=4,
    bias=True,
    silu=True,
    seq_idx=None,
    initial=False,
    final=False,
    weight_dtype=torch.float32,
    dout=None,
    dx=None,
):
    """Through the functions that mamba-ssm calls, which take every combination of arguments in every release."""
    batch, dim, _ = x.shape
    like_x, like_weight = {"device": x.device, "dtype": x.dtype}, {"device": x.device, "dtype": weight_dtype}
    weight = torch.randn(dim, width, **like_weight)
    bias = torch.randn(dim, **like_weight) if bias else None
    initial_states = randn(batch, dim, width - 1, **like_x) if initial else None
    final_states, dfinal_states = [randn(batch, dim, width - 1, **like_x) if final else None for _ in range(2)]
    dout = torch.randn_like(x) if dout is None else dout

    functions = package.cpp_functions
    out = functions.causal_conv1d_fwd_function(x, weight, bias, seq_idx, initial_states, final_states, silu)
    grads = functions.causal_conv1d_bwd_function(
        x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, initial, silu
    )

    leaves = [None if t is None else t.double().requires_grad_() for t in (x, weight, bias, initial_states)]
    want, want_final = convolve(*leaves[:3], seq_idx, leaves[3], silu)
    assert_close(out, want, "out")
    if final:
        assert torch.equal(final_states.double(), want_final)
    ((want * dout).sum() + ((want_final * dfinal_states).sum() if final else 0)).backward()
    for name, grad, leaf in zip(["dx", "dweight", "dbias", "dinitial_states"], grads, leaves):
        if leaf is not None:
            assert_close(grad, leaf.grad, name)


def packed(lengths, device):
    """A seq_idx. A negative length stands for padding."""
    rows = [[-1 if n < 0 else i for i, n in enumerate(row) for _ in range(abs(n))] for row in lengths]
    return torch.tensor(rows, dtype=torch.int32, device=device)


def check_update(package, x, state, width=4, cache_seqlens=None, indices=None):
    batch, dim, seqlen = x.shape
    weight, bias = torch.randn(dim, width, device=x.device), torch.randn(dim, device=x.device)
    want, want_state, state_len = torch.zeros_like(x, dtype=torch.float64), state.clone(), state.shape[2]
    for row, slot in enumerate(range(batch) if indices is None else indices):
        if slot >= 0:
            head = 0 if cache_seqlens is None else cache_seqlens[row]
            tokens = torch.cat([state[slot].roll(-head, 1), x[row].to(state.dtype)], dim=1)
            want[row] = convolve(tokens[None], weight, bias, silu=True)[0][0, :, state_len:]
            want_state[slot] = tokens[:, seqlen:].roll(0 if cache_seqlens is None else head + seqlen, 1)

    cache_seqlens, indices = [
        v and torch.tensor(v, dtype=torch.int32, device=x.device) for v in (cache_seqlens, indices)
    ]
    assert_close(package.causal_conv1d_update(x, state, weight, bias, "silu", cache_seqlens, indices), want)
    assert torch.equal(state, want_state)
