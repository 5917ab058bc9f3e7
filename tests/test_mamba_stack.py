"""The real stack on the real releases. `patchstack test --prove` runs the patches' own tests."""

import ast
import os
import re
import runpy
import subprocess
import sys
from collections import Counter

import pytest
from support import ROOT, git, snapshot, tree_id

from patchstack.engine.replay import replaying
from patchstack.stack import store

VERSIONS = ["2.2.4", "2.2.5", "2.2.6.post3", "2.3.0", "2.3.1", "2.3.2.post1"]
INDEPENDENT = ["build", "ssd-chunk-state", "ssd-stacked", "norm-activation", "torch-compile-autotune"]
LAYER_SERIES = ["convolution", "mamba1-fixes", "packing", "decoding", "layer-fixes"]
HELPER = "test-helpers/kernel-testing.patch"


@pytest.mark.parametrize("version", VERSIONS)
def test_the_stack_and_each_series_alone_apply(real_project, version):
    stack = store.load(real_project.patches)
    with replaying(stack) as replay:
        pin = stack.manifest.pin(version)
        for name in stack.manifest.series:
            steps = replay.apply(pin, stack.select([name], pin)).steps
            series = {step.patch.series for step in steps}
            assert (name in series) == any(patch.variant(pin) for patch in stack.in_series(name)), name
            assert name not in INDEPENDENT or series - {"test-helpers"} == {name}
        whole = replay.apply(pin)
        for path in {path for step in whole.steps for path in step.change if path.endswith(".py")}:
            ast.parse(replay.objects.read(whole.tree[path].blob), path)


A_STEP = """
import importlib, sys, torch
from long_draws import running

with running(kernels=True):
    from mamba_ssm.models.mixer_seq_simple import MambaConfig, MambaLMHeadModel

    for name in sys.argv[1:]:
        importlib.import_module(name)
    for layer in dict(layer="Mamba1", d_state=2), dict(layer="Mamba2", d_state=16, headdim=16, chunk_size=16):
        model = MambaLMHeadModel(MambaConfig(d_model=8, n_layer=1, vocab_size=8, ssm_cfg=layer))
        model(torch.arange(8)[None]).logits.square().sum().backward()
        assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_every_pin_imports_and_trains(real_project, version):
    """A patch applies cleanly even where it uses something that only a later release has."""
    pytest.importorskip("torch")
    work = real_project.apply("--upstream", version)
    changed = git(work, "diff", "--name-only", "--diff-filter=AM", "upstream", "--", "mamba_ssm/*.py").split()
    needs_an_extra = re.compile("tilelang|conv1d_guard")
    modules = [path.removesuffix(".py").replace("/", ".") for path in changed if not needs_an_extra.search(path)]
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": "tests"}

    run = subprocess.run([sys.executable, "-c", A_STEP, *modules], cwd=work, env=env, capture_output=True, text=True)

    assert modules and run.returncode == 0, run.stderr


def test_git_am_takes_the_patches_and_export_changes_no_byte(real_project):
    stack, before = store.load(real_project.patches), snapshot(real_project.patches)
    work = real_project.apply("--upstream", stack.manifest.base)
    expected = tree_id(work)
    git(work, "reset", "--hard", "upstream")
    whole = real_project.run("quilt", "--upstream", stack.manifest.base, "--dest", "whole", "--json").json["patches"]
    git(work, "am", *(real_project.path / "whole" / name for name in whole))
    assert tree_id(work) == expected
    assert real_project.run("export", "--from", work, "--json").json["files"] == []
    assert snapshot(real_project.patches) == before


def test_every_patch_says_where_it_stands_upstream():
    variants = [variant for patch in store.load(ROOT / "patches").patches for variant in patch.variants]
    assert variants
    assert [variant.path for variant in variants if not variant.meta.trailers("Upstream-Status")] == []


def changed_lines(variant):
    lines = variant.diff.text.decode().splitlines()
    return [line for line in lines if line.startswith(("+", "-"))]


def test_a_variant_that_changes_the_same_lines_as_another_is_needed(real_project):
    """Such a one differs only in the lines around its own. That is worth a file only if the merge stops at them."""
    stack = store.load(real_project.patches)
    for patch in stack.patches:
        changes = {variant.path: changed_lines(variant) for variant in patch.variants}
        for path in [path for path in changes if path.count("/") == 2]:
            if list(changes.values()).count(changes[path]) > 1:
                pin = stack.manifest.pin(path.split("/")[1])
                without = stack.edited({path: None})
                with replaying(without) as replay, pytest.raises(Exception, match=f"{patch.name} conflicts"):
                    replay.apply(pin, without.with_needs([without.by_name[patch.name]], pin))


@pytest.mark.parametrize("name", ["", "causal-conv1d"])
def test_each_added_file_has_one_owner(real_sdists, name):
    """So what lies in files/ is what users get."""
    stack = store.load(store.folder_of(ROOT / "patches", name))
    with replaying(stack) as replay:
        for pin in stack.manifest.pins:
            applied = replay.apply(pin)
            added = Counter(path for step in applied.steps for path in step.change if path not in applied.base.tree)
            assert added
            assert [path for path, patches in added.items() if patches > 1] == []


def test_each_patch_applies_with_only_what_it_depends_on(real_project):
    """As in its pull request."""
    stack = store.load(real_project.patches)
    pin = stack.manifest.base_pin
    with replaying(stack) as replay:
        for patch in stack.patches:
            if patch.variant(pin):
                assert replay.apply(pin, stack.with_needs([patch], pin)).steps[-1].patch == patch


def test_tests_share_one_helper_and_leave_no_stub():
    stack = store.load(ROOT / "patches")
    for patch in stack.patches:
        for variant in patch.variants if patch.name != HELPER else ():
            added = "\n".join(line[1:] for line in changed_lines(variant) if line.startswith("+"))
            assert not re.search(
                r"(?m)^(sys\.modules\.setdefault|def (reserve|interpreter|smallest_config)\()", added
            ), variant.path
            if re.search(r"(?m)^from helpers\b", added):
                assert stack.by_name[HELPER] in stack.with_needs([patch]), variant.path


@pytest.mark.parametrize("version", VERSIONS)
def test_the_differential_test_brings_every_layer_fix_along(version):
    """`--series fast-scan` gets the layer fixes through this patch, whose draws may meet any of their faults."""
    stack = store.load(ROOT / "patches")
    pin = stack.manifest.pin(version)
    brought = stack.with_needs([stack.by_name["layer-fixes/differential-test.patch"]], pin)
    fixes = [patch for name in LAYER_SERIES for patch in stack.in_series(name) if patch.variant(pin)]
    assert [patch.name for patch in fixes if patch not in brought] == []


def test_no_call_is_refused_that_stock_gets_right(real_project, tmp_path):
    work, stock = real_project.apply(), tmp_path / "stock"
    git(work, "worktree", "add", "--detach", stock, "upstream")
    kinds = ["cu_seqlens_of_rows", "decoding_with_numbers", "learned_state", "derivatives", "signed_steps"]
    draw = ["--extensions=stand-in", "--draws=1", f"--families={len(kinds)}", *(f"--kind={kind}" for kind in kinds)]

    run = subprocess.run(
        [sys.executable, "tests/test_layer_paths.py", "--stock", stock, *draw], cwd=work, capture_output=True, text=True
    )

    assert run.returncode == 0, run.stdout + run.stderr
    assert len(re.findall(r"(?m)^refused .* In stock, .* is off by", run.stdout)) == 4, run.stdout


@pytest.mark.slow
def test_inductor_numbers_the_documents_of_a_transposed_seq_idx(real_project):
    """On the CPU, torch 2.13 writes C++ that does not compile for a padded comparison of such a tensor."""
    torch = pytest.importorskip("torch")
    number_documents = runpy.run_path(real_project.apply() / "mamba_ssm/utils/packing.py")["number_documents"]
    seq_idx = torch.tensor([[7, 7, 0, 7, 7], [3, 4, 4, -1, -1]]).t().contiguous().t()
    assert torch.compile(number_documents, fullgraph=True)(seq_idx).tolist() == [[0, 0, 1, 2, 2], [0, 1, 1, ~1, ~1]]
