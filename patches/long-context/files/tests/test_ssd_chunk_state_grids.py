"""The launch grids of ssd_chunk_state.py, past CUDA's limit of 65535 on axes 1 and 2."""

import pytest
import torch
from helpers.equality import integers
from helpers.gpu_memory import reserve
from helpers.importing import load
from helpers.long_grids import assert_grid_fits, assert_same_with_swapped_axes
from helpers.long_inputs import assert_tail_same_alone

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.ssd_chunk_state")


def varlen(t):
    """Each batch row as one sequence."""
    batch, seqlen = t.x.shape[:2]
    cu_seqlens = (torch.arange(batch + 1, dtype=torch.int32) * seqlen).to(t.x.device)
    dt, dA = [u.transpose(0, 1).flatten(1, 2) for u in (t.dt, t.dA)]
    return [ops.chunk_state_varlen(t.B.flatten(0, 1), t.x.flatten(0, 1), dt, dA, cu_seqlens, t.states.flatten(0, 1))]


KERNELS = {
    "cumsum_fwd": lambda t: ops._chunk_cumsum_fwd(t.raw_dt, t.A, t.dt.shape[-1], dt_bias=t.A),
    "cumsum_bwd": lambda t: ops._chunk_cumsum_bwd(t.dA, t.dt, t.raw_dt, t.A, dt_bias=t.A),
    "state_fwd": lambda t: [ops._chunk_state_fwd(t.B, t.x, t.dt, t.dA, t.seq_idx, states_in_fp32=False)],
    "state_bwd_dx": lambda t: ops._chunk_state_bwd_dx(t.B, t.x, t.dt, t.dA, t.states),
    "state_bwd_db": lambda t: ops._chunk_state_bwd_db(t.x, t.dt, t.dA, t.states, t.seq_idx, t.B, t.B.shape[2]),
    "state_bwd_ddAcs": lambda t: [ops._chunk_state_bwd_ddAcs_stable(t.B, t.x, t.dt, t.dA, t.states, t.seq_idx)],
    "state_varlen": varlen,
}


def make_inputs(batch, seqlen, device, chunk_size=32, headdim=16, dstate=16):
    dt = integers(batch, 1, seqlen // chunk_size, chunk_size, device=device)
    return {
        "x": integers(batch, seqlen, 1, headdim, device=device),
        "B": integers(batch, seqlen, 1, dstate, device=device),
        "raw_dt": integers(batch, seqlen, 1, device=device),
        "A": torch.full((1,), -1.0, device=device),
        "dt": dt,
        "dA": torch.zeros(dt.shape, device=device),
        "states": integers(batch, seqlen // chunk_size, 1, headdim, dstate, device=device),
        "seq_idx": torch.zeros(batch, seqlen, dtype=torch.int32, device=device),
    }


@pytest.mark.parametrize("batch, seqlen", [(64, 2**22), (65536, 32)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_grid_fits(interpreter, monkeypatch, kernel, batch, seqlen):
    assert_grid_fits(KERNELS[kernel], make_inputs(batch, seqlen, "meta"), monkeypatch)


@pytest.mark.parametrize("kernel", KERNELS)
def test_swapped_axes(interpreter, monkeypatch, kernel):
    assert_same_with_swapped_axes(
        KERNELS[kernel], make_inputs(2, 40, "cpu", chunk_size=40, headdim=40, dstate=16), monkeypatch
    )


def test_cumsum_finds_batch_and_chunk(interpreter):
    dt = integers(2, 96, 1, device="cpu").abs()
    dA_cumsum, dt_out = ops._chunk_cumsum_fwd(dt, -torch.ones(1), 32)
    assert torch.equal(dA_cumsum, -dt.view(2, 1, 3, 32).cumsum(-1))
    assert torch.equal(ops._chunk_cumsum_bwd(torch.zeros_like(dt_out), dt_out, dt, -torch.ones(1))[0], dt)


@pytest.mark.parametrize("batch, seqlen", [(2, 65537 * 32), (65538, 64)])
def test_gpu_many_chunks(batch, seqlen):
    reserve(3)
    inputs = make_inputs(batch, seqlen, "cuda")
    for run in KERNELS.values():
        assert_tail_same_alone(run, inputs, seqlen, chunk_size=32)
