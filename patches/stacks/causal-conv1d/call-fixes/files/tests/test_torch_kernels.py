"""CPU tensors and float64, with no extension and no interpreter."""

import pytest
import torch
from reference import check_training_step, check_update, needs_gpu, packed, randn

import causal_conv1d


@pytest.fixture(autouse=True)
def nothing_else_can_run(monkeypatch):
    monkeypatch.setattr(causal_conv1d.cpp_functions, "causal_conv1d_cuda", None)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("width, seqlen, options", [(4, 9, True), (4, 2, True), (3, 9, False), (1, 3, True)])
def test_training_step(dtype, width, seqlen, options):
    check_training_step(
        causal_conv1d,
        randn(2, 5, seqlen, dtype=dtype),
        width,
        bias=options,
        silu=options,
        initial=options,
        final=options,
        weight_dtype=dtype,
    )


@pytest.mark.parametrize("initial", [False, True])
def test_packed_sequences_and_padding(initial):
    check_training_step(
        causal_conv1d, randn(2, 5, 9), seq_idx=packed([[1, 2, 4, -2], [-1, 5, 3]], "cpu"), initial=initial
    )


@pytest.mark.parametrize("indices", [None, [2, -1, 0]])
@pytest.mark.parametrize("cache_seqlens", [None, [0, 2**31 - 1, 7]])
@pytest.mark.parametrize("state_len, seqlen", [(4, 1), (3, 5), (9, 2)])
def test_update(state_len, seqlen, cache_seqlens, indices):
    check_update(causal_conv1d, randn(3, 5, seqlen), randn(3, 5, state_len), 4, cache_seqlens, indices)


@needs_gpu
def test_gpu_float64():
    check_training_step(causal_conv1d, randn(2, 5, 9, device="cuda", dtype=torch.float64), weight_dtype=torch.float64)
