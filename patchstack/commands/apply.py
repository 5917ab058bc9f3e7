"""`apply`: a git checkout of a pin, with one commit per patch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patchstack import storage
from patchstack.engine.replay import MergeConflict, Step, replaying
from patchstack.errors import Conflict, PatchstackError
from patchstack.git import checkout
from patchstack.git.checkout import Checkout
from patchstack.git.merge import commit_pair
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.state import receipt
from patchstack.upstream.sources import Choice


@dataclass(frozen=True)
class AppliedPatch:
    name: str
    subject: str
    commit: str


@dataclass(frozen=True)
class Result:
    dest: Path
    version: str
    source: str
    base: str
    head: str
    patches: list[AppliedPatch]
    landed: list[str]


def default_dest(stack: Stack, pin: Pin) -> Path:
    return Path("build", f"{stack.manifest.upstream.name}-{pin.version}")


def apply(
    stack: Stack, spec: str | None, series: Sequence[str] | None, choice: Choice, dest: Path | None, mend: bool = False
) -> Result:
    """With `mend`, a conflict still leaves a checkout: stopped in a cherry-pick, for a person to finish."""
    pin = stack.manifest.pin(spec)
    patches = stack.select(series, pin)
    dest = (dest or default_dest(stack, pin)).resolve()
    if dest.is_relative_to(stack.root):
        raise PatchstackError(f"{dest} is inside the stack's folder", "Choose another --dest.")
    with replaying(stack, choice) as replay:
        steps: list[Step] = []
        conflict = None
        try:
            for step in replay.steps(pin, patches):
                steps.append(step)
        except MergeConflict as error:
            if not mend:
                raise
            conflict = error
        applied = replay.applied(pin, steps)
        done = list(zip(applied.steps, applied.commits, strict=True))
        rest = [(patch, variant) for patch in patches if (variant := patch.variant(pin))][len(steps) :]
        picks = [commit_pair(replay.objects, replay.pick(variant), variant.meta)[1] for _, variant in rest]
        lines = [receipt.line_for(step.patch.name, step.variant, commit) for step, commit in done]
        lines += [receipt.line_for(patch.name, variant, None) for patch, variant in rest]
        chosen = replay.sources.choice
        note = receipt.Receipt(
            receipt.FORMAT,
            str(stack.root),
            pin.version,
            chosen.source,
            chosen.git,
            applied.base.commit,
            applied.head,
            lines,
        )
        with storage.locked(dest), storage.staging(dest) as stage:
            storage.recover(dest)
            if _holds(dest, applied.head if not picks else None):
                receipt.write(dest, note)
            else:
                checkout.write(replay.objects, stage, applied.base.commit, applied.head, picks)
                receipt.write(stage, note)
                storage.move_in(stage, dest)
    if conflict:
        raise Conflict(
            conflict.problem,
            f"In {dest}: resolve it, `git add` the files and run `git cherry-pick --continue`.\n"
            f"Then store the result: patchstack export --from {dest}",
        )
    listed = [AppliedPatch(step.patch.name, step.variant.meta.subject, commit) for step, commit in done]
    landed = [patch.name for patch in applied.landed]
    return Result(dest, pin.version, applied.base.source, applied.base.commit, applied.head, listed, landed)


def _holds(dest: Path, head: str | None) -> bool:
    """Whether `dest` is this very checkout already. Raises unless it is that, free, or can be made again."""
    if not dest.exists() or (dest.is_dir() and not any(dest.iterdir())):
        return False
    hint = "Choose another --dest, or move it away."
    if not (made := receipt.read(dest)):
        raise PatchstackError(f"{dest} exists, and is not a checkout that patchstack made", hint)
    there = Checkout(dest)
    hint = f"Store its commits with `patchstack export --from {dest}`, or choose another --dest."
    if operation := there.operation():
        raise PatchstackError(f"{dest} is in the middle of a git {operation}", hint)
    if modified := there.modified():
        raise PatchstackError(f"{dest} has uncommitted changes, to {modified[0]} for one", hint)
    now = there.resolve("HEAD")
    if now == head:
        return True
    if now != made.head or there.resolve(f"refs/heads/{checkout.BRANCH}") != made.head:
        raise PatchstackError(f"{dest} has commits that are not in the stack", hint)
    if others := there.untracked() or there.other_refs():
        raise PatchstackError(
            f"{dest} holds {others[0]}, which would be lost", "Move it away, or choose another --dest."
        )
    return False
