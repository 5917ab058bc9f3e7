"""Kernels that accumulate into an output must not count on a pre_hook to zero it: torch.compile runs none."""

import pytest
import torch
import triton
from helpers.autotuning import tune
from helpers.chunk_inputs import assert_all_close, one_chunk
from helpers.gpu_memory import reserve
from helpers.importing import load
from helpers.new_memory import fill_new_memory

scan = load("ops.triton.ssd_chunk_scan")
state = load("ops.triton.ssd_chunk_state")
combined = load("ops.triton.ssd_combined")


def cumsum_bwd(t, dt_bias):
    return state._chunk_cumsum_bwd(t.dA, t.dt, t.x[..., 0], t.D, dt_bias=dt_bias)


def combined_dx(t, D):
    return combined._chunk_scan_chunk_state_bwd_dx(t.x, t.dt, t.dA, t.B, t.cb, t.dout, t.states, D=D)


CASES = {
    "cumsum": (state._chunk_cumsum_bwd_kernel, lambda t: cumsum_bwd(t, t.D)),
    "cumsum_no_bias": (state._chunk_cumsum_bwd_kernel, lambda t: cumsum_bwd(t, None)),
    "state_dx": (state._chunk_state_bwd_dx_kernel, lambda t: state._chunk_state_bwd_dx(t.B, t.x, t.dt, t.dA, t.states)),
    "state_db": (
        state._chunk_state_bwd_db_kernel,
        lambda t: state._chunk_state_bwd_db(t.x, t.dt, t.dA, t.states, B=t.B),
    ),
    "state_db_alone": (
        state._chunk_state_bwd_db_kernel,
        lambda t: state._chunk_state_bwd_db(t.x, t.dt, t.dA, t.states),
    ),
    "state_ddA": (
        state._chunk_state_bwd_ddAcs_stable_kernel,
        lambda t: state._chunk_state_bwd_ddAcs_stable(t.B, t.x, t.dt, t.dA, t.states),
    ),
    "scan_dc": (scan._chunk_scan_bwd_dc_kernel, lambda t: scan._chunk_scan_bwd_dC(t.states, t.dA, t.dout, C=t.B)),
    "scan_dc_alone": (scan._chunk_scan_bwd_dc_kernel, lambda t: scan._chunk_scan_bwd_dC(t.states, t.dA, t.dout)),
    "scan_dx": (scan._chunk_scan_bwd_dx_kernel, lambda t: scan._chunk_scan_bwd_dx(t.cb, t.x, t.dt, t.dA, t.dout)),
    "scan_ddA": (
        scan._chunk_scan_bwd_ddAcs_prev_kernel,
        lambda t: scan._chunk_scan_bwd_ddAcs_prev(t.states, t.B, t.dout, t.dA),
    ),
    "combined_dx": (combined._chunk_scan_chunk_state_bwd_dx_kernel, lambda t: combined_dx(t, t.D)),
    "combined_dx_no_D": (combined._chunk_scan_chunk_state_bwd_dx_kernel, lambda t: combined_dx(t, None)),
}


@pytest.mark.parametrize("case", CASES)
def test_without_hooks_on_dirty_memory(interpreter, monkeypatch, case):
    kernel, run = CASES[case]
    t = one_chunk("cpu")
    # The narrow config splits a row between programs, which then add into the same element.
    wide, narrow = kernel.configs[-1], min(kernel.configs, key=lambda config: config.kwargs.get("BLOCK_SIZE_N", 0))
    with monkeypatch.context() as patch:
        fill_new_memory(patch, 0.0)
        tune(patch, kernel, [wide])
        expected = run(t)

    fill_new_memory(monkeypatch, float("nan"))
    tune(monkeypatch, kernel, [triton.Config(wide.kwargs), triton.Config(narrow.kwargs)])
    for _ in ["while autotuning", "from the cache"]:
        assert_all_close(run(t), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("case", ["cumsum", "cumsum_no_bias", "scan_dc"])
def test_gpu_compiled_matches_eager(importable, monkeypatch, case):
    reserve(1)
    kernel, run = CASES[case]
    t = one_chunk("cuda")
    monkeypatch.setattr(kernel, "configs", kernel.configs[-2:])
    assert_all_close(torch.compile(run, fullgraph=True)(t), run(t), rtol=1e-3, atol=1e-2)
