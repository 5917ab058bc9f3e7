"""The kernels of ssd_chunk_state.py on tensors that reach past 2**31 elements."""

import math

import pytest
import torch
from helpers.gpu_memory import reserve
from helpers.huge_strides import assert_same_when_spread
from helpers.importing import load
from helpers.long_inputs import assert_tail_same_alone, ultra_projection

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.ssd_chunk_state")


def varlen(t, cu_seqlens):
    cu_seqlens = torch.tensor(cu_seqlens, dtype=torch.int32, device=t.x.device)
    return ops.chunk_state_varlen(t.B[-1], t.x[-1], t.dt[-1], t.dA[-1], cu_seqlens, t.states[-1])


KERNELS = {
    "cumsum_fwd": lambda t: ops._chunk_cumsum_fwd(t.raw_dt, t.A, t.dt.shape[-1], dt_bias=t.A),
    "cumsum_bwd": lambda t: ops._chunk_cumsum_bwd(t.dA, t.dt, t.raw_dt, t.A, dt_bias=t.A),
    "state_fwd": lambda t: [ops._chunk_state_fwd(t.B, t.x, t.dt, t.dA, t.seq_idx, states_in_fp32=False)],
    "state_bwd_dx": lambda t: ops._chunk_state_bwd_dx(t.B, t.x, t.dt, t.dA, t.states),
    "state_bwd_db": lambda t: ops._chunk_state_bwd_db(t.x, t.dt, t.dA, t.states, t.seq_idx, t.B, t.B.shape[2]),
    "state_bwd_ddAcs": lambda t: [ops._chunk_state_bwd_ddAcs_stable(t.B, t.x, t.dt, t.dA, t.states, t.seq_idx)],
    "state_varlen": lambda t: [varlen(t, [0, t.x.shape[1]])],
}

# Sizes that put three steps on one axis, and the strides that take its third step to 2**31.
AXES = {
    "batch": ({"batch": 3}, {3: 2**30}),
    "sequence": ({"seqlen": 69}, {69: 2**25, 3: 2**30}),
    "head": ({"nheads": 3, "ngroups": 3}, {3: 2**30}),
}


def small_inputs(batch=1, seqlen=20, nheads=1, ngroups=1):
    nchunks = math.ceil(seqlen / 32)
    return {
        "x": torch.randn(batch, seqlen, nheads, 16),
        "B": torch.randn(batch, seqlen, ngroups, 16),
        "raw_dt": torch.rand(batch, seqlen, nheads) + 1,
        "A": -torch.rand(nheads),
        "dt": torch.rand(batch, nheads, nchunks, 32),
        "dA": -torch.rand(batch, nheads, nchunks, 32).cumsum(-1) / 32,
        "states": torch.randn(batch, nchunks, nheads, 16, 16),
        "seq_idx": (torch.arange(seqlen) >= seqlen - 2).int().repeat(batch, 1),
    }


@pytest.mark.parametrize("kernel, axis", [(k, a) for k in KERNELS for a in AXES if (k, a) != ("state_varlen", "batch")])
def test_far_offsets(interpreter, kernel, axis):
    sizes, strides = AXES[axis]
    assert_same_when_spread(KERNELS[kernel], small_inputs(**sizes), strides)


def test_far_varlen_states(interpreter):
    assert_same_when_spread(lambda t: [varlen(t, [0, 5, 11, 20])], small_inputs(), {3: 2**30})


@pytest.mark.parametrize("axis", AXES)
def test_far_deterministic_workspace(interpreter, monkeypatch, axis):
    monkeypatch.setenv("MAMBA_DETERMINISTIC", "1")
    sizes, strides = AXES[axis]
    assert_same_when_spread(KERNELS["cumsum_bwd"], small_inputs(**sizes), strides)


@pytest.mark.parametrize("batch, seqlen", [(1, 61312), (1, 61313), (4, 40960)])
def test_gpu_ultra(batch, seqlen):
    reserve(32 if batch > 1 else 16)
    _, x, B, _, raw_dt = ultra_projection(batch, seqlen)
    nchunks = math.ceil(seqlen / 128)
    dt = torch.randint(1, 3, (batch, 256, nchunks, 128), dtype=torch.float32, device="cuda")
    inputs = {
        "x": x.unflatten(-1, (256, 64)),
        "B": B.unflatten(-1, (8, 128)),
        "raw_dt": raw_dt,
        "A": -torch.ones(256, device="cuda"),
        "dt": dt,
        "dA": torch.zeros_like(dt),
        "states": torch.randint(-2, 3, (batch, nchunks, 256, 64, 128), dtype=torch.bfloat16, device="cuda"),
        "seq_idx": torch.zeros(batch, seqlen, dtype=torch.int32, device="cuda"),
    }
    for run in KERNELS.values():
        assert_tail_same_alone(run, inputs, seqlen)
