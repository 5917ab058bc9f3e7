"""`patchstack audit --model` on real releases, and the edges that were measured on a GPU."""

import json
import shutil
import subprocess
import sys
from importlib import import_module

import manual
import pytest
import torch
from support import ROOT

from patchstack.audit.analysis.check import check
from patchstack.audit.host.record import record
from patchstack.audit.report import Report
from patchstack.audit.sampling import thinned
from patchstack.audit.target import load_module
from patchstack.cli.audit_plot import draw
from patchstack.commands.audit_damage import damage_in
from patchstack.commands.audit_model import DRIVER, Answer, Model, release
from patchstack.stack import store

ULTRA = ROOT / "examples/nemotron-3-ultra.json"
ULTRA_CONFIG = json.loads(ULTRA.read_text())
MAMBA2_1_3B = {"d_model": 2048, "n_layer": 48, "ssm_cfg": {"layer": "Mamba2"}, "fused_add_norm": True}
MAMBA1_2_8B = {"d_model": 2560, "n_layer": 64, "ssm_cfg": {}, "fused_add_norm": True}
MAMBA3 = {"d_model": 2048, "ssm_cfg": {"layer": "Mamba3", "d_state": 128, "is_mimo": False}}
MIMO = {"d_model": 2048, "ssm_cfg": {"layer": "Mamba3", "is_mimo": True, "chunk_size": 16}}
JAMBA = {"model_type": "jamba", "hidden_size": 8192, "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2}
GATED_NORM, CONVOLUTION = "_layer_norm_fwd_1pass_kernel", "causal_conv1d_addressing"


@pytest.fixture(scope="module")
def driver():
    return load_module(ROOT / "patches/hooks" / DRIVER)


def wrapping(run, batch, seqlen, only=None):
    launches = record(run, {"batch": batch, "seqlen": seqlen}).launches
    report = check(launch for launch in launches if only in (None, launch.kernel))
    assert report.kernels
    assert not report.not_analysed
    return {finding.kernel for finding in report.findings if finding.kind == "offset-wrap"}


def damage(model, mode, batch, seqlen):
    launches = thinned(record(model.modes[mode], {"batch": batch, "seqlen": seqlen}).launches)
    found = damage_in(check(launches), launches, lambda t: model.tokens_per_step(t, batch, seqlen), batch, seqlen)
    return found.results, found.batch_row, found.token


def test_stock_has_the_edges_that_a_gpu_showed(driver, real_sdists):
    model = driver.read(ULTRA_CONFIG)
    with release(store.load(ROOT / "patches"), "2.3.2.post1", stock=True) as (_, tree), driver.using(tree):
        assert wrapping(model.inference, 1, 61_231, GATED_NORM) == set()
        assert wrapping(model.inference, 1, 61_232, GATED_NORM) == {GATED_NORM}
        assert wrapping(model.inference, 1, 61_312) == {GATED_NORM}
        assert wrapping(model.inference, 1, 61_313) == {GATED_NORM, "_chunk_cumsum_fwd_kernel"}
        assert wrapping(model.inference, 4, 40_960, "_chunk_cumsum_fwd_kernel")
        assert not wrapping(model.training, 1, 131_072, "_state_passing_bwd_kernel")
        assert wrapping(model.training, 1, 131_073, "_state_passing_bwd_kernel")
        assert not wrapping(model.inference, 1, 122_448, CONVOLUTION)
        assert wrapping(model.inference, 1, 122_497, CONVOLUTION)
        assert damage(model, "inference", 1, 70_000) == (["outputs"], 0, 61_231)
        assert damage(model, "training", 8, 16_384) == (["outputs", "gradients"], 3, 12_079)
        packed = driver.read(ULTRA_CONFIG, packed=16)
        assert wrapping(packed.inference, 1, 131_072, "_chunk_state_varlen_kernel")
    assert "mamba_ssm" not in sys.modules


def test_the_patched_release_is_safe(project, real_sdists):
    (project.path / "examples").symlink_to(ROOT / "examples")
    (command,) = manual.commands(manual.block("docs/training/audit-model.md", "--batch 64"))
    document = project.run(*command, "--json").json
    assert (document["batch"], document["seqlen"]) == (64, 2**19)
    assert document["findings"] == []
    assert {mode: result["safe"] for mode, result in document["modes"].items()} == {"inference": True, "training": True}
    assert "dx_kernel" in document["modes"]["training"]["kernels"]  # The fast scan's.
    assert "dx_kernel" not in document["modes"]["inference"]["kernels"]
    assert "causal-conv1d" in [gap["subject"] for gap in document["not_analysed"]]


def answers(stack, tree, folder, config, batch, seqlen, **options):
    (folder / "config.json").write_text(json.dumps(config))
    model = Model(stack, folder / "config.json", options)
    with model.on(tree):
        return [answer.report for answer in model.answers(batch, seqlen)]


def test_the_other_scans_of_the_patched_release_are_safe(driver, real_sdists, tmp_path, monkeypatch):
    stack = store.load(ROOT / "patches")
    with release(stack, "2.3.2.post1", stock=False) as (_, tree):
        for config, fast_scan, kernel in (
            (JAMBA, "", "backward_kernel"),
            (MAMBA3, "", "mamba3_siso_bwd_kernel_dqkv"),
            (ULTRA_CONFIG, "0", "_state_passing_bwd_kernel"),
        ):
            monkeypatch.setenv("MAMBA_FAST_SCAN", fast_scan)
            inference, training = answers(stack, tree, tmp_path, config, 2, 2**20)
            assert inference.safe and training.safe, (inference, training)
            assert kernel in training.kernels
        with driver.using(tree):
            for model in map(driver.read, (MAMBA3, MIMO)):
                assert model.width == model.layer().in_proj.out_features


@pytest.mark.parametrize(("config", "scan"), [(JAMBA, "selective_scan_cuda"), (MIMO, "Mamba-3's MIMO scan")])
def test_a_scan_that_is_not_in_triton_is_never_called_safe(config, scan, real_sdists, tmp_path):
    stack = store.load(ROOT / "patches")
    with release(stack, "2.3.2.post1", stock=True) as (_, tree):
        for report in answers(stack, tree, tmp_path, config, 1, 64):
            assert [gap.subject for gap in report.not_analysed] == [scan]


def test_longest_safe_lengths_and_their_plot(project, upstream):
    upstream.commit({"file": "text"}, tag="v1")
    project.start(upstream, "v1")
    (project.path / "config.json").write_text('\ufeff{"width": 1048576}\r\n')
    command = "audit", "--model", "config.json", "--tree", ".", "--batch", 2
    assert "has no hooks/audit_model.py" in project.run(*command, code=2).err
    shutil.copy(ROOT / "tests/audit/toy_model.py", project.patches / DRIVER)
    text = project.run(*command, "--plot", "lengths.svg", code=1).out
    assert "inference, batch 2, every length up to 4,096 tokens: safe" in text
    assert "training, batch 2, the longest safe length is 1,024; at 1,025 tokens: UNSAFE" in text
    assert "training, batch 64, the longest safe length is 32;" in text
    assert "The layer's output is wrong" in text
    assert "<!-- 1,024 -->" in (project.path / "lengths.svg").read_text()
    assert "unexpected keyword argument 'tp'" in project.run(*command, "--tp", 2, code=2).err
    document = project.run(*command, "--json", code=1).json
    assert (document["first_bad"], document["modes"]["training"]["longest_safe"]) == (1025, 1024)


def test_a_title_is_not_read_as_mathematics(tmp_path):
    draw({r"$\no$": [Answer("training", 1, 9, Report(first_bad=9), 8)]}, r"on $\no$", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("config", "width"),
    [
        (ULTRA_CONFIG, 35_072),
        (ULTRA_CONFIG | {"model_type": "Nemotron_H", "mamba_n_groups": 4}, 34_048),
        (MAMBA2_1_3B, 8512),
        (MAMBA1_2_8B, 10_240),
        ({"d_model": 384, "ssm_cfg": {"layer": "Mamba2", "d_state": 256, "expand": 4}}, 3608),
    ],
)
def test_configs_give_the_projections_width(driver, config, width):
    assert driver.read(config).width == width


@pytest.mark.parametrize(
    ("family", "mixer", "options"),
    [
        ("mamba2", "Mamba2Mixer", {}),
        ("nemotron_h", "NemotronHMamba2Mixer", {}),
        ("bamba", "BambaMixer", {"mamba_n_groups": 2}),
        ("granitemoehybrid", "GraniteMoeHybridMambaLayer", {"mamba_n_heads": 64}),
        ("falcon_h1", "FalconH1Mixer", {"mamba_d_ssm": 3072}),
        ("falcon_h1", "FalconH1Mixer", {"mamba_d_ssm": None}),
        ("zamba2", "Zamba2MambaMixer", {"n_mamba_heads": 80}),
        ("mamba", "MambaMixer", {"expand": 3}),
        ("falcon_mamba", "FalconMambaMixer", {}),
        ("jamba", "JambaMambaMixer", {}),
    ],
)
def test_a_familys_widths_are_those_of_its_layer_in_transformers(driver, family, mixer, options):
    config = import_module("transformers").AutoConfig.for_model(family, **options)
    with torch.device("meta"):
        layer = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), mixer)(config, layer_idx=0)
    saved = json.loads(config.to_json_string())
    for form in (saved, saved | {"mamba_d_head": "auto", "mamba_headdim": None}):
        model = driver.read(form)
        assert (model.width, model.conv_channels) == (layer.in_proj.out_features, layer.conv1d.in_channels)


@pytest.mark.parametrize(
    ("options", "width"), [({"tp": 8}, 4384), ({"tp": 2, "cp": 4}, 4384), ({"tp": 8, "cp": 4}, 1288)]
)
def test_one_rank(driver, options, width):
    assert driver.read(ULTRA_CONFIG, **options).width == width


@pytest.mark.parametrize(
    ("content", "args", "problem"),
    [
        ("{", [], "config.json: Expecting"),
        ("[]", [], "does not hold a JSON object"),
        ('{"model_type": "llama"}', [], "its model_type is 'llama'"),
        ('{"d_model": 768, "ssm_cfg": {"layer": "Mamba4"}}', [], "names the layer Mamba4"),
        ('{"model_type": "jamba", "hidden_size": 64}', [], "it lacks mamba_d_state, mamba_d_conv, mamba_expand"),
        (MAMBA1_2_8B, ["--tp", "3"], "5120 channels do not divide among 3 ranks"),
        ('{"model_type": "bamba", "hidden_size": 64}', [], "it lacks mamba_n_heads, mamba_d_state, mamba_n_groups"),
        (ULTRA_CONFIG, ["--tp", "3"], "do not divide among 3 ranks"),
        (ULTRA_CONFIG | {"n_groups": "8"}, [], "n_groups is '8', not a positive integer"),
        (ULTRA_CONFIG | {"n_groups": 7}, [], "do not divide into 7 groups"),
        (ULTRA_CONFIG, ["--tree", "missing"], "missing"),
        (ULTRA_CONFIG, ["--tree", "."], "No module named 'mamba_ssm.modules'"),
        (ULTRA_CONFIG, ["--tree", ".", "--stock"], "--tree takes the place of"),
        (ULTRA_CONFIG, ["--plot", "plot.bmp"], "End the name with .png or .svg"),
        (ULTRA_CONFIG, ["--plot", "plot.png", "--seqlen", "9"], "takes no --seqlen"),
    ],
)
def test_bad_input(project, content, args, problem):
    (project.path / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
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
