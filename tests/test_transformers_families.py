"""Every Mamba family of transformers gives the same numbers on our packages as on its own PyTorch code."""

import os
import shutil
import subprocess
import sys

import pytest
import transformers_families
from support import ROOT


def differences(results, reference):
    """What went wrong in each family: an error, or the tensors that are off by more than rounding."""
    found = {}
    for family, result in results.items():
        assert reference[family]["error"] is None, reference[family]["error"]
        if result["error"]:
            found[family] = result["error"]
            continue
        for name, want in reference[family]["tensors"].items():
            got = result["tensors"].get(name)
            if got is None or not (got - want).abs().max() <= 1e-3 * want.abs().max() + 1e-7:
                found.setdefault(family, []).append(name)
    return found


def families_that_launched(results, module):
    return [family for family, result in results.items() if any(name.startswith(module) for name in result["kernels"])]


@pytest.mark.parametrize(
    "mamba_version, conv_version",
    [(None, None), pytest.param("2.2.4", "1.5.2", marks=pytest.mark.slow)],
    ids=["newest", "oldest"],
)
def test_nine_families_with_and_without_our_causal_conv1d(project, real_sdists, tmp_path, mamba_version, conv_version):
    torch = pytest.importorskip("torch")
    shutil.copytree(ROOT / "patches", project.patches)
    mamba, conv = tmp_path / "mamba", tmp_path / "conv"
    project.run("apply", "--dest", mamba, *(["--upstream", mamba_version] if mamba_version else []))
    project.run(
        "--stack", "causal-conv1d", "apply", "--dest", conv, *(["--upstream", conv_version] if conv_version else [])
    )

    command = [sys.executable, transformers_families.__file__, tmp_path, "", mamba, f"{mamba}:{conv}"]
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    reference, alone, together = (torch.load(tmp_path / f"{number}.pt") for number in range(3))

    assert differences(alone, reference) == {}
    assert differences(together, reference) == {}
    # Transformers falls back to its own code without a word, and would then be compared with itself.
    every = list(transformers_families.FAMILIES)
    assert len(every) == 9
    assert families_that_launched(reference, "") == []
    assert families_that_launched(alone, "mamba_ssm") == every
    assert families_that_launched(together, "mamba_ssm") == every
    assert families_that_launched(together, "causal_conv1d.triton_kernels.backward") == every
