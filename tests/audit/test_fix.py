"""`audit --fix`: which casts it chooses, how it writes them, and what takes the patch."""

import subprocess
import sys
import textwrap

import pytest
import torch
from support import ROOT

from patchstack.audit import audit
from patchstack.audit.fix import mend
from patchstack.audit.host.record import record
from patchstack.audit.target import load_module

MODULE = """import torch
import triton
import triton.language as tl


@triton.jit
def offset_of(row, stride):
    return row * stride


@triton.jit
def kernel(X, Slots, rows, stride, small, WIDE: tl.constexpr):
{body}


def run(rows=2049):
    slots = torch.empty(4, dtype=torch.int32, device="cuda")
    kernel[rows, 4](torch.empty(rows, 2**20, device="cuda"), slots, rows, 2**20, 16, 2**20)
"""

# A kernel's body, then each piece of it that must change, with what it becomes.
CASES = {
    "only the id that wraps": (
        "row, part = tl.program_id(0), tl.program_id(1)\nX += row * stride + part * small\ntl.store(X, 0.0)",
        {"X += row *": "X += tl.cast(row, tl.int64) *"},
    ),
    "an id, where it is multiplied": (
        "tl.store(X + tl.program_id(0) * stride, 0.0)",
        {"tl.program_id(0)": "tl.program_id(0).to(tl.int64)"},
    ),
    "one value on several lines": (
        "row = tl.program_id(0)\ntl.store(X + row * stride, 0.0)\ntl.store(X + row * WIDE, 0.0)",
        {"X + row *": "X + tl.cast(row, tl.int64) *"},
    ),
    "where a tile starts": (
        "block = tl.program_id(0)\nlanes = block * 2 + tl.arange(0, 2)\n"
        "tl.store(X + lanes * stride, 0.0, mask=lanes < rows)",
        {"= block * 2": "= tl.cast(block, tl.int64) * 2"},
    ),
    "in the file's own style": (
        "tl.store(X + tl.cast(small, tl.int64) + tl.program_id(0) * stride, 0.0)  # é",
        {"tl.program_id(0)": "tl.cast(tl.program_id(0), tl.int64)"},
    ),
    "a loaded index": (
        "slot = tl.load(Slots + tl.program_id(1))\ntl.store(X + slot * stride, 0.0)",
        {"X + slot *": "X + tl.cast(slot, tl.int64) *"},
    ),
    "a loop's counter": (
        "for row in range(rows):\n    tl.store(X + row * stride, 0.0)",
        {"X + row *": "X + tl.cast(row, tl.int64) *"},
    ),
    "outside Python's min": (
        "for row in range(rows):\n    tl.store(X + min(row * 2, rows - 1) * stride, 0.0)",
        {"* stride, 0.0": "* tl.cast(stride, tl.int64), 0.0"},
    ),
    "a running offset": (
        "offset = 0\nfor _ in range(rows):\n    tl.store(X + offset, 0.0)\n    offset += stride",
        {"offset = 0": "offset = tl.cast(0, tl.int64)"},
    ),
    "a size, with no id": (
        "tl.store(X + (rows - 1) * stride, 0.0)\ntl.store(X + (rows - 1) * WIDE, 0.0)",
        {"(rows - 1)": "(tl.cast(rows, tl.int64) - 1)"},
    ),
    "a scalar, and not the tile": (
        "lanes = tl.arange(0, 4096)\ntl.store(X + lanes * WIDE, 0.0, mask=lanes < rows)",
        {"* WIDE": "* tl.cast(WIDE, tl.int64)"},
    ),
    "a narrowing cast": (
        "offset = (tl.program_id(0).to(tl.int64) * stride).to(tl.int32)\ntl.store(X + offset, 0.0)",
        {".to(tl.int32)": ".to(tl.int64)"},
    ),
    "in a helper": (
        "tl.store(X + offset_of(tl.program_id(0), stride), 0.0)",
        {"return row *": "return tl.cast(row, tl.int64) *"},
    ),
    "an id that must stay 32-bit": (
        "row = tl.program_id(0)\nblock = tl.make_tensor_descriptor(X + row * stride, [16, 16], [16, 1], [16, 16])\n"
        "block.store([row % 2, 0], tl.zeros([16, 16], tl.float32))",
        {"X + row *": "X + tl.cast(row, tl.int64) *"},
    ),
    "a wrap in data": (
        "tl.store(X, 1.0 / (rows * stride))",
        {"(rows *": "(tl.cast(rows, tl.int64) *"},
    ),
}


def written(folder, body, newline="\n"):
    file = folder / "my kernels.py"
    file.write_text(MODULE.format(body=textwrap.indent(body, "    ")).rstrip(), "utf-8", newline=newline)
    return file


def fixed(file, **options):
    """The result, once git has applied its patch."""
    before = file.read_bytes()
    fix = mend(record(load_module(file).run, {}).launches, file.with_name("fix.patch"), **options)
    assert file.read_bytes() == before
    if fix.patch:
        subprocess.run(["git", "apply", "--whitespace=nowarn", fix.patch], cwd=file.parent, check=True)
    return fix


@pytest.mark.parametrize("case", CASES)
def test_the_fewest_casts(case, tmp_path, isolated):
    body, changes = CASES[case]
    file = written(tmp_path, body, newline="\r\n" if "style" in case else "\n")
    expected = file.read_bytes()
    for old, new in changes.items():
        expected = expected.replace(old.encode(), new.encode())
    fix = fixed(file)
    assert file.read_bytes().decode() == expected.decode()
    assert (fix.casts, fix.left, fix.not_analysed) == (1, [], [])
    report = audit(load_module(file).run)
    assert report.safe and not report.findings


def test_any_layout_widens_base_offsets_and_no_tile(tmp_path, isolated):
    body = "row, part = tl.program_id(0), tl.program_id(1)\n"
    body += "tl.store(X + row * stride + part * small + tl.arange(0, 4) * small, 0.0)"
    file = written(tmp_path, body)
    assert fixed(file, any_layout=True).casts == 2
    assert (
        "tl.cast(row, tl.int64) * stride + tl.cast(part, tl.int64) * small + tl.arange(0, 4) * small"
        in file.read_text()
    )


def test_any_layout_widens_the_same_index_in_branches_that_were_not_launched(tmp_path, isolated):
    body = "row = tl.program_id(0)\nif WIDE == 16:\n    Slots += row * small\n    tl.store(Slots, row * 2)\n"
    file = written(tmp_path, body + "tl.store(X + row * stride, 0.0)")
    fixed(file, any_layout=True)
    assert "Slots += tl.cast(row, tl.int64) * small" in file.read_text()
    assert "tl.store(Slots, row * 2)" in file.read_text()


DESCRIPTOR = "tl.make_tensor_descriptor(X, [16, 16], [16, 1], [16, 16]).load([{}, 0])"
ROW, STORE = "row = tl.program_id(0)\n", "\ntl.store(X + offset, 0.0)"
# Each has a branch for WIDE == 16, which the audited call does not take; and whether a cast is safe for it.
BRANCHES = {
    "the id in a descriptor": (
        f"{ROW}if WIDE == 16:\n    {DESCRIPTOR.format('row')}\noffset = row * stride{STORE}",
        True,
    ),
    "the id, replaced": (
        f"{ROW}if WIDE == 16:\n    if row < 4:\n        row = tl.load(Slots + row)\noffset = row * stride{STORE}",
        True,
    ),
    "the product in a load": (
        f"{ROW}offset = row * stride\nif WIDE == 16:\n    for _ in range(rows):\n"
        f"        X += offset\n        offset += tl.load(Slots + offset, mask=offset < 4){STORE}",
        True,
    ),
    "the product in a descriptor": (
        f"{ROW}offset = row * stride\nif WIDE == 16:\n    {DESCRIPTOR.format('offset + 1')}{STORE}",
        False,
    ),
    "the product, replaced": (
        f"{ROW}offset = row * stride\nif WIDE == 16:\n    if row < 4:\n        offset = tl.load(Slots + row){STORE}",
        False,
    ),
    "a helper's result": (
        f"{ROW}offset = offset_of(row, stride)\nif WIDE == 16:\n    {DESCRIPTOR.format('offset_of(row, 2)')}{STORE}",
        False,
    ),
    "after a return": (
        f"{ROW}offset = row * stride{STORE}\nif WIDE != 16:\n    return\n{DESCRIPTOR.format('offset')}",
        False,
    ),
}


@pytest.mark.parametrize("case", BRANCHES)
def test_branches_that_were_not_launched_still_compile(case, tmp_path, isolated):
    def other_branch():
        x, slots = torch.empty(4096, device="cuda"), torch.empty(4, dtype=torch.int32, device="cuda")
        load_module(file).kernel[(4,)](x, slots, 4, 16, 16, 16)

    body, can_be_mended = BRANCHES[case]
    file = written(tmp_path, body)
    fix = fixed(file)
    assert (bool(fix.mended), bool(fix.left)) == (can_be_mended, not can_be_mended)
    assert audit(other_branch).kernels == ["kernel"]


def test_what_no_cast_mends_is_listed(tmp_path, isolated):
    file = written(tmp_path, "tl.store(Slots, tl.program_id(0) * stride)")
    file.write_text(file.read_text().replace("kernel[rows, 4]", "kernel[rows, 65536]"))
    fix = fixed(file)
    assert (fix.patch, {finding.kind for finding in fix.left}) == (None, {"data-wrap", "grid-limit"})
    assert str(fix).count("Not mended") == 2


def test_the_command_writes_a_patch_that_import_takes(project, upstream, monkeypatch):
    body, _ = CASES["only the id that wraps"]
    files = {"pkg/__init__.py": "", "pkg/ops/rows.py": MODULE.format(body=textwrap.indent(body, "    "))}
    upstream.commit(files, tag="v1")
    project.start(upstream, "v1")
    (project.path / "step.py").write_text("from pkg.ops.rows import run")
    monkeypatch.syspath_prepend(upstream.path)
    command = "audit", "step.py:run", "--find", "rows=1:8192", "--fix", "wraps.patch"
    fix = project.run(*command, "--json", code=1).json["fix"]
    for name in ("pkg", "pkg.ops", "pkg.ops.rows"):
        del sys.modules[name]
    assert (fix["patch"], fix["casts"], len(fix["mended"]), fix["left"]) == ("wraps.patch", 1, 1, [])
    project.run("import", "offsets", "wraps.patch")
    project.run("apply", "--dest", "tree")
    assert "tl.cast(row, tl.int64) * stride" in (project.path / "tree/pkg/ops/rows.py").read_text()


@pytest.mark.slow
def test_the_fix_of_stock_mamba_passes_the_stacks_own_tests(real_sdists):
    done = subprocess.run([sys.executable, "benchmarks/audit_fix.py"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
