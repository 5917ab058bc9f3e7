"""`init`: an empty stack for any upstream."""

import re
from pathlib import Path

from patchstack import storage
from patchstack.errors import PatchstackError
from patchstack.stack import manifest, store
from patchstack.upstream.mirror import Mirror


def init(name: str, git: str, pypi: str | None, branch: str | None, submodules: bool = False) -> Path:
    path = store.folder_of(Path.cwd() / store.FOLDER, name) / manifest.FILE
    if path.exists():
        raise PatchstackError(
            f"{path} exists already", "Add to that stack with `patchstack pin` and `patchstack import`."
        )
    if name and (path.parent / "series").exists():
        raise PatchstackError(f"{path.parent} is a series of the main stack", "Give --stack another name.")
    if pypi is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", pypi):
        raise PatchstackError(f"{pypi!r} is not a package name", "Give --pypi the name that pip installs.")
    mirror = Mirror(git)
    branch = branch or mirror.default_branch() or "main"
    text = manifest.new(manifest.Upstream(mirror.url, pypi, branch, submodules=submodules or None))
    manifest.parse(text, "the new stack")
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_whole(path, text)
    return path
