"""Upstream's git submodules, for a stack that sets `upstream.submodules`."""

import posixpath
import re

from patchstack.errors import PatchstackError
from patchstack.git.checkout import Checkout
from patchstack.git.objects import GITLINK, Tree
from patchstack.progress import log
from patchstack.stack.guards import check_url
from patchstack.upstream.mirror import Mirror
from patchstack.upstream.sources import Sources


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
    settings = sources.objects.settings(tree[".gitmodules"].blob)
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


def check_out(sources: Sources, checkout: Checkout) -> None:
    """Clone the submodules of a checkout that `apply` made. One that is there already is left as it is."""
    if sources.upstream.submodules and (absent := checkout.absent_submodules()):
        log.info("cloning submodules: %s", ", ".join(absent))
        checkout.clone_submodules(absent, sources.url, _is_local(sources.url))
