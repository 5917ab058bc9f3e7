"""What the autotuner may choose on each kind of card. No kernel runs."""

from types import SimpleNamespace

import pytest
import torch
from mamba3_testing import KERNELS

RECURRENT = {"mamba3_siso_fwd": "mamba3_siso_fwd_kernel", "mamba3_siso_bwd": "mamba3_siso_bwd_kernel_dqkv"}


@pytest.mark.parametrize("module", RECURRENT)
def test_only_blackwell_is_kept_to_one_stage(monkeypatch, module):
    kernel = getattr(KERNELS[module], RECURRENT[module])
    monkeypatch.setattr(kernel, "configs", getattr(kernel, "all_configs", kernel.configs))  # Other tests leave one
    monkeypatch.setattr(kernel, "nargs", {"Q": SimpleNamespace(device=torch.device("cuda", 0))}, raising=False)
    for major, stages in {9: {1, 2, 3}, 10: {1}, 12: {1}}.items():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, major=major: (major, 0))
        assert {config.num_stages for config in kernel.prune_configs({})} == stages
