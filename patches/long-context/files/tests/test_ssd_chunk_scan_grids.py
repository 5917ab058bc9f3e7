"""The launch grids of ssd_chunk_scan.py and ssd_combined.py, past CUDA's limit of 65535 on axes 1 and 2."""

import pytest
import torch
from helpers.equality import integers
from helpers.gpu_memory import reserve
from helpers.importing import load
from helpers.long_grids import assert_grid_fits, assert_same_with_swapped_axes
from helpers.long_inputs import assert_tail_same_alone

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


def make_inputs(batch, seqlen, device, chunk_size=32, headdim=16, dstate=16):
    nchunks = seqlen // chunk_size
    dt = integers(batch, 1, nchunks, chunk_size, device=device)
    return dict(
        {name: integers(batch, seqlen, 1, headdim, device=device) for name in ("x", "dout")},
        z=torch.full((batch, seqlen, 1, headdim), 32.0, device=device),  # Its sigmoid is exactly 1
        B=integers(batch, seqlen, 1, dstate, device=device),
        C=integers(batch, seqlen, 1, dstate, device=device),
        CB=integers(batch, nchunks, 1, chunk_size, chunk_size, device=device),
        D=torch.ones(1, device=device),
        dt=dt,
        dA=torch.zeros(dt.shape, device=device),
        states=integers(batch, nchunks, 1, headdim, dstate, device=device),
        seq_idx=torch.zeros(batch, seqlen, dtype=torch.int32, device=device),
    )


@pytest.mark.parametrize("batch, seqlen", [(64, 2**22), (65536, 32)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_grid_fits(interpreter, monkeypatch, kernel, batch, seqlen):
    assert_grid_fits(KERNELS[kernel], make_inputs(batch, seqlen, "meta"), monkeypatch)


# dCB_with_ddAcs is the dCB kernel again, on a path that is only right with one tile across.
@pytest.mark.parametrize("kernel", [name for name in KERNELS if name != "dCB_with_ddAcs"])
def test_swapped_axes(interpreter, monkeypatch, kernel):
    inputs = make_inputs(2, 40, "cpu", chunk_size=40, headdim=16, dstate=16)
    assert_same_with_swapped_axes(KERNELS[kernel], inputs, monkeypatch)


def test_gpu_many_chunks():
    reserve(5)
    inputs = make_inputs(2, 32768 * 32, "cuda")
    for run in MAIN_KERNELS.values():
        assert_tail_same_alone(run, inputs, 32768 * 32, chunk_size=32)
