"""A stack's guard.py as a project of its own, so that it is still there when pip has put a stock package back."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from zipfile import ZipFile

from patchstack.python import installed, intent, wheels
from patchstack.stack.model import Stack

SOURCE = "guard.py"
NAME = intent.GUARD
MODULE = "patchstack_guard.py"
USE = "for a training script: import patchstack_guard; patchstack_guard.check()"


def build(stacks: Sequence[Stack], folder: Path) -> Path | None:
    """The guard of the first stack. Its record lists the patches of them all, which it then asks for."""
    if not (hook := stacks[0].hook(SOURCE)):
        return None
    source = hook.read_bytes()
    meant = {installed.package_of(stack.manifest.upstream.name): intent.table(stack) for stack in stacks}
    plain, info = folder / "patchstack_guard-1-py3-none-any.whl", "patchstack_guard-1.dist-info"
    with ZipFile(plain, "w") as wheel:
        wheel.writestr(MODULE, source)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {NAME}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    digest = hashlib.sha256(source + json.dumps(meant).encode()).hexdigest()
    return wheels.stamp(plain, f"g{digest[:8]}", {"meant": meant}, folder)
