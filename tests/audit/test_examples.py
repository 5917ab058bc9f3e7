"""The audit's verdict on each example, and then the kernels themselves run at the edges that it names."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import manual
import pytest
from support import ROOT, Project

from patchstack.audit import audit, find
from patchstack.audit.target import load_module


@pytest.fixture(scope="module")
def attention():
    return load_module(ROOT / "examples/two_pass_attention.py")


@pytest.fixture(scope="module")
def cdist():
    return load_module(ROOT / "examples/cdist_backward.py")


@pytest.fixture(scope="module")
def ran():
    env = os.environ | {"TRITON_INTERPRET": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "examples"), env.get("PYTHONPATH", "")])
    script = Path(__file__).with_name("run_examples.py")
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("keys", "magnitude"), [(4096, 511.75), (8192, 255.875), (4097, 65504 / 129)])
def test_fp16_partial_is_a_warning_with_its_magnitude(attention, keys, magnitude):
    report = audit(attention.fp16, keys=keys)
    [finding] = report.findings
    assert (finding.kind, finding.kernel, finding.magnitude) == ("narrowing", "partial_kernel", magnitude)
    assert finding.source.startswith("tl.store(Partials")
    assert not report.errors


@pytest.mark.parametrize(("form", "queries"), [("bf16", 1), ("one_pass", 100_000), ("repaired", 100_000)])
def test_other_forms_pass(attention, form, queries):
    report = audit(getattr(attention, form), queries=queries)
    assert report.safe
    assert not report.findings


def test_running_confirms_the_magnitude(ran):
    assert ran["narrowing"] == [
        {"two_pass": 511, "repaired": 511, "one_pass": 511},
        {"two_pass": math.inf, "repaired": 512, "one_pass": 512},
    ]


def test_partials_offset_wraps_where_running_does(attention, ran):
    report = find(attention.bf16, "queries", 4096, 100_000)
    assert report.first_bad == 8193
    assert {finding.kernel for finding in report.errors} == {"partial_kernel", "merge_kernel"}
    assert ran["partials"] == [0, 128, 0]  # Stray stores at 8,192 queries, at 8,193, and at 8,193 when repaired.


def test_cdist_has_both_edges(cdist):
    by_rows = find(cdist.stock, "rows", 1000, 20_000, batch=2, columns=32)
    by_batch = find(cdist.stock, "batch", 1, 100, rows=8192, columns=1)
    assert (by_rows.first_bad, by_batch.first_bad) == (8192, 32)
    assert [finding.source.split()[0] for finding in by_rows.findings] == ["entry_size"]
    assert [finding.source.split()[0] for finding in by_batch.findings] == ["pair"]
    assert audit(cdist.repaired, batch=2, rows=8192, columns=32).safe
    assert audit(cdist.repaired, batch=32, rows=8192, columns=1).safe


def test_running_confirms_the_cdist_edges(ran):
    assert ran["cdist_error"] == 0
    assert [strays > 0 for strays in ran["cdist"]] == [False, True, False, True]
    assert ran["cdist_repaired"] == [0, 0, 0, 0]


def test_the_search_in_the_docs():
    (command,) = manual.commands(manual.block("docs/fork/audit.md", "--find"))
    assert "queries from 1 to 100,000: safe" in Project(ROOT).run(*command).out


def test_the_docs_pytest_example_tells_a_wrap_from_its_repair(attention):
    example = manual.block("docs/fork/audit.md", "report.safe", "python")
    exec(example, {"step": lambda tokens: attention.repaired(queries=tokens)})
    with pytest.raises(AssertionError, match="offset-wrap in partial_kernel"):
        exec(example, {"step": lambda tokens: attention.bf16(queries=tokens)})
