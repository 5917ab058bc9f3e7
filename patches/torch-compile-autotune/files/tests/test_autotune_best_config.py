"""How many partial sums a launch wrote must not be read from best_config, which any launch may have left."""

import pytest
import torch
import triton
from helpers.autotuning import tune
from helpers.chunk_inputs import assert_all_close, one_chunk
from helpers.gpu_memory import reserve
from helpers.importing import load
from helpers.new_memory import fill_new_memory

scan = load("ops.triton.ssd_chunk_scan")
combined = load("ops.triton.ssd_combined")
passing = load("ops.triton.ssd_state_passing")


def blocks(**others):
    return [triton.Config(dict(others, BLOCK_SIZE_M=size)) for size in (32, 64)]


def state_passing_bwd(t):
    return passing._state_passing_bwd(
        t.x.view(1, 2, 8, 256), t.dA[0, 0, 0, :16].view(1, 8, 2), t.dout.view(1, 2, 8, 256)
    )


CASES = {
    "dz": (
        scan._chunk_scan_bwd_dz_kernel,
        blocks(),
        lambda t: scan._chunk_scan_bwd_dz(t.x, t.z, t.out, t.dout, 64, D=t.D),
    ),
    "dz_no_D": (
        scan._chunk_scan_bwd_dz_kernel,
        blocks(),
        lambda t: scan._chunk_scan_bwd_dz(t.x, t.z, t.out, t.dout, 64),
    ),
    "dcb": (
        scan._chunk_scan_bwd_dcb_kernel,
        blocks(BLOCK_SIZE_N=64),
        lambda t: scan._chunk_scan_bwd_dcb(t.x, t.dt, t.dA, t.dout, CB=t.cb),
    ),
    "ddA_unstable": (
        scan._chunk_scan_bwd_ddAcs_unstable_kernel,
        blocks(),
        lambda t: scan._chunk_scan_bwd_ddAcs_unstable(t.x, t.dt, t.out, t.dout, t.dA, D=t.D),
    ),
    "ddA_old": (
        scan._chunk_scan_bwd_ddAcs_stable_kernel_old,
        blocks(),
        lambda t: scan._chunk_scan_bwd_ddAcs_stable_old(t.x, t.dt, t.dA, t.dout, t.cb),
    ),
    "ddA": (
        scan._chunk_scan_bwd_ddAcs_stable_kernel,
        blocks(BLOCK_SIZE_N=32),
        lambda t: scan._chunk_scan_bwd_ddAcs_stable(t.x, t.dt, t.dA, t.dout, t.cb),
    ),
    "state_passing": (
        passing._state_passing_bwd_kernel,
        [triton.Config({"BLOCK_SIZE": size}) for size in (128, 256)],
        state_passing_bwd,
    ),
}


def leave_best_config(monkeypatch, config):
    stale = property(lambda self: config, lambda self, value: None)
    monkeypatch.setattr(triton.runtime.Autotuner, "best_config", stale, raising=False)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_stale_best_config(interpreter, monkeypatch, case, traced):
    kernel, (small, large), run = CASES[case]
    t = one_chunk("cpu")
    tune(monkeypatch, kernel, [large])
    expected = run(t)

    fill_new_memory(monkeypatch, float("nan"))
    leave_best_config(monkeypatch, small)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: traced)
    tune(monkeypatch, kernel, [small, large])
    assert_all_close(run(t), expected, rtol=1e-5 * traced, atol=1e-4 * traced)


def test_stale_best_config_in_dx(interpreter, monkeypatch):
    t = one_chunk("cpu")
    kernel = combined._chunk_scan_chunk_state_bwd_dx_kernel
    configs = {config.kwargs["BLOCK_SIZE_M"]: config for config in kernel.configs}
    tune(monkeypatch, kernel, [configs[32]])
    leave_best_config(monkeypatch, configs[64])
    _, _, dD = combined._chunk_scan_chunk_state_bwd_dx(t.x, t.dt, t.dA, t.B, t.cb, t.dout, t.states, D=t.D)
    assert_all_close(dD, (t.x * t.dout).sum().view(1), rtol=1e-4, atol=1e-3)


def test_an_unknown_block_size_is_an_error():
    launch = load("utils.autotune").AutotunedLaunch()
    launch.record(lambda META: (1,))({"BLOCK_SIZE_M": 32})
    assert launch.block_size("BLOCK_SIZE_M") == 32
    with pytest.raises(KeyError, match="BLOCK_SIZE_N"):
        launch.block_size("BLOCK_SIZE_N")


@pytest.mark.parametrize("case", ["dz", "dz_no_D", "state_passing"])
def test_gpu_compiled_first_matches_eager(importable, monkeypatch, case):
    reserve(1)
    kernel, configs, run = CASES[case]
    t = one_chunk("cuda")
    monkeypatch.setattr(kernel, "configs", configs)
    monkeypatch.delattr(kernel, "best_config", raising=False)
    assert_all_close(torch.compile(run, fullgraph=True)(t), run(t), rtol=1e-4, atol=1e-3)
