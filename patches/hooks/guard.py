"""One line that stops a training script unless the patched kernels are the ones that it will run:

    import patchstack_guard; patchstack_guard.check()

`patchstack install` puts this file into the environment under that name. It needs only the standard library and
imports none of the packages that it checks. `patchstack doctor` checks more, and says more.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import shlex
import sys
from pathlib import Path

__all__ = ["UnsafeInstall", "check"]


class UnsafeInstall(RuntimeError):
    """The message says what is wrong, and which command mends it."""


def check() -> None:
    """Raise UnsafeInstall unless mamba-ssm, and causal-conv1d if it is there, are as patchstack built them."""
    python = shlex.quote(sys.executable)
    install = f"Run: patchstack install --python {python}"
    for package in ("mamba_ssm", "causal_conv1d"):
        if not (folder := _folder(package)):
            if package == "mamba_ssm":
                raise UnsafeInstall(f"mamba_ssm is not installed. {install}")
        elif not (built := _built_files(folder)):
            raise UnsafeInstall(f"{folder} is not patchstack's build, so it can go wrong on long sequences. {install}")
        elif changed := [path for path, blob in built.items() if _blob(folder.parent / path) != blob]:
            more = f" and {len(changed) - 1} more have" if changed[1:] else " has"
            raise UnsafeInstall(
                f"{folder.parent / changed[0]}{more} changed since patchstack built it."
                f" Run: patchstack doctor --python {python}"
            )
    if cure := _hub_cure():
        raise UnsafeInstall(f"this transformers takes the Hub's unpatched kernels, because `kernels` is there. {cure}")


def _folder(package: str) -> Path | None:
    """Where an import would find the package, or has found it."""
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin and spec.submodule_search_locations else None


def _built_files(folder: Path) -> dict[str, str]:
    """The git blob id of each source file, as the wheel beside this package recorded it."""
    for record in folder.parent.glob(f"{folder.name}-*.dist-info/patchstack.json"):
        files = json.loads(record.read_bytes())["files"]
        return {path: blob for path, blob in files.items() if path.endswith(".py")}
    return {}


def _blob(file: Path) -> str | None:
    if not file.is_file():
        return None
    data = file.read_bytes()
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()


def _hub_cure() -> str:
    """Early releases of transformers 5 load the Hub's copy unasked. Returns how to stop that, or nothing."""
    transformers = _folder("transformers")
    if not transformers or not _folder("kernels"):
        return ""
    model = transformers / "models/mamba2/modeling_mamba2.py"
    if not model.is_file() or b"lazy_load_kernel(" not in model.read_bytes():
        return ""
    loader = (transformers / "integrations/hub_kernels.py").read_bytes().partition(b"def lazy_load_kernel")[2]
    if b"_kernels_enabled" not in loader.partition(b"\ndef ")[0]:
        return "Uninstall `kernels`, or upgrade transformers."
    enabled = os.environ.get("USE_HUB_KERNELS", "YES").upper() in ("1", "ON", "YES", "TRUE")
    return "Run: export USE_HUB_KERNELS=NO" if enabled else ""
