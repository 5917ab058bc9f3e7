"""Whose kernels each framework reaches. The frameworks here are laid out as the real ones are, and are never run."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT

MIXER = """
try:
    from causal_conv1d import causal_conv1d_fn
    from mamba_ssm.ops import {name}
except ImportError:
    pass
from .mamba_ssm import its_own
"""
FAILS = "raise SystemExit('a framework was imported')\n"


def ask(env, *name, patched=("mamba_ssm", "causal_conv1d"), stack=""):
    known = {one: {"patched": one in patched, "cure": f"cure {one}"} for one in ("mamba_ssm", "causal_conv1d")}
    command = [env.python, "-B", ROOT / "patches" / stack / "hooks/doctor.py", *name]
    said = subprocess.check_output(command, env=os.environ | {"PATCHSTACK_PACKAGES": json.dumps(known)}, cwd=env.links)
    return json.loads(said)


@pytest.fixture
def megatron(env):
    files = {"__init__.py": FAILS, "ssm/mamba_mixer.py": MIXER.format(name="scan"), "ssm/ops/ssd_combined.py": ""}
    env.add("megatron_core", "0.21", {f"megatron/core/{path}": text for path, text in files.items()})
    env.add(
        "mamba_ssm", "1", {"mamba_ssm/__init__.py": "", "mamba_ssm/ops/__init__.py": "", "mamba_ssm/ops/scan.py": ""}
    )
    return env.site / "megatron/core/ssm/mamba_mixer.py"


def test_megatron_trains_with_this_install(env, megatron):
    absent = ask(env, "megatron")
    assert (absent["state"], absent["fix"]) == ("fail", "cure causal_conv1d")

    env.add("causal_conv1d", "1", {"causal_conv1d/__init__.py": "causal_conv1d_fn = None\n"})
    answer = ask(env, "megatron")
    assert answer["state"] == "ok"
    assert "its inference has its own copy of the scan, in megatron/core/ssm/ops" in answer["detail"]

    stock = ask(env, "megatron", patched=["mamba_ssm"])
    assert (stock["state"], stock["fix"]) == ("fail", "cure causal_conv1d")
    assert ask(env, "megatron", patched=["causal_conv1d"], stack="stacks/causal-conv1d")["state"] == "ok"

    megatron.write_text(MIXER.format(name="newer"))
    assert "lacks: mamba_ssm.ops.newer" in ask(env, "megatron")["detail"]


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_server_with_its_own_copy_is_not_vouched_for(env, server):
    assert server not in ask(env)["checks"]
    own = "from .mamba_ssm import softplus\n# Adapted from mamba_ssm\n"
    env.add(server, "1.0", {f"{server}/__init__.py": FAILS, f"{server}/ops/ssd_combined.py": own})
    assert server in ask(env)["checks"]
    answer = ask(env, server, patched=[])
    assert answer["state"] == "warn"
    assert f"1.0 runs its own copy, in {server}/ops" in answer["detail"]


def test_a_route_that_cannot_be_followed_is_not_ok(env):
    env.add("vllm", "1.0", {"vllm/__init__.py": FAILS, "vllm/mamba_mixer.py": "scan = load_by_name()\n"})
    assert ask(env, "vllm")["state"] == "warn"
    env.add("transformers", "9", {"transformers/__init__.py": ""})
    assert ask(env, "transformers")["state"] == "warn"
    env.add("kernels", "1", {"kernels/__init__.py": ""})
    assert ask(env, "transformers")["state"] == "fail"


def test_cdist_is_only_advisory(env):
    listed = ask(env)
    assert listed["advisory"] == [name for name in listed["probes"] if name.startswith("cdist")] != []


@pytest.fixture
def real(env, project, real_sdists):
    """The real, patched mamba_ssm beside this environment's torch and transformers."""
    shutil.copytree(ROOT / "patches", project.patches)
    (env.site / "real.pth").write_text(f"{sysconfig.get_path('platlib')}\n{project.apply()}\n")
    return project.path / "work"


def test_transformers_and_a_stock_convolution(env, real):
    stock = "def causal_conv1d_fn(x): ...\ndef causal_conv1d_update(x): ...\n"
    env.add("causal_conv1d", "1", {"causal_conv1d/__init__.py": stock})
    answer = ask(env, "transformers", patched=["mamba_ssm"])
    assert (answer["state"], answer["fix"]) == ("fail", "cure causal_conv1d")


@pytest.mark.slow
def test_transformers_takes_the_hubs_kernels_without_the_hooks(env, real, monkeypatch):
    monkeypatch.setenv("MAMBA_TRANSFORMERS_HOOKS", "0")
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    answer = ask(env, "transformers")
    assert (answer["state"], answer["fix"]) == ("fail", "export USE_HUB_KERNELS=NO")


@pytest.mark.slow
def test_a_setting_of_the_fast_scan_that_would_raise(env, real, monkeypatch):
    monkeypatch.setenv("MAMBA_FAST_SCAN", "fast")
    answer = ask(env, "mamba2-scan")
    assert (answer["state"], answer["fix"]) == ("fail", "unset MAMBA_FAST_SCAN")


def test_an_entry_point_that_would_raise(env, real):
    with (real / "mamba_ssm/ops/selective_scan_interface.py").open("a") as source:
        source.write("selective_scan_cuda = None\n")
    answer = ask(env, "import")
    assert answer["state"] == "fail"
    assert "a model would raise, in selective_scan_fn" in answer["detail"]


OLD_HUB = ["tokenizers==0.22.1", "huggingface_hub==0.36.0"]
NEW_HUB = ["tokenizers==0.22.1", "huggingface_hub==1.5.0", "httpx==0.28.1", "httpcore==1.0.9"]
RELEASES = {  # what each needs, what `doctor` says of it, and which families take the Hub's kernels if they can
    "4.48.3": (["tokenizers==0.21.4", OLD_HUB[1]], "ok", ""),
    "4.57.6": (OLD_HUB, "ok", "Mamba-1"),
    "5.0.0": (NEW_HUB, "warn", "Mamba-2 and Mamba-1"),
    "5.1.0": (NEW_HUB, "warn", "Mamba-2 and Mamba-1"),
    "5.2.0": (NEW_HUB, "warn", "Mamba-2 and Mamba-1"),
    "5.3.0": (NEW_HUB, "ok", "Mamba-2 and Mamba-1"),
}
USER_ENVIRONMENT = dict(os.environ)  # with the user's settings for pip, which the fixtures hide


def fetched(folder, *requirements):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([*command, *requirements], check=True, env=USER_ENVIRONMENT)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("version", RELEASES)
def test_real_releases_of_transformers(env, project, real_sdists, tmp_path, version):
    needs, state, hub = RELEASES[version]
    release = fetched(tmp_path / "release", f"transformers=={version}", *needs)
    rest = tmp_path / "rest"  # this environment's packages, without the one that leads to the Hub
    rest.mkdir()
    for entry in os.scandir(sysconfig.get_path("platlib")):
        if not entry.name.startswith("kernels"):
            (rest / entry.name).symlink_to(entry.path)
    (env.site / "real.pth").write_text(f"{release}\n{tmp_path / 'hub'}\n{rest}\n")
    shutil.copytree(ROOT / "patches", project.patches)
    env.uv_pip("install", "--no-deps", "-r", project.run("build", "--all", "--json").json["requirements"])

    answer = ask(env, "transformers")
    assert (answer["state"], "transformers>=5.3" in answer["fix"]) == (state, state == "warn"), answer
    assert ask(env, "transformers", patched=["mamba_ssm"])["fix"] == "cure causal_conv1d"
    assert env.guard() == ""

    fetched(tmp_path / "hub", "kernels==0.11.7")
    answer = ask(env, "transformers")
    assert f"the Hub's unpatched kernels for {hub}," in answer["detail"] if hub else answer["state"] == "ok", answer
    assert bool(env.guard()) == bool(hub)
