"""`pin`: add a tag, branch or commit of upstream to the stack's pins."""

from patchstack.commands.rebase import admit
from patchstack.engine.replay import replaying
from patchstack.stack import store
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream.pins import describe
from patchstack.upstream.sources import Choice


def add_pin(stack: Stack, ref: str, git: str | None) -> tuple[Pin, bool]:
    """The pin, and whether it is new."""
    with replaying(stack, Choice(git=git)) as replay:
        pin = describe(stack, replay.sources, ref)
    return pin, bool(store.save(stack, admit(stack, pin, git)))
