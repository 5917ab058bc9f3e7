"""Triton launches on the current GPU, so each launch must select that of its inputs."""

import contextlib

import torch
from helpers.closeness import assert_close, exact
from helpers.reference_ssd import recurrence


def test_every_launch_selects_a_device(code, device, monkeypatch):
    from triton.runtime import Autotuner

    selected, unselected, select, run = [], [], torch.cuda.device, Autotuner.run

    @contextlib.contextmanager
    def selecting(index):
        selected.append(index)
        with select(index):
            yield
        selected.pop()

    def launch(kernel, *args, **kwargs):
        unselected.extend([] if selected else [kernel.base_fn.__name__])
        return run(kernel, *args, **kwargs)

    scan, x = code.mamba_chunk_scan_combined, torch.rand(1, 3, 1, 4, device=device)
    inputs = x, x[..., 0], -x[0, 0, :, 0], x, x
    monkeypatch.setenv("MAMBA_FAST_SCAN", "0")  # A later patch's scan has a launcher of its own
    monkeypatch.setattr(Autotuner, "run", launch)
    monkeypatch.setattr(torch.cuda, "device", selecting)
    out = scan(*inputs, 16)
    monkeypatch.setattr(torch.cuda, "device", select)
    assert unselected == []
    assert_close(out, recurrence(*map(exact, inputs))[0])
