"""A call that the extension would refuse, or fault on, goes to the Triton kernels. Any other stays with it."""

import pytest
import torch
from dispatch import who_runs
from reference import check_training_step, needs_gpu, needs_interpreter, randn

import causal_conv1d


def half(batch, dim, seqlen, channel_last=True):
    return randn(batch, dim, seqlen, channel_last, dtype=torch.float16)


INT32, INT64 = torch.zeros(2, 3, dtype=torch.int32), torch.zeros(2, 3, dtype=torch.int64)
CASES = {
    "width-5": ("fwd", {"weight": torch.zeros(8, 5)}, "triton"),
    "width-2": ("fwd", {"weight": torch.zeros(8, 2)}, "extension"),
    "dim-of-12": ("fwd", {"x": half(2, 16, 3)[:, :12]}, "triton"),
    "projection-of-12": ("fwd", {"x": half(2, 12, 4)[:, :8]}, "triton"),
    "misaligned-view": ("fwd", {"x": half(2, 16, 3)[:, 4:12]}, "triton"),
    "aligned-view": ("fwd", {"x": half(2, 16, 3)[:, 8:], "seq_idx": INT32}, "extension"),
    "empty": ("fwd", {"x": half(0, 8, 3)}, "triton"),
    "bias-of-another-type": ("fwd", {"bias": torch.zeros(8).half()}, "triton"),
    "strided-bias": ("fwd", {"bias": torch.zeros(16)[::2]}, "triton"),
    "int64-seq-idx": ("fwd", {"seq_idx": INT64}, "triton"),
    "channel-first-seq-idx": ("fwd", {"x": half(2, 8, 3, False), "seq_idx": INT32}, "triton"),
    "channel-first-states": ("fwd", {"initial_states": half(2, 8, 3, False)}, "triton"),
    "channel-first-misaligned-vectors": ("fwd", {"x": half(2, 8, 9, False)[:, :, :8]}, "triton"),
    "channel-first-scalars": ("fwd", {"x": half(2, 8, 9, False)[:, :, 2:]}, "extension"),
    "dx-on-the-other-axis": ("bwd", {"dx": half(2, 8, 3, False)}, "triton"),
    "dout-on-the-other-axis": ("bwd", {"dout": half(2, 8, 3, False)}, "extension"),
    "dout-of-another-type": ("bwd", {"dout": randn(2, 8, 3)}, "triton"),
    "dout-in-a-projection-of-12": ("bwd", {"dout": half(2, 12, 4)[:, :8]}, "triton"),
    "state-of-another-type": ("update", {"conv_state": randn(2, 8, 3)}, "triton"),
    "int64-indices": ("update", {"conv_state_indices": INT64[0]}, "triton"),
    "update-in-any-layout": ("update", {"x": half(2, 12, 3)[:, 1:9], "cache_seqlens": INT32[0]}, "extension"),
}


@needs_interpreter
@pytest.mark.parametrize("operator, given, expected", CASES.values(), ids=CASES)
def test_who_runs(operator, given, expected):
    assert who_runs(operator, **given) == expected


def test_cpu_tensors_never_reach_the_extension(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(causal_conv1d.cpp_functions, "causal_conv1d_cuda", object())
    check_training_step(causal_conv1d, randn(2, 8, 3))


@needs_gpu
@pytest.mark.skipif(causal_conv1d.cpp_functions.causal_conv1d_cuda is None, reason="needs causal_conv1d_cuda")
@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize("spare, offset", [(0, 0), (8, 8), (8, 4), (4, 0), (1, 1)])
@pytest.mark.parametrize("dim, seqlen", [(16, 16), (12, 16), (16, 13), (16, 1)])
def test_gpu_every_view_is_right_beside_the_extension(channel_last, spare, offset, dim, seqlen):
    def view():
        whole = randn(2, dim + spare, seqlen + spare, channel_last, device="cuda", dtype=torch.bfloat16)
        return whole[:, offset : offset + dim, offset : offset + seqlen]

    for states in (False, True):
        check_training_step(
            causal_conv1d, view(), initial=states, final=states, weight_dtype=torch.bfloat16, dout=view(), dx=view()
        )
