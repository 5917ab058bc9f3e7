"""`patchstack audit --model` on real releases, and the edges that were measured on a GPU."""

import json
import shutil
import subprocess
import sys

import manual
import pytest
from support import ROOT

from patchstack.audit.analysis.check import check
from patchstack.audit.host.record import record
from patchstack.audit.model import DRIVER, Answer
from patchstack.audit.plot import draw
from patchstack.audit.report import Report
from patchstack.audit.target import load_module
from patchstack.commands.audit_model import release
from patchstack.stack import store

ULTRA = ROOT / "examples/nemotron-3-ultra.json"
MAMBA2_1_3B = {"d_model": 2048, "n_layer": 48, "ssm_cfg": {"layer": "Mamba2"}, "fused_add_norm": True}
GATED_NORM = "_layer_norm_fwd_1pass_kernel"


@pytest.fixture(scope="module")
def driver():
    return load_module(ROOT / "patches" / DRIVER)


def wrapping(run, batch, seqlen, only=None):
    launches = record(run, {"batch": batch, "seqlen": seqlen}).launches
    report = check(launch for launch in launches if only in (None, launch.kernel))
    assert report.kernels
    assert not report.not_analysed
    return {finding.kernel for finding in report.findings if finding.kind == "offset-wrap"}


def test_stock_has_the_edges_that_a_gpu_showed(driver, real_sdists):
    model = driver.read(json.loads(ULTRA.read_text()))
    with release(store.load(ROOT / "patches"), "2.3.2.post1", stock=True) as (_, tree), driver.using(tree):
        assert wrapping(model.inference, 1, 61_231, GATED_NORM) == set()
        assert wrapping(model.inference, 1, 61_232, GATED_NORM) == {GATED_NORM}
        assert wrapping(model.inference, 1, 61_312) == {GATED_NORM}
        assert wrapping(model.inference, 1, 61_313) == {GATED_NORM, "_chunk_cumsum_fwd_kernel"}
        assert wrapping(model.inference, 4, 40_960, "_chunk_cumsum_fwd_kernel")
        assert not wrapping(model.training, 1, 131_072, "_state_passing_bwd_kernel")
        assert wrapping(model.training, 1, 131_073, "_state_passing_bwd_kernel")
    assert "mamba_ssm" not in sys.modules


def test_the_patched_release_is_safe(project, real_sdists):
    (project.path / "examples").symlink_to(ROOT / "examples")
    (command,) = manual.commands(manual.blocks("docs/audit.md")[0])
    document = project.run(*command, "--json").json
    assert (document["batch"], document["seqlen"]) == (64, 2**19)
    assert document["findings"] == []
    assert {mode: result["safe"] for mode, result in document["modes"].items()} == {"inference": True, "training": True}
    assert "_state_passing_bwd_kernel" in document["modes"]["training"]["kernels"]
    assert "_state_passing_bwd_kernel" not in document["modes"]["inference"]["kernels"]
    assert "causal-conv1d" in [gap["subject"] for gap in document["not_analysed"]]


def test_longest_safe_lengths_and_their_plot(project, upstream):
    upstream.commit({"file": "text"}, tag="v1")
    project.start(upstream, "v1")
    (project.path / "config.json").write_text('\ufeff{"width": 1048576}\r\n')
    command = "audit", "--model", "config.json", "--tree", ".", "--batch", 2
    assert "has no audit_model.py" in project.run(*command, code=2).err
    shutil.copy(ROOT / "tests/audit/toy_model.py", project.patches / DRIVER)
    text = project.run(*command, "--plot", "lengths.svg", code=1).out
    assert "inference, batch 2, every length up to 4,096 tokens: safe" in text
    assert "training, batch 2, the longest safe length is 1,024; at 1,025 tokens: UNSAFE" in text
    assert "training, batch 64, the longest safe length is 32;" in text
    assert "longest safe length (tokens)" in (project.path / "lengths.svg").read_text()
    document = project.run(*command, "--json", code=1).json
    assert (document["first_bad"], document["modes"]["training"]["longest_safe"]) == (1025, 1024)


def test_a_title_is_not_read_as_mathematics(tmp_path):
    draw([Answer("training", 1, 9, Report(first_bad=9), 8)], r"on $\no$", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("config", "width"),
    [
        (json.loads(ULTRA.read_text()), 35_072),
        ({"model_type": "nemotron_h", "hidden_size": 2688, "mamba_num_heads": 64, "mamba_n_groups": 4}, 9280),
        ({"model_type": "Mamba2", "hidden_size": 4096}, 18_560),
        (MAMBA2_1_3B, 8512),
        ({"d_model": 384, "ssm_cfg": {"layer": "Mamba2", "d_state": 256, "expand": 4}}, 3608),
    ],
)
def test_configs_give_the_projections_width(driver, config, width):
    assert driver.read(config).width == width


@pytest.mark.parametrize(
    ("content", "args", "problem"),
    [
        ("{", [], "config.json: Expecting"),
        ("[]", [], "does not hold a JSON object"),
        ('{"model_type": "llama"}', [], "its model_type is 'llama'"),
        ('{"d_model": 768}', [], "no other layer"),
        ('{"model_type": "mamba2", "n_groups": "8"}', [], "n_groups is '8', not a positive integer"),
        ('{"model_type": "mamba2", "n_groups": 7}', [], "do not divide into 7 groups"),
        ('{"model_type": "mamba2"}', ["--tree", "missing"], "missing"),
        ('{"model_type": "mamba2"}', ["--tree", "."], "No module named 'mamba_ssm.modules'"),
        ('{"model_type": "mamba2"}', ["--tree", ".", "--stock"], "--tree takes the place of"),
        ('{"model_type": "mamba2"}', ["--plot", "plot.bmp"], "End the name with .png or .svg"),
        ('{"model_type": "mamba2"}', ["--plot", "plot.png", "--seqlen", "9"], "takes no --seqlen"),
    ],
)
def test_bad_input(project, content, args, problem):
    (project.path / "config.json").write_text(content)
    assert problem in project.run("audit", "--model", "config.json", *args, code=2).err


@pytest.mark.slow
def test_the_longest_safe_length_on_stock(project, real_sdists):
    modes = project.run("audit", "--model", ULTRA, "--stock", "--json", code=1).json["modes"]
    assert [result["longest_safe"] for result in modes.values()] == [61_231, 61_231]


@pytest.mark.slow
@pytest.mark.parametrize("sweep", ["pins", "widenings"])
def test_sweep(sweep):
    done = subprocess.run(
        [sys.executable, "benchmarks/audit_sweep.py", sweep], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
