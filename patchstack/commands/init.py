"""`init`: an empty stack, for any upstream or on top of another stack."""

import re
from pathlib import Path

from patchstack import storage
from patchstack.errors import PatchstackError
from patchstack.stack import layers, manifest, store
from patchstack.stack.model import Stack
from patchstack.upstream import parents
from patchstack.upstream.mirror import Mirror


def _new_manifest(name: str) -> Path:
    path = store.own_folder_of(Path.cwd() / store.FOLDER, name) / manifest.FILE
    if path.exists():
        raise PatchstackError(
            f"{path} exists already", "Add to that stack with `patchstack pin` and `patchstack import`."
        )
    if name and (path.parent / "series").exists():
        raise PatchstackError(f"{path.parent} is a series of the main stack", "Give --stack another name.")
    return path


def extend(name: str, source: str, branch: str | None) -> Stack:
    path = _new_manifest(name)
    root = path.parent
    extends = manifest.Extends(parents.recorded(source, Path.cwd()), branch)
    parent = parents.fetch(extends, root)
    text = manifest.extending(None, parent.noted_in(extends))
    stack = Stack.from_stored(root, layers.with_inherited({manifest.FILE: text}, parent.files))
    if (copy := root / layers.INHERITED).exists():
        raise PatchstackError(f"{copy} is in the way", "Move it away, or restore the stack.toml that it belongs to.")
    root.mkdir(parents=True, exist_ok=True)
    with storage.locked(copy), storage.staging(copy) as stage:
        for file, data in parent.files.items():
            (stage / file).parent.mkdir(parents=True, exist_ok=True)
            (stage / file).write_bytes(data)
        stage.rename(copy)
    storage.write_whole(path, text)
    return stack


def init(name: str, git: str, pypi: str | None, branch: str | None, submodules: bool = False) -> Path:
    path = _new_manifest(name)
    if pypi is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", pypi):
        raise PatchstackError(f"{pypi!r} is not a package name", "Give --pypi the name that pip installs.")
    mirror = Mirror(git)
    branch = branch or mirror.default_branch() or "main"
    text = manifest.new(manifest.Upstream(mirror.url, pypi, branch, submodules=submodules or None))
    manifest.parse(text, "the new stack")
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_whole(path, text)
    return path
