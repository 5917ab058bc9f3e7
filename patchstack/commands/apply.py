"""`apply`: a git checkout of a pin, with one commit per patch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

from patchstack import storage
from patchstack.engine.replay import Applied, Replay, replaying
from patchstack.engine.stack_classifier import Step
from patchstack.errors import Conflict, PatchstackError
from patchstack.git import checkout
from patchstack.git.checkout import Checkout
from patchstack.git.inventory import Item
from patchstack.git.merge import commit_pair
from patchstack.stack.model import Stack
from patchstack.state import keep, receipt
from patchstack.state.receipt import Receipt
from patchstack.upstream import pins, submodules
from patchstack.upstream.sources import Choice


@dataclass(frozen=True)
class AppliedPatch:
    name: str
    subject: str
    commit: str


@dataclass(frozen=True)
class ApplyResult:
    dest: Path
    version: str
    source: str
    base: str
    head: str
    patches: list[AppliedPatch]
    landed: list[str]
    kept: Path | None = None  # where the checkout that was in the way is now


def apply(
    stack: Stack, spec: str | None, series: Sequence[str] | None, choice: Choice, dest: Path | None, mend: bool = False
) -> ApplyResult:
    """With `mend`, a conflict still leaves a checkout: stopped in a cherry-pick, for a person to finish."""
    with replaying(stack, choice) as replay:
        pin = pins.select(stack, replay.sources, spec)
        patches = stack.select(series, pin)
        dest = stack.destination(dest, pin.version)
        steps = replay.walk(pin, patches) if mend else []
        rest = list(dropwhile(lambda step: not step.conflicts, steps))
        applied = replay.applied(pin, steps[: -len(rest)]) if rest else replay.apply(pin, patches)
        picks = [commit_pair(replay.objects, step.pick, step.variant.meta)[1] for step in rest]
        kept = _write(replay, dest, applied, picks, _receipt(replay, applied, rest))
    if rest:
        if Checkout(dest).operation():
            todo = f"In {dest}: resolve it, `git add` the files and run `git cherry-pick --continue`."
        else:
            todo = f"Git merged it all the same. Check its commit in {dest}, and amend it if it is wrong."
        raise Conflict(
            replay.conflict(pin, rest[0]).problem, f"{todo}\nThen store the result: patchstack export --from {dest}"
        )
    done = zip(applied.steps, applied.commits, strict=True)
    listed = [AppliedPatch(step.patch.name, step.variant.meta.subject, commit) for step, commit in done]
    landed = [patch.name for patch in applied.landed]
    return ApplyResult(dest, pin.version, applied.base.source, applied.base.commit, applied.head, listed, landed, kept)


def _receipt(replay: Replay, applied: Applied, rest: Sequence[Step]) -> Receipt:
    done = zip(applied.steps, applied.commits, strict=True)
    lines = [receipt.line_for(step.patch.name, step.variant, commit) for step, commit in done]
    lines += [receipt.line_for(step.patch.name, step.variant, None) for step in rest]
    choice = replay.sources.choice
    return Receipt(
        format=receipt.FORMAT,
        stack=str(replay.stack.root),
        version=applied.pin.version,
        source=choice.source,
        git=choice.git,
        base=applied.base.commit,
        head=applied.head,
        patches=lines,
    )


def _write(replay: Replay, dest: Path, applied: Applied, picks: Sequence[str], note: Receipt) -> Path | None:
    """Make the checkout, unless it is there. Returns where the one before it is kept, if that held any work."""
    kept = None
    with storage.locked(dest), storage.staging(dest) as stage:
        storage.recover(dest)
        made = _replaceable(dest)
        if made and not picks and Checkout(dest).resolve("HEAD") == applied.head:
            receipt.write(dest, note)
        else:
            work = _work_out_of_sight(replay.stack, dest, made) if made else []
            messages = [variant.meta.message for patch in replay.stack.patches for variant in patch.variants]
            checkout.write(replay.objects, stage, applied.base.commit, applied.head, picks, messages)
            receipt.write(stage, note)
            kept = keep.set_aside(dest, work[0]) if work else None
            storage.move_in(stage, dest)
        submodules.check_out(replay.sources, Checkout(dest))
    return kept


def _export_hint(dest: Path) -> str:
    return f"Store its commits with `patchstack export --from {dest}`, or choose another --dest."


def _replaceable(dest: Path) -> Receipt | None:
    """The receipt of the checkout in `dest`, or None if the place is free. Raises if anyone is in mid-work there."""
    if not dest.exists() or (dest.is_dir() and not any(dest.iterdir())):
        return None
    if not (made := receipt.read(dest)):
        raise PatchstackError(
            f"{dest} exists, and is not a checkout that patchstack made", "Choose another --dest, or move it away."
        )
    there = Checkout(dest)
    if operation := there.operation():
        raise PatchstackError(f"{dest} is in the middle of a git {operation}", _export_hint(dest))
    if modified := there.modified():
        raise PatchstackError(f"{dest} has uncommitted changes, to {modified[0]} for one", _export_hint(dest))
    return made


def _work_out_of_sight(stack: Stack, dest: Path, made: Receipt) -> list[Item]:
    """What the checkout must be kept for. Work that its owner can see is theirs to deal with, so that raises."""
    there = Checkout(dest)
    if there.resolve("HEAD") != made.head or there.resolve(f"refs/heads/{checkout.BRANCH}") != made.head:
        raise PatchstackError(f"{dest} has commits that are not in the stack", _export_hint(dest))
    in_stack = {receipt.digest(variant) for patch in stack.patches for variant in patch.variants}
    work = keep.work_in(dest, [made.head] if all(line.digest in in_stack for line in made.patches) else [])
    if seen := [item.name for item in work if item.in_sight]:
        raise PatchstackError(f"{dest} holds {seen[0]}, which would be lost", "Move it away, or choose another --dest.")
    return work
