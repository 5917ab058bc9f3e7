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
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

__all__ = ["UnsafeInstall", "check"]

_WATCHED = ("mamba_ssm", "causal_conv1d", "transformers")
_HERE = Path(__file__).parent


class UnsafeInstall(RuntimeError):
    """The message says what is wrong, and which command mends it."""


def check() -> None:
    """Raise UnsafeInstall unless mamba-ssm, and causal-conv1d if it is there, are as patchstack built them.

    Each is checked again when it is imported, since the script may change `sys.path` in between.
    """
    for package in _WATCHED:
        _WATCH.find_spec(package)
    if _WATCH not in sys.meta_path:
        sys.meta_path.insert(0, _WATCH)


class _Watch:
    """Among Python's finders, one that finds nothing. It looks at what the others are about to find."""

    busy = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in _WATCHED or self.busy:
            return
        self.busy = True
        try:
            fault = _hub_fault() if name == "transformers" else _fault(name)
        finally:
            self.busy = False
        if fault:
            raise UnsafeInstall(fault)


_WATCH = _Watch()


def _fault(package: str) -> str:
    if not (origin := _origin(package)):
        return f"mamba_ssm is not installed. {_run('install', package)}" if package == "mamba_ssm" else ""
    folder = origin.parent
    if origin.name != "__init__.py" or not (record := _record(folder.parent, package)):
        copy = folder if origin.stem == "__init__" else origin
        if copy.parent != _HERE and _record(_HERE, package):  # No install helps against a copy in front of ours.
            cure = "Take it off `sys.path`, or move it away."
        elif (copy.parent / ".git").exists():  # A plain `install` leaves a checkout that holds every patch.
            cure = f"Only `doctor` can judge a checkout. To use a build instead: {_run('install --replace', package)}"
        else:
            cure = _run("install", package)
        return f"{copy} is not patchstack's build, so it can go wrong on long sequences. {cure}"
    built = {path: blob for path, blob in record["files"].items() if path.endswith(".py")}
    if changed := [path for path, blob in built.items() if _blob(folder.parent / path) != blob]:
        more = f" and {len(changed) - 1} more have" if changed[1:] else " has"
        cure = f"Store the change as a patch, or let it be set aside. {_run('install --replace', package)}"
        return f"{folder.parent / changed[0]}{more} changed since patchstack built it. {cure}"
    if intruder := _intruder(folder, record):
        return f"{intruder} can run in place of a patched file. Move it out of the package."
    meant = _record(_HERE, "patchstack_guard").get("meant", {}).get(package, {})
    wanted = meant.get(record.get("upstream"), meant.get("later", {}))
    held = {patch["fingerprint"] for patch in record.get("patches", []) + record.get("landed", [])}
    if lacking := [name for fingerprint, name in wanted.items() if fingerprint not in held]:
        names = ", ".join(lacking)
        return f"{folder} lacks patches that this environment is meant to hold: {names}. {_run('install', package)}"
    return ""


def _run(command: str, package: str) -> str:
    """The command, to be run with the stack that the package was installed from."""
    note = _HERE / f".patchstack-{package.replace('_', '-')}.json"
    project = json.loads(note.read_bytes())["project"] if note.exists() else ""
    where = f"-C {shlex.quote(project)} " if project and Path(project).is_dir() else ""
    return f"Run: patchstack {where}{command} --python {shlex.quote(sys.executable)}"


def _origin(package: str) -> Path | None:
    """The file that an import would run, or has run."""
    spec = importlib.util.find_spec(package)
    return Path(spec.origin) if spec and spec.origin else None


def _record(site: Path, package: str) -> dict[str, Any]:
    """What patchstack wrote into the package's wheel."""
    files = site.glob(f"{package}-*.dist-info/patchstack.json")
    return next((json.loads(file.read_bytes()) for file in files), {})


def _intruder(folder: Path, record: dict[str, Any]) -> Path | None:
    """An added file that is imported under the name of a built one, or that holds the stock text of a patched one."""

    def module(path: str) -> str:
        return path.partition(".")[0].removesuffix("/__init__")

    modules, suffixes = set(map(module, record["files"])), all_suffixes()
    for file in folder.rglob("*.*"):
        path = file.relative_to(folder.parent).as_posix()
        if path in record["files"] or "__pycache__" in path or f".{path.partition('.')[2]}" not in suffixes:
            continue
        if module(path) in modules or (_blob(file) in record.get("replaced", ()) and file.read_bytes().strip()):
            return file
    return None


def _blob(file: Path) -> str | None:
    if not file.is_file():
        return None
    data = file.read_bytes()
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()


def _hub_fault() -> str:
    """With the package `kernels`, many releases of transformers load the Hub's copy of the kernels unasked."""
    if not (origin := _origin("transformers")) or not _origin("kernels"):
        return ""
    models = b"".join(file.read_bytes() for file in origin.parent.glob("models/mamba*/modeling_mamba*.py"))
    switch, remove = "Run: export USE_HUB_KERNELS=NO", "Uninstall `kernels`, or upgrade transformers."
    if b"lazy_load_kernel(" in models:  # 5.0 to 5.14
        loader = (origin.parent / "integrations/hub_kernels.py").read_bytes().partition(b"def lazy_load_kernel")[2]
        cure = remove if b"_kernels_enabled" not in loader.partition(b"\ndef ")[0] else _hub_is_on() and switch
    elif b"get_kernel(" in models:  # 4.57
        cure = remove
    else:
        cure = loading_takes_the_hub() and switch
    return f"this transformers takes the Hub's unpatched kernels, because `kernels` is there. {cure}" if cure else ""


def loading_takes_the_hub() -> bool:
    """Whether from_pretrained() swaps in the Hub's kernels by default, with no hooks of mamba_ssm's to stop that."""
    if not (origin := _origin("transformers")) or not _origin("kernels") or not _hub_is_on():
        return False
    switched_off = os.environ.get("MAMBA_TRANSFORMERS_HOOKS", "").strip() == "0"
    if (ours := _origin("mamba_ssm")) and (ours.parent / "transformers_hooks/hub.py").exists() and not switched_off:
        return False
    loading = b"".join(file.read_bytes() for file in origin.parent.glob("modeling_utils.py"))
    return b"use_kernels" in loading and b'pop("use_kernels", False)' not in loading


def _hub_is_on() -> bool:
    return os.environ.get("USE_HUB_KERNELS", "YES").upper() in ("1", "ON", "YES", "TRUE")
