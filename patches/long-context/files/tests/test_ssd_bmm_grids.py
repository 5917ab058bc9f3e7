"""The launch grids of ssd_bmm.py, past CUDA's limit of 65535 on axes 1 and 2."""

import pytest
import torch
from helpers.equality import integers
from helpers.gpu_memory import reserve
from helpers.importing import load
from helpers.long_grids import assert_grid_fits, assert_same_with_swapped_axes
from helpers.long_inputs import assert_tail_same_alone

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.ssd_bmm")

KERNELS = {
    "fwd": lambda t: [ops._bmm_chunk_fwd(t.C, t.B, t.dCB.shape[-1], t.seq_idx)],
    "bwd": lambda t: [ops._bmm_chunk_bwd(t.C, t.dCB, residual=t.B)],
}


def make_inputs(batch, seqlen, device, chunk_size=32, ngroups=8, dstate=16):
    return {
        "B": integers(batch, seqlen, ngroups, dstate, device=device),
        "C": integers(batch, seqlen, ngroups, dstate, device=device),
        "dCB": integers(batch, seqlen // chunk_size, ngroups, chunk_size, chunk_size, device=device),
        "seq_idx": torch.zeros(batch, seqlen, dtype=torch.int32, device=device),
    }


@pytest.mark.parametrize("batch, seqlen", [(1, 2**20), (64, 2**22), (65536, 32)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_grid_fits(interpreter, monkeypatch, kernel, batch, seqlen):
    assert_grid_fits(KERNELS[kernel], make_inputs(batch, seqlen, "meta"), monkeypatch)


@pytest.mark.parametrize("kernel", KERNELS)
def test_swapped_axes(interpreter, monkeypatch, kernel):
    assert_same_with_swapped_axes(KERNELS[kernel], make_inputs(2, 40, "cpu", chunk_size=40, ngroups=3), monkeypatch)


@pytest.mark.parametrize("batch, seqlen", [(2, 8192 * 32), (65538, 64)])
def test_gpu_many_chunks(batch, seqlen):
    reserve(16 if batch > 2 else 3)
    inputs = make_inputs(batch, seqlen, "cuda")
    for run in KERNELS.values():
        assert_tail_same_alone(run, inputs, seqlen, chunk_size=32)
