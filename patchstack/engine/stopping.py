"""Handing a stack's first conflict to a person."""

from collections.abc import Sequence

from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import Step
from patchstack.stack.manifest import Pin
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
    before = replay.applied(pin, steps[:at])
    stop = Stop(before.head, stuck.patch.name, stuck.patch.main.diff.fingerprint, position)
    with session.stopping(replay.objects, state, before.base.commit, stop, stuck.pick.change) as there:
        there.try_pick(replay.objects, stuck.pick, stuck.variant.meta)
