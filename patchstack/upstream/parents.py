"""Getting the present state of the stack that ours extends."""

import hashlib
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import msgspec
import tomlkit
from packaging.version import Version

from patchstack.errors import PatchstackError
from patchstack.git.objects import scratch
from patchstack.stack import layers, manifest, store
from patchstack.stack.guards import check_url
from patchstack.stack.manifest import Extends
from patchstack.stack.model import FOLDER, stack_name, top_folder
from patchstack.upstream.mirror import Mirror, absolute

_WHAT_IT_CAN_BE = "Name a bundled stack, such as mamba-ssm, or a folder or git URL with patches/ in it."
# The copy must reach every clone whole, although many repositories ignore build/ or *.patch, or convert line ends.
_FOR_GIT = {".gitignore": b"!*\n__pycache__/\n.DS_Store\n", ".gitattributes": b"* -text\n"}


@dataclass(frozen=True)
class Parent:
    """The files for @inherited/ and their commit or the release of patchstack that they came with."""

    files: dict[str, bytes]
    commit: str | None = None
    release: str | None = None

    def noted_in(self, extends: Extends) -> Extends:
        """The table that records this state. A commit that leaves the stack as it was is no news."""
        state = state_of(self.files)
        if state == extends.state:
            return extends
        return msgspec.structs.replace(extends, commit=self.commit, patchstack=self.release, state=state)


def state_of(files: Mapping[str, bytes]) -> str:
    """A digest of a stack's files, the same whichever line ends git has given them."""
    no_part = {path for path in files if path.rpartition("/")[2] in (*_FOR_GIT, ".DS_Store") and "/files/" not in path}
    texts = {path: data.replace(b"\r\n", b"\n") for path, data in files.items() if path not in no_part}
    listed = [(path, hashlib.sha256(data).hexdigest()) for path, data in sorted(texts.items())]
    return hashlib.sha256(ascii(listed).encode()).hexdigest()[:16]


def _is_bundled(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.+-]*", source)) and (store.bundled(source) / manifest.FILE).exists()


def _is_relative(address: str) -> bool:
    return not re.match(r"[^/]+:|[/~]", address)


def _seen_from(project: Path, path: Path) -> str:
    relative = os.path.relpath(path, project)
    return relative if relative.startswith(".") else f"./{relative}"


def recorded(source: str, project: Path) -> str:
    """What a user typed, as stack.toml holds it. A relative path stays one, and starts from the project."""
    if _is_bundled(source):
        return source
    return _seen_from(project, Path(source).absolute()) if _is_relative(check_url(source)) else source


def _stack_in(folder: Path, name: str) -> Path | None:
    """The stack that a project, its patches/ or a stack's own folder stands for. A further stack takes its namesake."""
    places = (store.folder_of(top, one) for one in (name, "") for top in (folder / FOLDER, folder))
    return next((place for place in places if (place / manifest.FILE).is_file()), None)


def _relocated(text: bytes, old: Path, new: Path) -> bytes:
    """A manifest of the project `old`, with paths that lead to the same places from the project `new`."""
    document = manifest.document_of(text)
    places = [(document.get("upstream", {}), "git"), *((pin, "url") for pin in document.get("pins", []))]
    places = [(table, key) for table, key in places if _is_relative(table.get(key, "/"))]
    if document.get("extends", {}).get("stack", "").startswith("."):
        places.append((document["extends"], "stack"))
    for table, key in places:
        table[key] = _seen_from(new, old / table[key])
    return tomlkit.dumps(document).encode() if places else text


def _from_folder(folder: Path, project: Path) -> Parent:
    parent = store.load(folder)
    files = store.with_companions(parent)
    for path, data in files.items():
        *folders, name = path.split("/")
        if name == manifest.FILE and "files" not in folders:
            files[path] = _relocated(data, parent.project, project)
    return Parent(files)


def _from_bundled(extends: Extends, project: Path) -> Parent:
    release = metadata.version("patchstack")
    if extends.patchstack and Version(release) < Version(extends.patchstack):
        raise PatchstackError(
            f"this is patchstack {release}, whose {extends.stack} is older than the one from {extends.patchstack} here",
            "Upgrade patchstack, then update.",
        )
    return Parent(_from_folder(store.bundled(extends.stack), project).files, release=release)


def _from_git(url: str, branch: str | None, name: str) -> Parent:
    mirror = Mirror(url)
    try:
        mirror.update()
    except PatchstackError as error:
        raise PatchstackError(f"cannot find the stack to extend: {error.problem}", _WHAT_IT_CAN_BE) from None
    commit = mirror.resolve(branch or mirror.default_branch() or "main")
    with scratch() as objects, tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
        objects.borrow(mirror.repo)
        inside = {path: entry for path, entry in objects.tree(commit).items() if path.startswith(f"{FOLDER}/")}
        objects.extract(inside, Path(temporary))
        if not (folder := _stack_in(Path(temporary).resolve(), name)):
            raise PatchstackError(f"{url} has no {FOLDER}/{manifest.FILE} at {commit[:12]}", _WHAT_IT_CAN_BE)
        return Parent(store.with_companions(store.load(folder)), commit)


def _check_no_circle(root: Path, project: Path, source: str, parent: Parent) -> None:
    """Each copy names the stack that it extends in its turn, so the whole line is known."""
    documents = (manifest.document_of(parent.files[at + manifest.FILE]) for at in layers.prefixes(parent.files))
    line = [source, *(str(one["extends"]["stack"]) for one in documents if "extends" in one)]
    seen = {str(root)}
    for one in line:
        address = one if _is_bundled(one) else absolute(one, project)
        address = str(_stack_in(Path(address), stack_name(root)) or address)
        if address in seen:
            raise PatchstackError(
                f"the stacks extend each other in a circle: this one extends {', which extends '.join(line)}",
                "Take the table [extends] out of one of them.",
            )
        seen.add(address)


def fetch(extends: Extends, root: Path, project: Path | None = None) -> Parent:
    """The stack that the one in `root` extends, as it is now. Paths start from `project`, by default its own."""
    project, name = project or top_folder(root).parent, stack_name(root)
    address = absolute(extends.stack, project)
    if _is_bundled(extends.stack):
        parent = _from_bundled(extends, project)
    elif not extends.branch and (folder := _stack_in(Path(address), name)):
        parent = _from_folder(folder, project)
    elif address.startswith("/") and not Path(address).exists():
        raise PatchstackError(f"cannot find the stack to extend: there is no {address}", _WHAT_IT_CAN_BE)
    else:
        parent = _from_git(address, extends.branch, name)
    _check_no_circle(root, project, extends.stack, parent)
    return replace(parent, files=parent.files | _FOR_GIT)
