"""The one line for a training script, in an environment that has neither patchstack nor torch."""

import json
import shutil

import pytest
from environments import GUARD
from support import ROOT

from patchstack.python.wheels import blob_id

NOT_TO_BE_IMPORTED = "raise SystemExit('the guard imported a package')\n"


def add(env, package, patched):
    files = {f"{package}/__init__.py": NOT_TO_BE_IMPORTED, f"{package}/kernel.py": "wide = True\n"}
    record = json.dumps({"files": {path: blob_id(text.encode()) for path, text in files.items()}})
    env.add(package, "1", files, **({"patchstack__json": record} if patched else {}))


@pytest.fixture
def guard(env):
    shutil.copy(ROOT / "patches/hooks/guard.py", env.site / "patchstack_guard.py")
    return env.guard


def test_the_line_is_the_one_in_the_docs():
    assert GUARD in (ROOT / "docs/training/doctor.md").read_text()


def test_only_untouched_builds_pass(env, guard):
    assert "mamba_ssm is not installed. Run: patchstack install" in guard()
    add(env, "mamba_ssm", patched=True)
    assert guard() == ""
    add(env, "causal_conv1d", patched=False)
    assert "causal_conv1d is not patchstack's build" in guard()
    (env.site / "mamba_ssm/kernel.py").write_text("wide = False\n")
    assert "kernel.py has changed" in guard()


@pytest.mark.slow
def test_the_cure_for_a_patched_checkout_works(mamba, env):
    for folder in env.site.glob("mamba_ssm*"):
        shutil.rmtree(folder)
    editable = json.dumps({"dir_info": {"editable": True}})
    env.add("mamba_ssm", "1.0", {"editable.pth": f"{mamba.apply()}\n"}, direct_url__json=editable)
    assert "holds every patch already" in mamba.install(env).out
    mamba.follow(env.guard())
    assert env.guard() == ""


def test_a_copy_beside_the_script_is_the_one_that_counts(env, guard):
    add(env, "mamba_ssm", patched=True)
    shutil.copytree(env.site / "mamba_ssm", env.links / "mamba_ssm")
    assert f"{env.links}/mamba_ssm is not patchstack's build" in guard()


def test_a_copy_that_the_script_puts_first_later_is_stopped_at_its_import(env, guard, tmp_path):
    add(env, "mamba_ssm", patched=True)
    (tmp_path / "causal_conv1d.py").write_text(NOT_TO_BE_IMPORTED)
    shutil.copytree(env.site / "mamba_ssm", tmp_path / "mamba_ssm")
    later = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import "
    assert "mamba_ssm is not patchstack's build, so it can go wrong on long sequences. Take" in guard(
        f"{later}mamba_ssm"
    )
    assert "causal_conv1d.py is not patchstack's build" in guard(f"{later}causal_conv1d")
    assert guard(f"{later}colorsys") == ""


@pytest.mark.parametrize(
    ("model", "condition", "setting", "cure"),
    [
        ("lazy_load_kernel('mamba-ssm')", "_kernels_available", "NO", "Uninstall `kernels`"),  # as 5.3
        ("lazy_load_kernel('mamba-ssm')", "_kernels_enabled", "YES", "USE_HUB_KERNELS=NO"),  # as 5.14
        ("lazy_load_kernel('mamba-ssm')", "_kernels_enabled", "NO", None),
        ("get_kernel('causal-conv1d')", "", "NO", "Uninstall `kernels`"),  # as 4.57
        ("", "_kernels_enabled", "YES", None),  # as 5.17
    ],
)
def test_the_hubs_kernels(env, guard, monkeypatch, model, condition, setting, cure):
    add(env, "mamba_ssm", patched=True)
    loader = f"def lazy_load_kernel(name):\n    if {condition}: ...\ndef other(): _kernels_enabled\n"
    files = {"__init__.py": "", "models/mamba2/modeling_mamba2.py": model, "integrations/hub_kernels.py": loader}
    env.add("transformers", "5", {f"transformers/{path}": text for path, text in files.items()})
    monkeypatch.setenv("USE_HUB_KERNELS", setting)
    assert guard() == ""
    add(env, "kernels", patched=False)
    assert cure in guard() if cure else guard() == ""


def test_the_hubs_kernels_by_default_in_from_pretrained(env, guard, monkeypatch):
    add(env, "mamba_ssm", patched=True)
    add(env, "kernels", patched=False)
    loading = 'use_kernels = kwargs.pop("use_kernels", {})\n'
    env.add(
        "transformers", "5", {"transformers/__init__.py": "", "transformers/modeling_utils.py": loading.format(False)}
    )
    assert guard() == ""
    (env.site / "transformers/modeling_utils.py").write_text(loading.format(None))
    assert "USE_HUB_KERNELS=NO" in guard()
    shutil.copytree(ROOT / "patches/training/files/mamba_ssm", env.site / "mamba_ssm", dirs_exist_ok=True)
    assert guard() == ""
    monkeypatch.setenv("MAMBA_TRANSFORMERS_HOOKS", "0")
    assert "USE_HUB_KERNELS=NO" in guard()
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    assert guard() == ""
