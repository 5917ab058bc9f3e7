"""The kernels of ssd_state_passing.py on tensors that reach past 2**31 elements."""

import math

import pytest
import torch
from helpers.equality import assert_equal
from helpers.gpu_memory import reserve
from helpers.huge_strides import assert_same_when_spread
from helpers.importing import load

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.ssd_state_passing")

KERNELS = {
    "fwd": lambda t: ops._state_passing_fwd(t.states, t.dA, t.initial, t.seq_idx, chunk_size=32),
    "bwd": lambda t: ops._state_passing_bwd(
        t.states,
        t.dA,
        t.dout,
        t.initial,
        t.seq_idx,
        has_initial_states=True,
        dstates_dtype=torch.float16,
        states_dtype=torch.float16,
        chunk_size=32,
    ),
}

# Sizes that put three steps on one axis, and the strides that take its third step to 2**31.
AXES = {
    "batch": ({"batch": 3}, {3: 2**30}),
    "sequence": ({"seqlen": 69}, {3: 2**30}),
    "seq_idx": ({"seqlen": 69}, {69: 2**25}),
    "head": ({"nheads": 3}, {3: 2**30}),
}


def small_inputs(batch=1, seqlen=40, nheads=1):
    nchunks = math.ceil(seqlen / 32)
    return {
        "states": torch.randn(batch, nchunks, nheads, 16),
        "dout": torch.randn(batch, nchunks, nheads, 16),
        "initial": torch.randn(batch, nheads, 16),
        "dA": -torch.rand(batch, nheads, nchunks),
        "seq_idx": (torch.arange(seqlen) >= seqlen - 2).int().repeat(batch, 1),
    }


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_far_offsets(interpreter, kernel, axis):
    sizes, strides = AXES[axis]
    assert_same_when_spread(KERNELS[kernel], small_inputs(**sizes), strides)


@pytest.mark.parametrize("batch, seqlen", [(1, 131072), (1, 131073), (5, 32768)])
def test_gpu_ultra(batch, seqlen):
    """The last head of Nemotron 3 Ultra's states must equal a compact copy of that head computed alone."""
    reserve(22)
    shape = (batch, math.ceil(seqlen / 128), 256, 64 * 128)
    memory = torch.randint(-2, 3, (2**31 + math.prod(shape),), dtype=torch.bfloat16, device="cuda")
    states = memory[2**31 :].view(shape)  # A wrapped read finds live data
    dA = torch.zeros(batch, 256, shape[1], device="cuda")

    def run(states, dA):
        out, final_states = ops._state_passing_fwd(states, dA)
        dstates, ddA, _ = ops._state_passing_bwd(out, dA, states)
        return out[:, :, -1], final_states[:, -1], dstates[:, :, -1], ddA[:, -1]

    alone = run(states[:, :, -1:].contiguous(), dA[:, -1:])
    assert_equal(run(states, dA), alone)
