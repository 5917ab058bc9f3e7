"""The kernels of ssd_chunk_scan.py and ssd_combined.py on tensors that reach past 2**31 elements."""

import math
from types import SimpleNamespace

import pytest
import torch
from helpers.gpu_memory import reserve
from helpers.huge_strides import assert_same_when_spread
from helpers.importing import load
from helpers.long_inputs import assert_tail_same_alone, ultra_projection
from triton import Config

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.ssd_chunk_scan")
_chunk_scan_chunk_state_bwd_dx = load("ops.triton.ssd_combined")._chunk_scan_chunk_state_bwd_dx


# The kernels that Mamba2 launches.
MAIN_KERNELS = {
    "fwd": lambda t: ops._chunk_scan_fwd(t.CB, t.x, t.dt, t.dA, t.C, t.states, t.D, t.z, t.seq_idx),
    "dz": lambda t: ops._chunk_scan_bwd_dz(t.x, t.z, t.x, t.dout, t.dt.shape[-1], D=t.D, recompute_output=True),
    "dstates": lambda t: [ops._chunk_scan_bwd_dstates(t.C, t.dA, t.dout, t.seq_idx)],
    "dC": lambda t: ops._chunk_scan_bwd_dC(t.states, t.dA, t.dout, t.seq_idx, t.C, t.C.shape[2]),
    "dCB": lambda t: [ops._chunk_scan_bwd_dcb(t.x, t.dt, t.dA, t.dout, t.seq_idx, ngroups=t.C.shape[2])],
    "ddAcs_stable": lambda t: [ops._chunk_scan_bwd_ddAcs_stable(t.x, t.dt, t.dA, t.dout, t.CB)],
    "combined_dx": lambda t: _chunk_scan_chunk_state_bwd_dx(
        t.x, t.dt, t.dA, t.B, t.CB, t.dout, t.states, t.D, t.seq_idx
    ),
}
KERNELS = {
    **MAIN_KERNELS,
    "fwd_wip": lambda t: ops._chunk_scan_fwd_wip(t.CB, t.x, t.dt, t.dA, t.C, t.B, t.states, t.D, seq_idx=t.seq_idx),
    "dCB_with_ddAcs": lambda t: ops._chunk_scan_bwd_dcb(t.x, t.dt, t.dA, t.dout, CB=t.CB, ngroups=t.C.shape[2]),
    "dx": lambda t: ops._chunk_scan_bwd_dx(t.CB, t.x, t.dt, t.dA, t.dout, t.D),
    "ddAcs_unstable": lambda t: ops._chunk_scan_bwd_ddAcs_unstable(t.x, t.dt, t.z, t.dout, t.dA, t.D),
    "ddAcs_stable_old": lambda t: [ops._chunk_scan_bwd_ddAcs_stable_old(t.x, t.dt, t.dA, t.dout, t.CB)],
    "ddAcs_prev": lambda t: [ops._chunk_scan_bwd_ddAcs_prev(t.states, t.C, t.dout, t.dA, t.seq_idx)],
}

# Sizes that put three steps on one axis, and the strides that take its third step to 2**31.
AXES = {
    "batch": ({"batch": 3}, {3: 2**30}),
    "sequence": ({"seqlen": 69}, {69: 2**25, 3: 2**30}),
    "head": ({"nheads": 3, "ngroups": 3}, {3: 2**30}),
}


def small_inputs(batch=1, seqlen=20, nheads=1, ngroups=1, chunk_size=32):
    nchunks = math.ceil(seqlen / chunk_size)
    return dict(
        {name: torch.randn(batch, seqlen, nheads, 16) for name in ("x", "z", "dout")},
        B=torch.randn(batch, seqlen, ngroups, 16),
        C=torch.randn(batch, seqlen, ngroups, 16),
        CB=torch.randn(batch, nchunks, ngroups, chunk_size, chunk_size),
        D=torch.randn(nheads, 16),
        dt=torch.rand(batch, nheads, nchunks, chunk_size),
        dA=-torch.rand(batch, nheads, nchunks, chunk_size).cumsum(-1) / chunk_size,
        states=torch.randn(batch, nchunks, nheads, 16, 16),
        seq_idx=(torch.arange(seqlen) >= seqlen - 2).int().repeat(batch, 1),
    )


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_far_offsets(interpreter, kernel, axis):
    sizes, strides = AXES[axis]
    assert_same_when_spread(KERNELS[kernel], small_inputs(**sizes), strides)


@pytest.mark.parametrize("kernel", ["dz", "ddAcs_unstable", "combined_dx"])
def test_far_partial_sums_of_dD(interpreter, kernel):
    """A chunk of 96 has three tiles, and the tile is the outermost axis of dD's partial sums."""
    assert_same_when_spread(KERNELS[kernel], small_inputs(seqlen=96, chunk_size=96), {3: 2**30})


@pytest.mark.parametrize("batch, seqlen", [(1, 61313), (4, 40960)])
def test_gpu_ultra(batch, seqlen):
    reserve(40 if batch > 1 else 20)
    z, x, B, C, _ = ultra_projection(batch, seqlen)
    nchunks = math.ceil(seqlen / 128)
    dt = torch.randint(1, 3, (batch, 256, nchunks, 128), dtype=torch.float32, device="cuda")
    inputs = {
        "x": x.unflatten(-1, (256, 64)),
        "z": z.unflatten(-1, (256, 64)),
        "dout": z.unflatten(-1, (256, 64)),
        "B": B.unflatten(-1, (8, 128)),
        "C": C.unflatten(-1, (8, 128)),
        "CB": torch.randint(-2, 3, (batch, nchunks, 8, 128, 128), dtype=torch.float32, device="cuda"),
        "D": torch.ones(256, device="cuda"),
        "dt": dt,
        "dA": torch.zeros_like(dt),
        "states": torch.randint(-2, 3, (batch, nchunks, 256, 64, 128), dtype=torch.bfloat16, device="cuda"),
        "seq_idx": torch.zeros(batch, seqlen, dtype=torch.int32, device="cuda"),
    }
    for run in MAIN_KERNELS.values():
        assert_tail_same_alone(run, inputs, seqlen)


def test_register_caps_keep_the_zeroing_of_their_twin():
    kernel = SimpleNamespace(configs=[Config({"BLOCK": size}, pre_hook=print) for size in (32, 64)])
    load("ops.triton.register_cap").offer_register_cap(kernel, {"BLOCK": 32}, maxnreg=80)
    assert [(c.kwargs["BLOCK"], c.maxnreg, c.pre_hook) for c in kernel.configs] == [
        (32, None, print),
        (32, 80, print),
        (64, None, print),
    ]
