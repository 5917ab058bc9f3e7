"""How each patch falls on each pin."""

from typing import Literal

from patchstack.engine.replay import Replay
from patchstack.engine.stack_classifier import Step
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack
from patchstack.upstream.sources import NotAtHand, Sources

Cell = Literal["applies", "variant", "landed", "retired", "conflict", "not-for-pin", "unknown"]


def _cell(step: Step) -> Cell:
    if step.conflicts:
        return "conflict"
    return "landed" if step.landed else "applies" if step.variant is step.patch.main else "variant"


def _unserved(patch: Patch, pin: Pin) -> Cell:
    return "retired" if patch.retired and pin.order > patch.main.base.order else "not-for-pin"


def matrix(stack: Stack, sources: Sources) -> tuple[dict[Patch, dict[str, Cell]], list[str]]:
    """For each patch its cell under each pin's version, and why some are unknown."""
    cells: dict[Patch, dict[str, Cell]] = {patch: {} for patch in stack.patches}
    replay, missing = Replay(stack, sources), []
    for pin in replay.each(stack.manifest.pins, "replaying on"):
        for patch in stack.patches:
            cells[patch][pin.version] = "unknown" if patch.variant(pin) else _unserved(patch, pin)
        try:
            for step in replay.walk(pin):
                cells[step.patch][pin.version] = _cell(step)
        except NotAtHand as error:
            missing.append(error.problem)
            sources.offline = True  # One time-out is enough.
            replay = Replay(stack, sources)  # This one has stopped in the middle of reading a patch.
    return cells, list(dict.fromkeys(missing))
