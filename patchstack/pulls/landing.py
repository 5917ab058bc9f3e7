"""Which patches upstream holds, on its branch and in its releases. A pull request's state does not decide that."""

from collections.abc import Mapping, Sequence

from packaging.version import Version

from patchstack.engine.classify import classify_stack
from patchstack.engine.landed import State
from patchstack.engine.replay import Replay
from patchstack.git.objects import Tree
from patchstack.stack import versions
from patchstack.stack.model import Patch


def states(replay: Replay, tree: Tree, commit: str | None) -> dict[Patch, State]:
    """Every patch's state in upstream's `tree`, retired ones too: upstream may have reverted them since."""
    variants = [(patch, patch.main) for patch in replay.stack.patches]
    return {one.patch: one.verdict.state for one in classify_stack(replay, tree, variants, commit)}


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
            at = commits.get(version)
            there = states(replay, replay.objects.tree(at) if at else sources.base(manifest.pin(name)).tree, at)
            found |= {patch: name for patch in asked if there[patch] == "landed"}
    return found
