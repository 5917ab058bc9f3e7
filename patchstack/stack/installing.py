"""install.toml: what `install` and `doctor` need to know about an upstream's surroundings. The file is optional."""

import re

import msgspec
import tomlkit
from packaging.version import Version

from patchstack.errors import PatchstackError
from patchstack.stack import store
from patchstack.stack.guards import check_series_name
from patchstack.stack.model import Stack

FILE = "install.toml"
SUPERSEDED = "superseded.txt"


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    foundations: list[str] = []  # projects that must be there already, since only the user knows which build is right
    companions: list[str] = []  # stacks in this one's folder, which are installed after it
    extension_changes: list[str] = []  # releases whose Python code and compiled extension do not go with earlier ones

    def __post_init__(self) -> None:
        for version in self.extension_changes:
            Version(version)

    def same_extension(self, one: str, other: str) -> bool:
        """Whether the compiled extension of one release serves the other."""
        return all(
            (Version(one) >= change) == (Version(other) >= change) for change in map(Version, self.extension_changes)
        )


def settings(stack: Stack) -> Settings:
    if not (path := stack.hook(FILE)):
        return Settings()
    try:
        return msgspec.convert(tomlkit.parse(path.read_text("utf-8-sig")).unwrap(), Settings)
    except (ValueError, msgspec.ValidationError, tomlkit.exceptions.TOMLKitError) as error:
        raise PatchstackError(f"{path}: {error}", "Mend the file; docs/reference/formats.md describes it.") from None


def superseded(stack: Stack) -> list[str]:
    """How the fingerprints of this stack's earlier patches begin. `install` takes those out without asking."""
    path = stack.hook(SUPERSEDED)
    return re.sub("#.*", "", path.read_text("utf-8-sig")).lower().split() if path else []


def companions(stack: Stack) -> list[Stack]:
    names = settings(stack).companions
    for name in names:
        check_series_name(name)
    return [store.load(store.folder_of(stack.root, name)) for name in names]
