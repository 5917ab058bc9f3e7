"""The launch grids of ssd_bmm.py, past CUDA's limit of 65535 on axes 1 and 2."""

from types import SimpleNamespace

import pytest
import torch
from kernel_testing import (
    assert_grid_fits, assert_same_with_one_tile, assert_tail_same_alone, integers, interpreter, load, reserve,
    smallest_config,
)

ops = load("ops.triton.ssd_bmm")

KERNELS = {
    "fwd": lambda t: [ops._bmm_chunk_fwd(t.C, t.B, t.dCB.shape[-1], t.seq_idx)],
    "bwd": lambda t: [ops._bmm_chunk_bwd(t.C, t.dCB, residual=t.B)],
}


def make_inputs(batch, seqlen, device, chunk_size=32, ngroups=8, dstate=16):
    return dict(
        B=integers(batch, seqlen, ngroups, dstate, device=device),
        C=integers(batch, seqlen, ngroups, dstate, device=device),
        dCB=integers(batch, seqlen // chunk_size, ngroups, chunk_size, chunk_size, device=device),
        seq_idx=torch.zeros(batch, seqlen, dtype=torch.int32, device=device),
    )


@pytest.mark.parametrize("batch, seqlen", [(1, 2**20), (64, 2**22), (65536, 32)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_grid_fits(interpreter, monkeypatch, kernel, batch, seqlen):
    assert_grid_fits(KERNELS[kernel], make_inputs(batch, seqlen, "meta"), monkeypatch)


@pytest.mark.parametrize("kernel", KERNELS)
def test_tiles(interpreter, monkeypatch, kernel):
    assert_same_with_one_tile(KERNELS[kernel], make_inputs(2, 66, "cpu", chunk_size=66, ngroups=1, dstate=66), monkeypatch)


def test_programs_find_batch_chunk_and_group(interpreter):
    t = SimpleNamespace(**make_inputs(2, 96, "cpu", ngroups=2))
    B, C = t.B.unflatten(1, (3, 32)), t.C.unflatten(1, (3, 32))
    assert torch.equal(KERNELS["fwd"](t)[0], torch.einsum("bclgn,bcsgn->bcgls", C, B))
    assert torch.equal(KERNELS["bwd"](t)[0], torch.einsum("bclgn,bcgls->bcsgn", C, t.dCB).flatten(1, 2) + t.B)


@pytest.mark.parametrize("batch, seqlen", [(2, 8192 * 32), (65538, 64)])
def test_gpu_many_chunks(batch, seqlen):
    reserve(16 if batch > 2 else 3)
    inputs = make_inputs(batch, seqlen, "cuda")
    for run in KERNELS.values():
        assert_tail_same_alone(run, inputs, seqlen, chunk_size=32)
