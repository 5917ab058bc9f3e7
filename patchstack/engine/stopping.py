"""Handing a stack's first conflict to a person, and taking their resolutions in."""

from collections.abc import Sequence

from patchstack.engine.refresh import refresh, render
from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import Step
from patchstack.errors import Conflict
from patchstack.stack import ordering
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.state.waiting import StateT, Stop, Waiting


def stop_at_conflict(
    replay: Replay,
    session: Waiting[StateT],
    state: StateT,
    pin: Pin,
    steps: Sequence[Step],
    position: int | None = None,
) -> None:
    """Leave the session's checkout in a cherry-pick of the first step that conflicts, behind the steps before it."""
    at, stuck = next((at, step) for at, step in enumerate(steps) if step.conflicts)
    before, stored = replay.applied(pin, steps[:at]), session.stack.by_name.get(stuck.patch.name)
    stop = Stop(before.head, stuck.patch.name, stored.main.diff.fingerprint if stored else "", position)
    with session.stopping(replay.objects, state, before.base.commit, stop, stuck.pick.change) as there:
        there.try_pick(replay.objects, stuck.pick, stuck.variant.meta)


def with_resolutions(old: Replay, new: Stack, session: Waiting[StateT], state: StateT, position: int) -> Stack:
    """`new`, with the patches behind a change carried over it. Raises at one that needs a person, who gets a checkout.

    `position` tells this change from the command's others.
    """
    base = new.manifest.base_pin
    old.walk(base)  # This leaves the blobs that the patches name, for three-way merges.
    for stop in state.answered:
        if stop.position == position and (patch := new.by_name.get(stop.name)):
            if change := stop.change(old.objects):
                meta = (patch.variant(base) or patch.main).meta
                new = new.with_variants(base, {patch.name: render(old.objects, [(meta, change)])[0]})
            else:
                new = ordering.without(new, {patch: ""})
    replay = Replay(new, old.sources)
    steps = replay.walk(base)
    if stuck := next((step for step in steps if step.conflicts), None):
        stop_at_conflict(replay, session, state, base, steps, position)
        raise Conflict(
            f"behind the new patches, {replay.conflict(base, stuck).problem}",
            f"Nothing is stored yet. In {session.folder}, resolve it and `git add` the result, {session.then_go_on}\n"
            "--skip takes that patch out of the stack, and --abort gives up.",
        )
    return refresh(old, new)
