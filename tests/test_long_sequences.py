"""The example of "Long sequences", and the longer checks of pieces and ranks. The proofs run the quick ones."""

import os
import subprocess
import sys

import pytest
from manual import block
from support import ROOT

pytestmark = pytest.mark.slow


def python(project, tree, *args, **variables):
    pytest.importorskip("torch")
    project.run("apply", "--dest", tree)
    env = os.environ | {"PYTHONPATH": str(tree), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", **variables}
    run = subprocess.run([sys.executable, *args], env=env, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    return run.stdout


def test_the_example_learns_what_lies_on_another_rank(real_project, tmp_path):
    _, *args = block("docs/training/long-sequences.md", "examples/long_sequences.py").split()
    printed = python(real_project, tmp_path / "mamba", "-m", "torch.distributed.run", *args)
    assert float(printed.split()[-1]) < 0.7  # Guessing gives 1.39


def test_all_families_more_draws_and_three_and_four_ranks(real_project, tmp_path):
    names = "test_pieces.py", "test_pieces_transformers.py", "test_context_parallel.py"
    tests = [tmp_path / "mamba/tests" / name for name in names]
    variables = {"MAMBA_TEST_THOROUGHLY": "1", "TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = python(real_project, tmp_path / "mamba", "-m", "pytest", "-vk", "not gpu", *tests, **variables)
    assert "test_on_the_cpu[draws-4] PASSED" in printed
