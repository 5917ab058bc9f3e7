"""`patchstack audit FILE.py:FUNCTION`, and every way to mistype it."""

import json
import os

import pytest

SCRIPT = """
import torch
import triton
import triton.language as tl

from widths import WIDTH

assert torch.cuda.is_available()
torch.cuda.get_device_name = lambda: "its own choice"
print("a library's banner")


@triton.jit
def fill(X, stride):
    tl.store(X + tl.program_id(0) * stride, 0.0)


def run(rows, batch=1):
    assert torch.cuda.get_device_name() == "its own choice"
    fill[(batch * rows,)](torch.empty(batch * rows, WIDTH, device="meta"), WIDTH)


def nothing():
    pass


def counted():
    run(torch.empty(1, dtype=torch.int32, device='cuda').item())
"""


@pytest.fixture
def script(project):
    folder = project.path / "é folder"
    folder.mkdir()
    (folder / "widths.py").write_text("WIDTH = 2**20")
    (folder / "step.py").write_text(SCRIPT, newline="\r\n")
    return "é folder/step.py"


def test_a_real_process_prints_one_document(project, script):
    env = os.environ | {"TRITON_INTERPRET": "1"}
    process = project.spawn("audit", f"{script}:run", "--set", "rows=2_049", "--json", env=env)
    out, err = process.communicate()
    assert process.returncode == 1, err
    assert b"leaked" not in err
    document = json.loads(out)
    assert list(document) == ["safe", "findings", "kernels", "not_analysed", "assumptions", "first_bad"]
    [finding] = document["findings"]
    assert finding | {"message": ""} == {
        "kind": "offset-wrap",
        "kernel": "fill",
        "file": str(project.path / script),
        "line": 15,
        "message": "",
        "source": "tl.store(X + tl.program_id(0) * stride, 0.0)",
        "program_id": [2048, 0, 0],
        "value": 2**31,
        "magnitude": None,
        "config": {},
    }


def test_verdicts(project, script):
    assert "run: safe in the 1 Triton kernel covered" in project.run("audit", f"{script}:run", "--set", "rows=2048").out
    assert "UNKNOWN" in project.run("audit", f"{script}:nothing").out
    text = project.run("audit", f"{script}:run", "--set", "rows=2049", code=1).out
    assert "step.py:15: error: offset-wrap in fill" in text
    assert "2,147,483,648 does not fit int32 in program (2048, 0, 0)" in text


def test_strict_fails_on_unknown(project, script):
    project.run("audit", f"{script}:nothing", "--strict", code=1)
    project.run("audit", f"{script}:run", "--set", "rows=2048", "--strict")


def test_a_read_can_be_stated(project, script):
    line = SCRIPT.splitlines().index("    run(torch.empty(1, dtype=torch.int32, device='cuda').item())") + 1
    assert "UNKNOWN" in project.run("audit", f"{script}:counted").out
    assert "counted: safe" in project.run("audit", f"{script}:counted", "--item", f"step.py:{line}=2,048").out
    project.run("audit", f"{script}:counted", "--item", f"step.py:{line}=2049", code=1)


def test_find(project, script):
    search = "audit", f"{script}:run", "--set", "batch=4", "--json", "--find"
    assert project.run(*search, "rows=1:4,194,304", code=1).json["first_bad"] == 513
    assert project.run(*search, "rows=1:512").json["first_bad"] is None


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ([], "name one thing"),
        (["STEP:run", "--model", "config.json"], "name one thing"),
        (["STEP"], "does not name a function"),
        (["missing.py:run"], "no such file"),
        (["STEP:walk"], "It has: run, nothing, counted."),
        (["STEP:run"], "missing a required argument: 'rows'"),
        (["STEP:run", "--set", "rows=1", "--set", "row=1"], "unexpected keyword argument 'row'"),
        (["STEP:run", "--set", "rows=1.5"], "is not NAME=INT"),
        (["STEP:run", "--set", "rows=-1"], "run(rows=-1) raised RuntimeError"),
        (["STEP:run", "--find", "rows=5"], "is not NAME=LO:HI"),
        (["STEP:run", "--find", "rows=5:4"], "is empty"),
        (["STEP:run", "--find", "rows=1:4", "--set", "rows=1"], "both --set and --find"),
        (["STEP:run", "--item", "step.py=4"], "is not FILE:LINE=N"),
        (["STEP:run", "--fix", "step.py"], "cannot write a patch to step.py"),
        (["STEP:run", "--any-layout"], "only with --fix"),
        (["STEP:run", "--tp", "2"], "--tp goes only with --model"),
        (["STEP:run", "--stock"], "--stock goes only with --model"),
        (["--model", "config.json", "--set", "rows=1"], "--set goes only with FILE.py:FUNCTION"),
    ],
)
def test_bad_input(project, script, args, problem):
    ran = project.run("audit", *(arg.replace("STEP", script) for arg in args), code=2)
    assert problem in ran.err
    assert not ran.out


def test_a_file_that_does_not_import(project, script):
    (project.path / script).write_text("import no_such_library")
    assert "No module named 'no_such_library'" in project.run("audit", f"{script}:run", code=2).err
