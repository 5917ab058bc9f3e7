"""Which patches upstream holds, on its branch and in its releases. Content decides, not a pull request's state."""

from collections.abc import Mapping, Sequence

from packaging.version import Version

from patchstack.engine.landed import Classifier, State
from patchstack.engine.replay import Replay
from patchstack.git.objects import Tree
from patchstack.stack import versions
from patchstack.stack.model import Patch


def states(replay: Replay, tree: Tree) -> dict[Patch, State]:
    """Every patch's state in `tree`, retired ones too: upstream may have reverted them since."""
    patches = replay.stack.patches
    picks = [replay.pick(patch.main) for patch in patches]
    classifier, found = Classifier(replay.objects, tree, picks), {}
    for patch, pick in zip(patches, picks, strict=True):
        verdict = classifier.classify(pick)
        classifier.take(verdict.change)
        found[patch] = verdict.state
    return found


def first_releases(replay: Replay, patches: Sequence[Patch], tags: Mapping[str, str]) -> dict[Patch, str]:
    """The first release that holds each of these patches, among the pins and upstream's tags, where there is one."""
    manifest, sources = replay.stack.manifest, replay.sources
    products = {versions.product(pin.tag) for pin in manifest.pins if pin.tag}
    names = {pin.order: pin.version for pin in manifest.pins if not pin.snapshot}
    commits: dict[Version, str] = {}
    for tag, commit in tags.items():
        ours = not products or versions.product(tag) in {"", *products}
        if ours and (name := sources.version_of(tag)) and not (version := versions.order(name)).is_prerelease:
            commits[version] = commit
            names.setdefault(version, name)
    found: dict[Patch, str] = {}
    for version, name in sorted(names.items()):
        if asked := [patch for patch in patches if patch not in found and patch.main.base.order < version]:
            commit = commits.get(version)
            there = states(replay, replay.objects.tree(commit) if commit else sources.base(manifest.pin(name)).tree)
            found |= {patch: name for patch in asked if there[patch] == "landed"}
    return found
