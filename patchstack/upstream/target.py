"""Where a rebase goes."""

import re
from contextlib import suppress

import msgspec

from patchstack.errors import PatchstackError
from patchstack.stack import versions
from patchstack.stack.guards import check_argument
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream.pins import after_newest, describe
from patchstack.upstream.sources import Sources


def find(stack: Stack, sources: Sources, ref: str | None) -> Pin:
    """The pin for --onto. One that the stack has takes no git; a new snapshot is marked as rolling."""
    manifest = stack.manifest
    base = manifest.base_pin
    ref = check_argument(manifest.upstream.branch if ref is None else ref.strip(), "ref")
    if ref != manifest.upstream.branch:
        with suppress(PatchstackError):
            return manifest.pin(ref)
    with suppress(PatchstackError):  # `describe` below also knows a tag by its version, and explains a failure.
        commit = sources.mirror.resolve(ref)
        if same := [pin for pin in manifest.pins if sources.commit(pin) == commit]:
            is_tag = ref in sources.mirror.tags() and not re.fullmatch("[0-9a-f]{7,64}", ref)
            version = sources.version_of(ref) if is_tag else None
            if not version or versions.order(version) in [pin.order for pin in same]:
                return same[-1]
    pin = describe(stack, sources, ref)
    if pin in manifest.pins or not pin.snapshot:
        return pin
    if pin.order < manifest.pins[-1].order and not sources.descends(base, pin):
        pin = after_newest(stack, pin)
    return msgspec.structs.replace(pin, rolling=True)
