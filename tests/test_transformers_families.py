"""Every Mamba family of transformers gives the same numbers on our packages as on its own PyTorch code,
and trains right with adapters, padding and packing."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import transformers_families
from manual import block
from support import ROOT

USER_ENVIRONMENT = dict(os.environ)  # with the user's settings for pip, which the fixtures hide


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


@pytest.fixture
def trees(real_project, tmp_path):
    """Both patched packages, as entries of PYTHONPATH."""
    pytest.importorskip("torch")
    real_project.run("apply", "--dest", tmp_path / "mamba")
    real_project.run("--stack", "causal-conv1d", "apply", "--dest", tmp_path / "conv")
    return [tmp_path / "mamba", tmp_path / "conv"]


def python(path, *args, **variables):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "CUDA_VISIBLE_DEVICES": "", **variables}
    env |= {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    return run.stdout.splitlines()[-1]


def doctor(path, **variables):
    patched = json.dumps({"mamba_ssm": {"patched": True}})
    hook = ROOT / "patches/hooks/doctor.py"
    return json.loads(python(path, hook, "fine-tuning", PATCHSTACK_PACKAGES=patched, **variables))


def test_doctor_finds_that_all_nine_train_right(trees):
    answer = doctor(trees)
    assert (answer["state"], "in 9 families" in answer["detail"]) == ("ok", True), answer


@pytest.mark.slow
def test_doctor_finds_the_faults_when_the_hooks_are_off(trees):
    answer = doctor(trees, MAMBA_TRANSFORMERS_HOOKS="0")
    assert (answer["state"], answer["fix"]) == ("fail", "unset MAMBA_TRANSFORMERS_HOOKS")
    assert f"packed documents see each other in {', '.join(transformers_families.FAMILIES)};" in answer["detail"]
    assert "adapters are skipped in Mamba, FalconMamba, Jamba" in answer["detail"]


def test_the_fine_tuning_example_prints_what_its_page_shows(trees):
    pytest.importorskip("trl")
    assert python(trees, ROOT / "examples/fine_tune.py") in block("docs/training/fine-tuning.md", "adapters", "text")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["", "==5.15.1", "==5.3.0", "==4.57.6"])
def test_adapters_padding_and_packing_on_other_releases(trees, tmp_path, version):
    """The first is whatever is newest today, so the weekly job tries each release as it appears."""
    release = f"transformers{version}"
    # Triton's interpreter needs numpy<2.4.
    install = [sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path / "site", release, "numpy<2.4"]
    subprocess.run(install, check=True, env=USER_ENVIRONMENT)
    tests = sorted(trees[0].glob("tests/test_transformers_*.py"))
    variables = {"TRITON_INTERPRET": "1", "MAMBA_TEST_THOROUGHLY": "1"}
    python([tmp_path / "site", *trees], "-m", "pytest", "-q", "-k", "not gpu", *tests, **variables)
