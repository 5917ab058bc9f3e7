"""use_context_parallel on real processes. rank_checks.py has the checks. MAMBA_TEST_THOROUGHLY=1 adds more ranks."""

import subprocess
import sys

import pytest
import rank_checks
import torch
from helpers import INTERPRET
from long_draws import THOROUGH


def as_rank(rank, size, check, folder):
    rank_checks.run([check], rank=rank, world_size=size, init_method=(folder / "store").as_uri())


@pytest.mark.parametrize("size", [2, 3, 4] if THOROUGH else [2])
@pytest.mark.parametrize("check", rank_checks.CHECKS)
def test_on_the_cpu(interpreter, check, size, tmp_path):
    torch.multiprocessing.start_processes(as_rank, (size, check, tmp_path), size, start_method="fork")


@pytest.mark.skipif(INTERPRET, reason="needs a GPU")
def test_two_ranks_on_a_gpu():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, rank_checks.__file__], check=True, timeout=1200)
