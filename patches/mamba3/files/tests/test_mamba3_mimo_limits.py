"""The MIMO calls that are refused, and their neighbours that are not. TileLang's kernels do not run."""

import pytest
import torch
from mamba3_testing import BackwardKernelReached, mimo_without_tilelang, small_layer


def test_unmarked_tokens():
    with mimo_without_tilelang() as mimo, pytest.raises(ValueError, match="from 0 to 6 of 9"):
        mimo.call(torch.randn(1, 9, 2, 32), cu_seqlens=torch.tensor([0, 6]))


def test_the_state_of_an_empty_sequence():
    V, cu_seqlens = torch.randn(1, 9, 2, 32), torch.tensor([0, 4, 4, 9])
    with mimo_without_tilelang() as mimo:
        mimo.call(V, cu_seqlens=cu_seqlens)
        with pytest.raises(ValueError, match="empty sequence"):
            mimo.call(V, cu_seqlens=cu_seqlens, return_state=True)


def test_gradients_past_32_bits():
    def values(seqlen):
        return torch.empty(1, seqlen, 128, 64, device="meta", requires_grad=True)

    with mimo_without_tilelang() as mimo:
        mimo.modules["mamba_ssm.ops.triton.mamba3.mimo_limits"].SUMS_HEADS_IN_32_BITS = True
        with pytest.raises(BackwardKernelReached):
            mimo.call(values(32768), state=128).sum().backward()
        out = mimo.call(values(32769), state=128)
        with pytest.raises(NotImplementedError, match="right for 32,768 tokens"):
            out.sum().backward()


def test_decoding_with_a_narrow_head():
    layer = small_layer()
    layer.is_mimo = True
    with pytest.raises(NotImplementedError, match="multiple of 64"):
        layer.step(torch.zeros(1, 16), *layer.allocate_inference_cache(1, 1))
