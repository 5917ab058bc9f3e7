"""The real kernels, compiled for Hopper with no GPU: they compile, and their machine code has no race."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, git

pytestmark = pytest.mark.slow


def survey(tree, case, **env):
    command = [sys.executable, ROOT / "benchmarks/gpu/register_races.py", tree, "--match", case]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_stock_races_and_the_stack_does_not(real_project):
    work = real_project.apply()
    patched = survey(work, "combined scan, bfloat16$")
    assert patched.returncode == 0, patched.stdout + patched.stderr
    git(work, "checkout", "upstream")
    stock = survey(work, "combined scan, bfloat16$")
    assert stock.returncode == 1
    assert "RACE combined scan, bfloat16: _chunk_scan_bwd_dstates_kernel" in stock.stdout


def test_the_fast_scan_compiles_on_the_oldest_triton_that_it_serves(real_project, tmp_path):
    oldest = tmp_path / "oldest-triton"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", oldest, "triton==3.5.0"], check=True
    )
    found = survey(real_project.apply(), "fast scan, bfloat16$", PYTHONPATH=str(oldest))
    assert found.returncode == 0, found.stderr
    assert re.search(r"Triton 3.5.0: 0 of [1-9]\d* compiled kernels race", found.stdout)
