"""Upstream's git submodules, for a stack that sets `upstream.submodules`."""

import os
import posixpath
import re
from pathlib import Path

from patchstack.errors import PatchstackError
from patchstack.git.objects import Tree
from patchstack.git.repo import Repo
from patchstack.progress import log
from patchstack.stack.guards import check_url
from patchstack.upstream.mirror import Mirror
from patchstack.upstream.sources import Sources

GITLINK = "160000"


def _is_local(url: str) -> bool:
    return url.startswith("file:") or not re.match(r"[^/]+:", url)


def _address(url: str, parent: str) -> str:
    """Where a submodule is. As in git, ./ and ../ start from the address of the repository that holds it."""
    if url.startswith(("./", "../")):
        path = re.sub(r"^\w+://[^/]*|^[^/]+:", "", parent)
        return parent.removesuffix(path) + posixpath.normpath(f"{path}/{url}")
    if _is_local(check_url(url)) and not _is_local(parent):
        raise PatchstackError(
            f"{parent} names the local path {url} as a submodule", "Take `submodules` out of stack.toml."
        )
    return url


def _urls(sources: Sources, tree: Tree) -> dict[str, str]:
    """Each submodule's address by its path, from the tree's .gitmodules."""
    if ".gitmodules" not in tree:
        return {}
    listed = os.fsdecode(sources.objects.run("config", "--blob", tree[".gitmodules"].blob, "--list", "-z"))
    settings = dict(row.partition("\n")[::2] for row in listed.split("\0"))
    paths = {key.removesuffix(".path"): path for key, path in settings.items() if key.endswith(".path")}
    return {path: settings[f"{name}.url"] for name, path in paths.items() if f"{name}.url" in settings}


def expand(sources: Sources, tree: Tree, parent: str | None = None) -> Tree:
    """The tree with each submodule's files in its place, at the commit that the tree names. They are cached."""
    if not sources.upstream.submodules:
        return tree
    expanded = dict(tree)
    for path, url in _urls(sources, tree).items():
        if (link := tree.get(path)) and link.mode == GITLINK:
            mirror = Mirror(_address(url, parent or sources.url))
            mirror.require(link.blob)
            sources.objects.borrow(mirror.repo)
            del expanded[path]
            inner = expand(sources, sources.objects.tree(link.blob), mirror.url)
            expanded |= {f"{path}/{name}": entry for name, entry in inner.items()}
    return expanded


def check_out(sources: Sources, checkout: Path) -> None:
    """Clone the submodules of a checkout that `apply` made. One that is there already is left as it is."""
    if not sources.upstream.submodules:
        return
    repo = Repo(checkout / ".git", checkout)
    rows = (row.split("\t", 1) for row in os.fsdecode(repo.run("ls-files", "--stage", "-z")).split("\0")[:-1])
    if absent := [path for info, path in rows if info.startswith(GITLINK) and not (checkout / path / ".git").exists()]:
        log.info("cloning submodules: %s", ", ".join(absent))
        settings = ["-c", f"remote.origin.url={sources.url}"]  # for addresses that are relative to upstream's
        settings += ["-c", "protocol.file.allow=always"] if _is_local(sources.url) else []
        update = ["submodule", "--quiet", "update", "--init", "--recursive", "--checkout"]
        repo.run(*settings, "--literal-pathspecs", *update, "--", *absent, remote=True)
