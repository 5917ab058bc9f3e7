"""How a stack that extends another lies on disk.

    patches/
      stack.toml     [extends], our series, and the settings in which we differ
      ours/
      @inherited/    the other stack's folder as it was at the last `update`. It may extend a third in the same way

With that copy, a stack needs nothing from outside, and gives the same commits on every machine. No series can have the
folder's name.
"""

from collections.abc import Container, Mapping
from itertools import count, takewhile

INHERITED = "@inherited"
MANIFEST = "stack.toml"


def prefixes(files: Container[str]) -> list[str]:
    """What the paths of each layer start with: nothing for the stack's own, then those of the stacks beneath it."""
    return list(takewhile(lambda prefix: prefix + MANIFEST in files, (f"{INHERITED}/" * depth for depth in count())))


def inherited(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The copy of the other stack, by the paths that it has there."""
    start = f"{INHERITED}/"
    return {path.removeprefix(start): data for path, data in files.items() if path.startswith(start)}


def with_inherited(files: Mapping[str, bytes], copy: Mapping[str, bytes]) -> dict[str, bytes]:
    own = {path: data for path, data in files.items() if not path.startswith(f"{INHERITED}/")}
    return own | {f"{INHERITED}/{path}": data for path, data in copy.items()}
