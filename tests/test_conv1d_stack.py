"""The causal-conv1d stack on the real releases. `patchstack --stack causal-conv1d test --prove` runs its own tests."""

import json
import shutil
import zipfile

import pytest
from support import ROOT, snapshot

from patchstack.stack import store

VERSIONS = ["1.5.2", "1.5.3.post1", "1.6.0", "1.6.1", "1.6.2.post1", "1.7.0"]
STACK = ("--stack", "causal-conv1d")
ULTRA = ROOT / "examples/nemotron-3-ultra.json"


@pytest.fixture
def conv(project, real_sdists):
    shutil.copytree(ROOT / "patches", project.patches)
    return project


@pytest.mark.parametrize("version", VERSIONS)
def test_every_patch_applies_and_the_package_is_marked(conv, version):
    applied = conv.run(*STACK, "apply", "--upstream", version, "--dest", "work", "--json").json
    assert len(applied["patches"]) == len(store.load(conv.patches / "causal-conv1d").patches)
    package = (conv.path / "work/causal_conv1d/__init__.py").read_text()
    assert f'__version__ = "{version}"' in package
    assert "\nHAS_64BIT_OFFSETS = True\n" in package


def test_export_changes_no_byte(conv):
    before = snapshot(conv.patches)
    conv.run(*STACK, "apply", "--dest", "work")
    assert conv.run(*STACK, "export", "--from", conv.path / "work", "--json").json["files"] == []
    assert snapshot(conv.patches) == before


def test_the_wheel_is_pure_python_and_holds_the_kernels(conv):
    wheel = conv.run(*STACK, "build", "--json").json["wheel"]
    assert wheel.endswith("-py3-none-any.whl")
    assert "causal_conv1d/triton_kernels/backward.py" in zipfile.ZipFile(wheel).namelist()


def test_bench_says_why_it_needs_the_extension(conv, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("")  # Spares the import of the real one, and hides its extensions.
    (tmp_path / "causal_conv1d_cuda.py").write_text("raise ImportError('not built')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "runs only on torch and its compiled extension" in conv.run(*STACK, "bench", code=2).err


def test_the_audit_finds_the_kernels_safe_and_sees_a_narrowed_one(conv):
    def audit(tree):
        sizes = ["--batch", 4, "--seqlen", 1_000_000, "--packed", 2]
        process = conv.spawn(*STACK, "audit", "--model", ULTRA, *sizes, "--tree", tree, "--json")
        out, _ = process.communicate()
        return process.returncode, json.loads(out)

    conv.run(*STACK, "apply", "--dest", "work")
    code, report = audit("work")
    assert (code, report["findings"], len(report["kernels"])) == (0, [], 4)

    blocks = conv.path / "work/causal_conv1d/triton_kernels/blocks.py"
    blocks.write_text(blocks.read_text().replace("tl.int64", "tl.int32"))
    code, report = audit("work")
    assert code == 1
    assert "_causal_conv1d_fwd_walk_kernel" in {finding["kernel"] for finding in report["findings"]}


def test_the_audit_says_why_it_cannot_read_stock(conv):
    process = conv.spawn(*STACK, "audit", "--model", ULTRA, "--stock")
    assert b"only its CUDA C++ kernels" in process.communicate()[1]
    assert process.returncode == 2
