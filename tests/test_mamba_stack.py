"""The real stack on the real releases. `patchstack test --prove` runs the patches' own tests."""

import ast
import shutil

import pytest
from support import ROOT, git, snapshot, tree_id

from patchstack.engine.replay import replaying
from patchstack.stack import store

VERSIONS = ["2.2.4", "2.2.5", "2.2.6.post3", "2.3.0", "2.3.1", "2.3.2.post1"]
INDEPENDENT = ["ssd-chunk-state", "ssd-stacked", "norm-activation", "torch-compile-autotune"]


@pytest.fixture
def mamba(project, real_sdists):
    shutil.copytree(ROOT / "patches", project.patches)
    return project


@pytest.mark.parametrize("version", VERSIONS)
def test_the_stack_and_each_series_alone_apply(mamba, version):
    stack = store.load(mamba.patches)
    with replaying(stack) as replay:
        pin = stack.manifest.pin(version)
        for name in stack.manifest.series:
            series = {step.patch.series for step in replay.apply(pin, stack.select([name])).steps}
            assert series == {name} if name in INDEPENDENT else name in series
        whole = replay.apply(pin)
        for path in {path for step in whole.steps for path in step.change if path.endswith(".py")}:
            ast.parse(replay.objects.read(whole.tree[path].blob), path)


def test_git_am_takes_the_patches_and_export_changes_no_byte(mamba):
    stack, before = store.load(mamba.patches), snapshot(mamba.patches)
    work = mamba.apply("--upstream", stack.manifest.base)
    expected = tree_id(work)
    git(work, "reset", "--hard", "upstream")
    git(work, "am", *(mamba.patches / patch.name for patch in stack.patches if patch.edition(stack.manifest.base_pin)))
    assert tree_id(work) == expected
    assert mamba.run("export", "--from", work, "--json").json["files"] == []
    assert snapshot(mamba.patches) == before


def test_every_patch_says_where_it_stands_upstream():
    editions = [edition for patch in store.load(ROOT / "patches").patches for edition in patch.editions]
    assert editions
    assert [edition.path for edition in editions if not edition.meta.trailers("Upstream-Status")] == []
