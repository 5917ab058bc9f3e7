"""The workflow's test step runs the regression tests, and none that needs a GPU."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

WORKFLOW = Path(__file__).resolve().parents[1] / ".github" / "workflows" / "regression-tests.yaml"

FILES = {
    "test_kernel.py": "import os\ndef test_cpu(): assert os.environ['TRITON_INTERPRET'] == '1'\n"
    "def test_gpu(): assert 0",
    "test_regressed.py": "def test_regressed(): assert 0",
    "test_determinism.py": "raise RuntimeError('no CUDA')",
    "test_generation.py": "raise RuntimeError('no CUDA')",
    "ops/triton/test_ssd.py": "raise RuntimeError('no CUDA')",
}


def test_a_regression_fails_the_step(tmp_path):
    assert WORKFLOW.is_file()
    step = yaml.safe_load(WORKFLOW.read_text())["jobs"]["cpu"]["steps"][-1]
    for name, text in FILES.items():
        (tmp_path / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tests" / name).write_text(text)
    env = {**os.environ, "TRITON_INTERPRET": "0", **step["env"]}

    command = [sys.executable, *shlex.split(step["run"])[1:]]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert run.returncode == 1
    assert "FAILED tests/test_regressed.py" in run.stdout
    assert "1 failed, 1 passed, 1 deselected in" in run.stdout
