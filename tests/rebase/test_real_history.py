"""The real stack, on a git repository made of the six real sdists."""

import re
import shutil

import pytest
from support import ROOT, git

from patchstack.engine.replay import replaying
from patchstack.git.objects import advance
from patchstack.stack import mail, manifest, store

VERSIONS = ["2.2.4", "2.2.5", "2.2.6.post3", "2.3.0", "2.3.1", "2.3.2.post1"]
SOME = ["ssd-chunk-state/chunk-state-offsets.patch", "build/lazy-transformers.patch"]


@pytest.fixture
def real(real_sdists):
    with replaying(store.load(ROOT / "patches")) as replay:
        yield replay


def release(real, upstream, version, tag=None):
    git(upstream.path, "rm", "-rq", "--ignore-unmatch", ".")
    real.objects.extract(real.sources.base(real.stack.manifest.pin(version)).tree, upstream.path)
    git(upstream.path, "add", "--force", ".")
    return upstream.commit({}, version, tag)


@pytest.mark.parametrize("chosen", [SOME, pytest.param(None, marks=pytest.mark.slow)], ids=["some patches", "all"])
def test_a_stack_that_knows_only_the_first_release_is_carried_to_the_last(real, fork, chosen):
    commits = {version: release(real, fork.upstream, version, f"v{version}") for version in VERSIONS}
    chosen = chosen and real.stack.with_needs(real.stack.by_name[name] for name in chosen)
    first = real.apply(real.stack.manifest.pin(VERSIONS[0]), chosen)
    patches = {f"s/{step.patch.file}": step.patch for step in first.steps}
    for step, diff in zip(first.steps, real.objects.diffs(first.commits), strict=True):
        bounds = "".join(f"\nApplies-To: {bound}\n" for bound in step.patch.trailers("Applies-To"))
        meta = mail.Meta(f"{step.variant.meta.subject}\n{bounds}")
        (fork.project.path / step.patch.file).write_bytes(mail.render(meta, diff))
    fork.project.start(fork.upstream, "v2.2.4").run("import", "s", *(step.patch.file for step in first.steps))
    with (fork.project.patches / manifest.FILE).open("a") as settings:
        settings.write("[test]\nfiles = []\n")  # Else each conflict would run kernels on plain upstream.

    mended, trees = 0, {"2.2.4": fork.files()}
    for version in VERSIONS[1:]:
        # What a person would do about a conflict is known: the real stack has a variant for it.
        known = real.apply(real.stack.manifest.pin(version), list(patches.values()))
        ran = fork.run("rebase", "--onto", f"v{version}", "--json", code=None)
        while ran.code == 3:
            stuck = next(patch for patch in ran.json["patches"] if patch["state"] == "conflict")
            assert stuck["first_bad"] == commits[version]
            (change,) = (step.change for step in known.steps if step.patch is patches[stuck["name"]])
            git(fork.checkout, "reset", "-q", "--hard")
            real.objects.extract(advance({}, change), fork.checkout)
            git(fork.checkout, "add", "--force", ".")
            ran, mended = fork.run("rebase", "--continue", "--json", code=None), mended + 1
            assert mended < 20
        assert ran.code == 0, ran.err
        trees[version] = {path: real.objects.read(entry.blob).decode("latin-1") for path, entry in known.tree.items()}
    assert mended
    for version in VERSIONS:
        files = fork.files(version)
        assert files.keys() == trees[version].keys()
        for path, text in files.items():
            assert text == trees[version][path], f"{path} on {version}"


@pytest.fixture
def mamba(real, fork):
    """The first series of the real stack, with an upstream address that leads nowhere."""
    shutil.copytree(ROOT / "patches", fork.project.patches)
    path = fork.project.patches / manifest.FILE
    text = re.sub(r"(?m)^series = \[[^]]*\]", 'series = ["test-helpers", "ssd-chunk-state"]', path.read_text())
    path.write_text(text.replace(real.stack.manifest.upstream.git, "/nowhere/mamba"))
    return fork


def test_releases_need_no_git_before_or_after_a_rebase_onto_a_snapshot(real, mamba):
    releases = [pin.version for pin in real.stack.manifest.pins if not pin.snapshot]
    mamba.run("rebase", "--onto", releases[-1])
    trees = {version: mamba.files(version) for version in (releases[0], releases[-1])}

    release(real, mamba.upstream, releases[-1])
    kernel = "mamba_ssm/ops/triton/ssd_chunk_state.py"
    mamba.upstream.commit({kernel: "# A new first line.\n" + (mamba.upstream.path / kernel).read_text()})
    assert set(mamba.states("--git", mamba.upstream.path).values()) == {"clean"}
    assert mamba.stack.manifest.base.startswith(f"{releases[-1]}+git.2.")
    assert {version: mamba.files(version) for version in trees} == trees
    work = mamba.project.apply("--upstream", "main", "--git", mamba.upstream.path)
    assert (work / kernel).read_text() == "# A new first line.\n" + trees[releases[-1]][kernel]
