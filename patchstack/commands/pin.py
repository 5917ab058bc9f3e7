"""`pin`: add a tag, branch, commit, sdist or tarball of upstream to the stack's pins."""

import re

from patchstack.commands.rebase import admit
from patchstack.errors import PatchstackError
from patchstack.git.objects import scratch
from patchstack.progress import log
from patchstack.stack import store
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream import archives, pins
from patchstack.upstream.mirror import NoSuchRef
from patchstack.upstream.sources import Choice, Sources


def add_pin(
    stack: Stack, ref: str, choice: Choice, version: str | None = None, tarball: str | None = None
) -> tuple[Pin, bool]:
    """The pin, and whether it is new."""
    version = None if version is None else pins.check_version(version)
    with scratch() as objects:
        if ref.endswith(archives.SUFFIXES) or re.match(r"\w+://", ref):
            pin = pins.of_tarball(stack, ref, version)
        elif tarball:
            release = pins.describe(stack, Sources(objects, stack, Choice("git", choice.git)), ref, version)
            pin = pins.of_tarball(stack, tarball, version, release)
        elif choice.source == "sdist":
            pin = pins.of_sdist(stack, version or ref)
        else:
            pin = _release(stack, Sources(objects, stack, choice), ref, version)
    return pin, bool(store.save(stack, admit(stack, pin, choice.git), "pin"))


def _release(stack: Stack, sources: Sources, ref: str, version: str | None) -> Pin:
    """The pin for a git ref or, for a release that upstream published without a tag, for its sdist alone."""
    may_be_sdist = sources.upstream.pypi and not sources.choice.source and re.match(r"v?\d+\.", ref)
    try:
        return pins.describe(stack, sources, ref, version)
    except NoSuchRef as error:
        if not may_be_sdist:
            raise
        try:
            pin = pins.of_sdist(stack, ref)
        except PatchstackError as other:
            raise PatchstackError(f"{error.problem}, and {other.problem}", error.hint) from None
        log.warning("warning: upstream has no tag for %s, so the pin stands on its sdist alone", pin.version)
        return pin
    except PatchstackError as error:
        if may_be_sdist and not sources.mirror.reached:
            error.hint += f"\nOr pin the sdist alone: patchstack pin {ref} --source sdist"
        raise
