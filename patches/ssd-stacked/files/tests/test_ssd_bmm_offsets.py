"""The kernels of ssd_bmm.py on tensors that reach past 2**31 elements."""

import math

import pytest
import torch
from helpers.gpu_memory import reserve
from helpers.huge_strides import assert_same_when_spread
from helpers.importing import load
from helpers.long_inputs import assert_tail_same_alone, ultra_projection

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.ssd_bmm")

KERNELS = {
    "fwd": lambda t: [ops._bmm_chunk_fwd(t.C, t.B, t.dCB.shape[-1], t.seq_idx)],
    "bwd": lambda t: [ops._bmm_chunk_bwd(t.C, t.dCB, residual=t.B)],
}

# Sizes that put three steps on one axis, and the strides that take its third step to 2**31.
AXES = {
    "batch": ({"batch": 3}, {3: 2**30}),
    "sequence": ({"seqlen": 69}, {69: 2**25, 3: 2**30}),
    "group": ({"ngroups": 3}, {3: 2**30}),
}


def small_inputs(batch=1, seqlen=20, ngroups=1):
    return {
        "B": torch.randn(batch, seqlen, ngroups, 16),
        "C": torch.randn(batch, seqlen, ngroups, 16),
        "dCB": torch.randn(batch, math.ceil(seqlen / 32), ngroups, 32, 32),
        "seq_idx": (torch.arange(seqlen) >= seqlen - 2).int().repeat(batch, 1),
    }


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_far_offsets(interpreter, kernel, axis):
    sizes, strides = AXES[axis]
    assert_same_when_spread(KERNELS[kernel], small_inputs(**sizes), strides)


@pytest.mark.parametrize("batch, seqlen", [(1, 61313), (4, 40960)])
def test_gpu_ultra(batch, seqlen):
    reserve(18)
    _, _, B, C, _ = ultra_projection(batch, seqlen)
    inputs = {
        "B": B.unflatten(-1, (8, 128)),
        "C": C.unflatten(-1, (8, 128)),
        "dCB": torch.randint(-2, 3, (batch, math.ceil(seqlen / 128), 8, 128, 128), dtype=torch.float32, device="cuda"),
        "seq_idx": torch.zeros(batch, seqlen, dtype=torch.int32, device="cuda"),
    }
    for run in KERNELS.values():
        assert_tail_same_alone(run, inputs, seqlen)
