"""The causal-conv1d stack on the real releases. `patchstack --stack causal-conv1d test --prove` runs its own tests."""

import json
import zipfile

import pytest
from support import ROOT, snapshot

from patchstack.stack import store

VERSIONS = ["1.5.2", "1.5.3.post1", "1.6.0", "1.6.1", "1.6.2.post1", "1.7.0"]
STACK = ("--stack", "causal-conv1d")
ULTRA = ROOT / "examples/nemotron-3-ultra.json"


@pytest.mark.parametrize("version", VERSIONS)
def test_every_patch_applies_and_the_package_is_marked(real_project, version):
    applied = real_project.run(*STACK, "apply", "--upstream", version, "--dest", "work", "--json").json
    expected = [patch.name for patch in store.load(real_project.patches / "stacks/causal-conv1d").patches]
    if version == "1.5.2":  # Its extension knows no padding
        expected.remove("call-fixes/extension-padding.patch")
    assert [patch["name"] for patch in applied["patches"]] == expected
    package = (real_project.path / "work/causal_conv1d/__init__.py").read_text()
    assert f'__version__ = "{version}"' in package
    assert "\nHAS_64BIT_OFFSETS = True\n" in package


def test_export_changes_no_byte(real_project):
    before = snapshot(real_project.patches)
    real_project.run(*STACK, "apply", "--dest", "work")
    assert real_project.run(*STACK, "export", "--from", real_project.path / "work", "--json").json["files"] == []
    assert snapshot(real_project.patches) == before


def test_the_wheel_is_pure_python_and_holds_the_kernels(real_project):
    wheel = real_project.run(*STACK, "build", "--json").json["wheel"]
    assert wheel.endswith("-py3-none-any.whl")
    assert "causal_conv1d/triton_kernels/backward.py" in zipfile.ZipFile(wheel).namelist()


def test_bench_says_why_it_needs_the_extension(real_project, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("")  # Spares the import of the real one, and hides its extensions.
    (tmp_path / "causal_conv1d_cuda.py").write_text("raise ImportError('not built')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "runs only on torch and its compiled extension" in real_project.run(*STACK, "bench", code=2).err


def test_the_audit_finds_the_kernels_safe_and_sees_a_narrowed_one(real_project):
    def audit(tree):
        sizes = ["--batch", 4, "--seqlen", 1_000_000, "--packed", 2]
        process = real_project.spawn(*STACK, "audit", "--model", ULTRA, *sizes, "--tree", tree, "--json")
        out, _ = process.communicate()
        return process.returncode, json.loads(out)

    real_project.run(*STACK, "apply", "--dest", "work")
    code, report = audit("work")
    assert (code, report["findings"], len(report["kernels"])) == (0, [], 4)

    blocks = real_project.path / "work/causal_conv1d/triton_kernels/blocks.py"
    blocks.write_text(blocks.read_text().replace("tl.int64", "tl.int32"))
    code, report = audit("work")
    assert code == 1
    assert "_causal_conv1d_fwd_walk_kernel" in {finding["kernel"] for finding in report["findings"]}


def test_the_audit_says_why_it_cannot_read_stock(real_project):
    process = real_project.spawn(*STACK, "audit", "--model", ULTRA, "--stock")
    assert b"only its CUDA C++ kernels" in process.communicate()[1]
    assert process.returncode == 2
