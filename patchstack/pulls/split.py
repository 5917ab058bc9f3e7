"""`split`: one branch per pull request, each standing alone on upstream."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from patchstack import storage
from patchstack.engine.replay import Replay
from patchstack.errors import CheckFailed, Conflict, PatchstackError
from patchstack.git.branches import Local, Tip
from patchstack.git.merge import Merger, Pick
from patchstack.git.objects import Change, Objects, difference
from patchstack.progress import log
from patchstack.pulls import parts
from patchstack.pulls.layout import lay_out, pin_for
from patchstack.pulls.parts import Branch, By, Held, Layout
from patchstack.python import runner
from patchstack.python.runner import Runner
from patchstack.stack import upstreaming
from patchstack.stack.model import Patch, Stack
from patchstack.upstream.outcomes import Outcome, all_pass
from patchstack.upstream.running import write_tree
from patchstack.upstream.sources import Sources, at_hand


@dataclass(frozen=True)
class Split:
    """A layout as commits on the commit `onto`."""

    objects: Objects
    onto: str
    layout: Layout
    heads: dict[Branch, str]


@dataclass(frozen=True)
class Tested:
    """`verdict` is passed, failed, or untested where no test of the branch ran."""

    verdict: str
    tests: list[Outcome]


@dataclass(frozen=True)
class BranchReport:
    name: str
    commit: str
    files: list[str]
    patches: list[str]
    changed: bool
    test: Tested | None


@dataclass(frozen=True)
class SplitResult:
    dest: Path
    onto: str
    branches: list[BranchReport]
    held: list[Held]
    removed: list[str]


def commit_branch(objects: Objects, base: str, branch: Branch, changes: Sequence[Change]) -> list[str]:
    metas = [upstreaming.public(part.variant.meta) for part in branch.parts]
    return objects.commit(base, list(zip(metas, changes, strict=True)))


def make(replay: Replay, onto: str, by: By, ref: str | None = None, chosen: Collection[Patch] | None = None) -> Split:
    """The branches on the commit `onto`, which the user named as `ref`, for the `chosen` patches or else for all."""
    objects = replay.objects
    layout = lay_out(replay, onto, pin_for(replay.stack, ref, onto), by, chosen)
    commits = {branch: commit_branch(objects, onto, branch, branch.changes) for branch in layout.branches}
    check_branches_add_up(objects, layout, commits)
    return Split(objects, onto, layout, {branch: line[-1] for branch, line in commits.items()})


def raise_conflicts(held: Sequence[Held], onto: str) -> None:
    """For the end of a command that has sent all the rest."""
    if broken := [one for one in held if one.state == "conflict"]:
        raise Conflict(
            "; ".join(f"{one.patch} {one.reason}" for one in broken),
            f"The other patches went ahead. To mend these, run: patchstack rebase --onto {onto}",
        )


def check_branches_add_up(objects: Objects, layout: Layout, commits: Mapping[Branch, Sequence[str]]) -> None:
    """Raise unless the commits, as git reads them back, and the held parts add up to the whole stack's tree."""
    pairs = [pair for branch, line in commits.items() for pair in zip(branch.parts, line, strict=True)]
    read = objects.changes([commit for _, commit in pairs]) if pairs else []
    committed = {part: change for (part, _), change in zip(pairs, read, strict=True)}
    total = Merger(objects, layout.onto)
    for part in layout.parts:
        total.take(total.merge(Pick(committed.get(part, part.change), layout.onto)).change)
    if wrong := difference(total.tree, layout.whole):
        raise CheckFailed(
            f"the branches do not add up to the whole stack: {', '.join(wrong)} would differ",
            "Nothing was written. Try --by series, and report this as a fault of patchstack.",
        )


def split(
    stack: Stack,
    by: By,
    dest: Path | None,
    git: str | None,
    ref: str | None,
    tester: Runner | None,
    chosen: Collection[Patch] | None = None,
) -> SplitResult:
    """With `chosen`, the branches of other patches at `dest` are left as they are."""
    dest = stack.destination(dest, "split")
    with at_hand(stack, git) as sources:
        onto = sources.mirror.resolve(stack.manifest.upstream.branch if ref is None else ref)
        made = make(Replay(stack, sources), onto, by, ref, chosen)
        moved = _store(made, dest, prune=chosen is None)
        reports = [
            BranchReport(
                branch.name,
                head,
                branch.files,
                [patch.name for patch in branch.patches],
                branch.name in moved,
                _test(stack, sources, made, branch, tester) if tester else None,
            )
            for branch, head in made.heads.items()
        ]
    return SplitResult(dest, onto, reports, made.layout.held, [name for name, commit in moved.items() if not commit])


def _store(made: Split, dest: Path, prune: bool) -> dict[str, str | None]:
    """Put the branches into the repository at `dest`, which is made if need be. Returns those that moved."""
    with storage.locked(dest), storage.staging(dest) as stage:
        storage.recover(dest)
        if there := Local.at(dest):
            return _move(made, there, dest, prune)
        if dest.exists() and not (dest.is_dir() and not any(dest.iterdir())):
            raise PatchstackError(f"{dest} exists, and is not a git repository", "Choose another --dest.")
        moved = _move(made, Local.create(stage, made.objects, made.onto), dest, prune)
        storage.move_in(stage, dest)
        return moved


def _move(made: Split, there: Local, dest: Path, prune: bool) -> dict[str, str | None]:
    tips, busy = there.tips(parts.PREFIX), there.checked_out()
    removable = [name for name, tip in tips.items() if prune and not tip.foreign and name not in busy]
    wanted: dict[str, str | None] = dict.fromkeys(removable)
    wanted |= {branch.name: head for branch, head in made.heads.items()}
    moves = {name: (tips.get(name, Tip()), new) for name, new in wanted.items() if tips.get(name) != Tip(new, new)}
    if moves and (operation := there.operation()):
        raise PatchstackError(f"{dest} is in the middle of a git {operation}", "Finish it, or choose another --dest.")
    for name, (tip, new) in moves.items():
        if tip.head != new and tip.foreign:
            raise PatchstackError(
                f"the branch {name} in {dest} has commits that patchstack did not make",
                "Nothing was changed. Keep them under another name (git branch -m), or choose another --dest.",
            )
        if tip.head != new and name in busy:
            raise PatchstackError(
                f"the branch {name} has to change, but is checked out in {dest}",
                "Nothing was changed. Leave it there with `git switch --detach`, or choose another --dest.",
            )
    there.move(made.objects, made.onto, moves)
    return {name: new for name, (tip, new) in moves.items() if tip.head != new}


def _test(stack: Stack, sources: Sources, made: Split, branch: Branch, tester: Runner) -> Tested:
    log.info("testing %s", branch.name)
    tree = made.objects.tree(made.heads[branch])
    changed = difference(made.layout.onto, tree)
    files = runner.test_files(stack.manifest.test, changed)
    with tempfile.TemporaryDirectory(prefix="patchstack-") as folder:
        outcomes = tester.run(write_tree(sources, tree, Path(folder), changed), files)
    outcomes = [outcome for outcome in outcomes if outcome.state != "deselected"]
    if all(outcome.state == "skipped" for outcome in outcomes):
        return Tested("untested", outcomes)
    return Tested("passed" if all_pass(outcomes) else "failed", outcomes)
