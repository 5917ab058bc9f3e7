"""A stack's guard.py as a project of its own, so that it is still there when pip has put a stock package back."""

import hashlib
from pathlib import Path

from wheel.wheelfile import WheelFile

from patchstack.stack.model import Stack

SOURCE = "guard.py"
NAME = "patchstack-guard"
MODULE = "patchstack_guard.py"
USE = "for a training script: import patchstack_guard; patchstack_guard.check()"


def build(stack: Stack, folder: Path) -> Path | None:
    if not (hook := stack.hook(SOURCE)):
        return None
    source = hook.read_bytes()
    version = f"1+g{hashlib.sha256(source).hexdigest()[:8]}"
    file = folder / f"patchstack_guard-{version}-py3-none-any.whl"
    with WheelFile(file, "w") as wheel:
        wheel.writestr(MODULE, source)
        wheel.writestr(f"{wheel.dist_info_path}/METADATA", f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {version}\n")
        wheel.writestr(
            f"{wheel.dist_info_path}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
    return file
