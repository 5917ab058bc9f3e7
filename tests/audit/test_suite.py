"""`pytest --triton-audit` on a small library, whose tests are written as such tests are."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT

LIBRARY = """
import torch
import triton
import triton.language as tl

assert torch.cuda.is_available()


@triton.jit
def helper(X):
    tl.store(X, 0.0)


@triton.jit
def rows(X, stride, BLOCK: tl.constexpr):
    helper(X + tl.program_id(0) * stride + tl.arange(0, BLOCK))


@triton.jit
def sound(X, stride):
    helper(X + tl.program_id(0).to(tl.int64) * stride)


@triton.jit
def capped(X, stride):
    helper(X + tl.program_id(0) * stride)


@triton.jit
def heavy(X, Other, stride):
    helper(X + tl.program_id(0) * stride)


@triton.jit
def literal(X, stride):
    helper(X + tl.program_id(0) * stride)


@triton.jit
def unrolled(X, STEPS: tl.constexpr):
    for _ in tl.static_range(STEPS):
        helper(X)


@triton.jit
def unused(X):
    helper(X)


def plain(X):
    jitted_inner(X)


def inner(X):
    tl.store(X, 0.0)


by_call = triton.jit(do_not_specialize=["X"])(plain)
jitted_inner = triton.jit(inner)


def by_rows(x):
    rows[(len(x),)](x, x.stride(0), triton.next_power_of_2(x.shape[1]))
    sound[(len(x),)](x, x.stride(0))
    return x * x.sum().item()


def with_limits(x):
    if max(x.shape) > 4096:
        raise ValueError("too large")
    capped[(len(x),)](x, x.stride(0))
    return x
"""
TESTS = """
import unittest

import pytest
import torch

from lib import ops


def assert_same(a, b):
    if not torch.allclose(a, b) or (a != b).any():
        raise AssertionError("they differ")


@pytest.mark.parametrize("tokens, width", [(1, 1), (4, 1024), (7, 99)])
def test_rows(tokens, width):
    x = torch.randn(tokens, width).to("cuda")
    assert x.min() > 100
    assert_same(x, x + 1)
    torch.testing.assert_close(ops.by_rows(x), x)


@pytest.mark.parametrize("shape", [(2, 2, 2)])
def test_no_one_size_is_enough(shape):
    assert ops.with_limits(torch.ones(shape, device="cuda")).sum() == 0


@pytest.mark.parametrize("tokens", [4])
def test_too_heavy(tokens):
    x = torch.ones(tokens, 2**20, device="cuda")
    ops.heavy[(tokens,)](x, torch.ones(tokens, 2**25, device="cuda").double(), 2**20)


@pytest.mark.parametrize("steps", [3])
def test_unrolled(steps):
    ops.unrolled[(1,)](torch.ones(steps, device="cuda"), steps)


class TestLiterals(unittest.TestCase):
    def test_it(self):
        x = torch.ones(3, 64, device="cuda")
        reference = x.no_such_method()
        ops.literal[(len(x),)](x, x.stride(0))
        self.assertEqual(x, reference)
"""


def run_pytest(folder, *args, code):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), "src", os.environ.get("PYTHONPATH", "")])}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-p", "patchstack.pytest_plugin", *args]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    files = {"src/lib/__init__.py": "", "src/lib/ops.py": LIBRARY, "tests/test_ops.py": TESTS, "pytest.ini": ""}
    for name, text in (files | {"tests/test_absent.py": "import no_such_package"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def text(library):
    files = [f"--triton-audit-{name}=out.{name}" for name in ("json", "sarif", "fix")]
    return run_pytest(library, "--triton-audit", *files, code=1)


@pytest.fixture(scope="module")
def result(library, text):
    return json.loads((library / "out.json").read_text())


def fault_in(result, kernel):
    [fault] = [fault for fault in result["faults"] if fault["finding"]["kernel"] == kernel]
    return fault


def test_the_smallest_shape_is_found(result):
    sizes = {"tokens": 4, "width": 1024} | fault_in(result, "rows")["sizes"]
    assert 2**31 < sizes["tokens"] * sizes["width"] <= 2**31 + sizes["tokens"] + sizes["width"]


def test_sizes_grow_together_within_the_librarys_limits(result):
    sizes = fault_in(result, "capped")["sizes"]
    assert len(sizes) == 3 and max(sizes.values()) <= 4096


def test_numbers_in_the_tests_source_grow_too(result):
    assert fault_in(result, "literal")["sizes"].keys() <= {"every 3", "every 64"}


def test_a_shape_that_fits_no_gpu_is_said_to(result, text):
    assert (fault_in(result, "heavy")["sizes"], fault_in(result, "heavy")["fits_a_gpu"]) == ({"tokens": 2049}, False)
    assert "which fits no GPU" in text


def test_what_was_covered_and_what_was_not(result, text):
    assert result["never_launched"] == ["lib/ops.py:plain", "lib/ops.py:unused"]
    assert result["only_small"] == ["lib/ops.py:unrolled"]
    assert "lib/ops.py:sound" in result["past_edge"]
    assert "Kernels analysed: 6 of 8 (75%)" in text
    assert ["ops.py" in gap["subject"] for gap in result["not_analysed"]] == [True]  # Its .item(), and no test's.
    assert "No module named 'no_such_package'" in str(result["failed_tests"])
    assert "2 repeated" in text
    assert "passed" not in text


def test_sarif(library, text):
    [run] = json.loads((library / "out.sarif").read_text())["runs"]
    assert sorted(result["level"] for result in run["results"]) == ["error"] * 3 + ["warning"]
    place = run["results"][0]["locations"][0]["physicalLocation"]
    assert place["artifactLocation"]["uri"] == "src/lib/ops.py"
    assert "* stride" in LIBRARY.splitlines()[place["region"]["startLine"] - 1]


def test_the_patch(library, text):
    assert "Values widened: 4" in text
    subprocess.run(["git", "apply", "--check", library / "out.fix"], cwd=library / "src", check=True)


def test_a_baseline_accepts_old_findings_and_no_new_one(library, text):
    options = "--triton-audit", "--triton-audit-baseline=accepted.json", "tests/test_ops.py"
    run_pytest(library, *options, "-k", "test_rows", "--triton-audit-accept", code=0)
    source, accepted = library / "src/lib/ops.py", library / "accepted.json"
    source.write_text("\n\n" + LIBRARY)
    accepted.write_text(accepted.read_text(), "utf-8-sig", newline="\r\n")
    try:
        shown = run_pytest(library, *options, "-k", "test_rows or enough", code=1)
    finally:
        source.write_text(LIBRARY)
    assert "offset-wrap in capped" in shown
    assert "offset-wrap in rows" not in shown


def test_unless_asked_for_it_loads_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test_it(): assert not {'torch', 'z3', 'patchstack.audit'} & set(sys.modules)"
    )
    assert "1 passed" in run_pytest(tmp_path, code=0)
    assert "goes only with --triton-audit" in run_pytest(tmp_path, "--triton-audit-sarif=out", code=4)
