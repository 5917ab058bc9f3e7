"""Which environment `install` changes, and which of its folders."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from patchstack.errors import PatchstackError
from patchstack.python import dependencies, installed, moves
from patchstack.python.environment import Environment
from patchstack.python.site import Site
from patchstack.stack import installing
from patchstack.stack.model import Stack


def environment(stacks: Sequence[Stack], python: Path | None) -> Environment:
    """The one named; else, of patchstack's own and the activated one, the one that has the stack's foundations."""
    foundations = installing.settings(stacks[0]).foundations
    named = installed.environment(python, stacks)
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if python or not active or Path(active).resolve() == Path(sys.prefix).resolve():
        return named
    both = [named, installed.environment(Path(active), stacks)]
    usable = [one for one in both if all(map(one.version, foundations))]
    if len(usable) > 1:
        raise PatchstackError(
            f"patchstack runs in {sys.prefix}, but {active} is activated, and either could be meant",
            "Name one with --python. For the activated one: --python python",
        )
    return (usable or both)[-1]


def require_foundations(stack: Stack, environment: Environment) -> None:
    if absent := [name for name in installing.settings(stack).foundations if not environment.version(name)]:
        raise PatchstackError(
            f"{environment.python} lacks {' and '.join(absent)}, which patchstack never installs or changes",
            "Name the environment that you train in with --python, or install the build for your machine first.",
        )


def require_unmanaged(environment: Environment) -> None:
    if dependencies.pip_refuses(environment):
        raise PatchstackError(
            f"{environment.python} is externally managed: its packages are the system's to change, as pip says too",
            f"Make an environment of your own: {environment.python} -m venv --system-site-packages DIR\n"
            "To change this one all the same, add --break-system-packages.",
        )


def site(environment: Environment, stacks: Sequence[Stack]) -> Site:
    """The first folder that can be written to, and that no present copy would hide."""
    found = (installed.copies(environment, stack.manifest.upstream.name) for stack in stacks)
    imported = [copies[0].folder for copies in found if copies]
    sites = [Site(environment.python, scheme) for scheme in environment.schemes]
    hiding: list[Path] = []
    for one, scheme in zip(sites, environment.schemes, strict=True):
        hiding = [folder for folder in imported if environment.comes_first(folder.parent, scheme)]
        if one.writable and not hiding:
            return one
    if hiding:
        raise PatchstackError(
            f"{hiding[0]} comes first on Python's path, and would hide what is installed",
            f"Take {hiding[0].parent} off PYTHONPATH, or move that copy away; then run this again.",
        )
    raise _read_only(sites[0])


def changed_site(environment: Environment) -> Site:
    """The folder that an earlier install went to."""
    sites = [Site(environment.python, scheme) for scheme in environment.schemes]
    changed = [one for one in reversed(sites) if one.ours() or (one.folder / moves.JOURNAL).exists()]
    if changed and not changed[0].writable:
        raise _read_only(changed[0])
    return (changed or sites)[0]


def _read_only(site: Site) -> PatchstackError:
    return PatchstackError(
        f"{site.folder} cannot be written to",
        f"Run this as its owner, or make an environment of your own: {site.python} -m venv --system-site-packages DIR",
    )
