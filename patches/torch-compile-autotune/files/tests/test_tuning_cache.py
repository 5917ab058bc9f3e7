"""A later process finds the autotuner's choices on disk."""

from types import SimpleNamespace

import pytest
import torch
from helpers.importing import load, separate_imports
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner

pytestmark = pytest.mark.skipif(not hasattr(Autotuner, "check_disk_cache"), reason="needs Triton 3.4")


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Imports the scan anew and launches three kernels, with no GPU. Gives the configs timed and those launched."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.delenv("TRITON_CACHE_AUTOTUNING", raising=False)
    gpu = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr("triton.runtime.autotuner.driver", SimpleNamespace(active=gpu))

    def run(numel, dtypes=(torch.float32,)):
        timed, launched = [], []
        with separate_imports({}):
            combined = load("ops.triton.ssd_combined")
            for kernel in (
                combined._chunk_scan_chunk_state_bwd_dx_kernel,
                load("ops.triton.ssd_bmm")._bmm_chunk_fwd_kernel,
                load("ops.triton.ssd_chunk_state")._chunk_cumsum_bwd_kernel,
            ):
                kernel._bench = lambda *args, config, **kwargs: timed.append(config) or [1 / len(timed)] * 3
                kernel.pre_hook = lambda *args, **kwargs: None
                kernel.fn.run = lambda *args, **options: launched.append(options)
                for dtype in dtypes:
                    kernel.run(torch.empty(numel, device="meta", dtype=dtype))
        return timed, launched

    return run


def test_a_later_process_tunes_nothing(new_process):
    timed, launched = new_process(2**21)
    assert timed
    assert new_process(2**21 + 5) == ([], launched)


def test_a_small_launch_does_not_choose_for_a_large_one(new_process):
    new_process(2**10)
    assert new_process(2**21)[0]


def test_a_repeated_launch_skips_tritons_search_and_gets_the_same_config(new_process, monkeypatch):
    searches, search = [], Autotuner.run
    monkeypatch.setattr(Autotuner, "run", lambda *args, **kwargs: searches.append(1) or search(*args, **kwargs))
    _, launched = new_process(2**21, (torch.float32, torch.float16, torch.float32))
    assert len(searches) == 6 and launched[2::3] == launched[::3]


def test_it_can_be_turned_off(new_process, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_AUTOTUNING", "0")
    new_process(2**21)
    assert new_process(2**21)[0]
