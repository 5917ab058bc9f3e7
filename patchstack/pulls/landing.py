"""Which patches upstream holds, on its branch and in its releases. Content decides, not a pull request's state."""

from collections.abc import Mapping, Sequence

from packaging.version import Version

from patchstack.engine.landed import Judge, State
from patchstack.engine.replay import Replay
from patchstack.git.objects import Tree
from patchstack.stack.model import Patch
from patchstack.upstream.pins import tag_version


def states(replay: Replay, tree: Tree) -> dict[Patch, State]:
    """Every patch's state in `tree`, retired ones too: upstream may have reverted them since."""
    patches = replay.stack.patches
    picks = [replay.pick(patch.main) for patch in patches]
    judge, found = Judge(replay.objects, tree, picks), {}
    for patch, pick in zip(patches, picks, strict=True):
        verdict = judge.weigh(pick)
        judge.take(verdict.change)
        found[patch] = verdict.state
    return found


def first_releases(replay: Replay, patches: Sequence[Patch], tags: Mapping[str, str]) -> dict[Patch, str]:
    """The first release that holds each of these patches, among the pins and upstream's tags, where there is one."""
    manifest = replay.stack.manifest
    commits: dict[Version, str] = {}
    for tag, commit in tags.items():
        if (version := tag_version(tag)) and not version.is_prerelease:
            commits[version] = commit
    found: dict[Patch, str] = {}
    for version in sorted({*commits, *(pin.order for pin in manifest.pins if not pin.snapshot)}):
        if asked := [patch for patch in patches if patch not in found and patch.main.base.order < version]:
            pin = manifest.find(str(version))
            tree = (
                replay.objects.tree(commits[version])
                if version in commits or not pin
                else replay.sources.base(pin).tree
            )
            there = states(replay, tree)
            found |= {patch: str(version) for patch in asked if there[patch] == "landed"}
    return found
