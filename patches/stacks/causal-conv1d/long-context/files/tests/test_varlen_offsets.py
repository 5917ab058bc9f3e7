"""causal_conv1d_varlen_states past 2**31 elements and 65,535 sequences."""

from contextlib import nullcontext

import pytest
import torch
from reference import needs_gpu, on_each_device, spread

from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states, causal_conv1d_varlen_states_ref


@on_each_device
@pytest.mark.parametrize("axis", [0, 1], ids=["tokens", "channels"])
def test_input_past_31_bits(device, axis, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
    x = torch.arange(1.0, 26.0, device=device, dtype=torch.float16).view(5, 5)
    cu_seqlens = torch.tensor([0, 2, 5], device=device, dtype=torch.int32)
    got = causal_conv1d_varlen_states(spread(x, axis, 2**30), cu_seqlens, 4)
    assert torch.equal(got, causal_conv1d_varlen_states_ref(x, cu_seqlens, 4))


@needs_gpu
@pytest.mark.parametrize("nseqs, dim", [(70_000, 8), (32_769, 16_384)], ids=["grid", "states-past-31-bits"])
def test_gpu_many_sequences(nseqs, dim):
    x = torch.randn(nseqs, dim, device="cuda", dtype=torch.float16)
    states = causal_conv1d_varlen_states(x, torch.arange(nseqs + 1, device="cuda", dtype=torch.int32), 4)
    assert torch.equal(states[:, :, 3], x)
    assert not states[:, :, :3].any()
