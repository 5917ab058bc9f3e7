"""stack.toml: the upstream, its pins, the series in order, and the build and test settings."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomlkit
from packaging.version import InvalidVersion, Version

from patchstack.errors import PatchstackError
from patchstack.stack import layers, versions
from patchstack.stack.guards import check_argument, check_path, check_series_name, check_url

FORMAT = 1
FILE = layers.MANIFEST

CommitId = Annotated[str, msgspec.Meta(pattern="^([0-9a-fA-F]{40}|[0-9a-fA-F]{64})$")]
Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{64}$")]


class Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Upstream(Table):
    git: str
    pypi: str | None = None
    branch: str = "main"
    issues: dict[str, int] | None = None  # by series
    submodules: bool | None = None

    @property
    def name(self) -> str:
        last = self.pypi or self.git.rstrip("/").removesuffix(".git").rstrip("/").rpartition("/")[2]
        return re.sub(r"[^\w.-]+", "-", last).strip(".-") or "upstream"


class Pin(Table):
    version: str
    commit: CommitId | None = None
    sha256: Sha256 | None = None
    rolling: bool | None = None  # a snapshot that `rebase` added, and that the next rebase replaces
    tag: str | None = None
    url: str | None = None  # of a release tarball; without it, `sha256` is that of the sdist on the package index

    def __post_init__(self) -> None:
        if not (self.commit or self.sha256):
            raise ValueError(f"the pin {self.version} needs a `commit`, a `sha256` or both")
        if self.url and not self.sha256:
            raise ValueError(f"the pin {self.version} needs the `sha256` of its tarball")
        # Without a tag or a tarball, a release's version is Python's, where 3.3a means the alpha 3.3a0.
        as_spelled = self.tag or self.url or self.snapshot
        self.version = versions.normal(self.version) if as_spelled else str(Version(self.version))
        self.commit = self.commit and self.commit.lower()
        self.sha256 = self.sha256 and self.sha256.lower()

    @property
    def order(self) -> Version:
        return versions.order(self.version)

    @property
    def snapshot(self) -> bool:
        """Whether this is a commit between releases, versioned RELEASE+git.TIME.gCOMMIT."""
        return "+git." in self.version


class Device(Table):
    env: dict[str, str] = {}
    args: list[str] = []
    preload: list[str] = []


class TestSettings(Table):
    files: list[str] = msgspec.field(default_factory=lambda: ["tests/*", "test/*", "test_*.py", "*/test_*.py"])
    requires: list[str] = []
    paths: list[str] = []
    prepare: str | None = None
    command: str | None = None
    junit: str | None = None
    cpu: Device = msgspec.field(default_factory=Device)
    cuda: Device = msgspec.field(default_factory=Device)


class Flavour(Table):
    env: dict[str, str] = {}
    requires: list[str] = []
    generated: list[str] = []


class BuildSettings(Flavour):
    isolated: bool = True
    omitted: list[str] = []
    command: str | None = None
    artifacts: list[str] = []
    cuda: Flavour | None = None


class Extends(Table):
    stack: str  # a bundled stack's name, a folder or a git URL
    branch: str | None = None
    commit: CommitId | None = None
    patchstack: str | None = None  # the release that a bundled stack came with
    state: str | None = None  # a digest of the copy in @inherited/
    without: list[str] = []  # its patches and series that are switched off

    def __post_init__(self) -> None:
        if self.patchstack:
            Version(self.patchstack)


class Manifest(Table):
    format: int
    upstream: Upstream
    extends: Extends | None = None
    base: str | None = None
    series: list[str] = []
    added_files: Literal["in-patches", "beside-patches"] = "in-patches"
    pins: list[Pin] = []
    test: TestSettings = msgspec.field(default_factory=TestSettings)
    build: BuildSettings = msgspec.field(default_factory=BuildSettings)

    def find(self, version: str) -> Pin | None:
        """The pin that has this tag or version."""
        if tagged := [pin for pin in self.pins if pin.tag == version]:
            return tagged[-1]
        for read in (versions.order, Version):
            with suppress(InvalidVersion):
                if same := [pin for pin in self.pins if pin.order == read(version)]:
                    return same[0]
        return None

    def pin(self, spec: str | None = None) -> Pin:
        """The pin that SPEC names: a version, a tag, a family such as v2.x, a commit id, or by default the newest."""
        if not self.pins:
            raise PatchstackError("the stack has no pin yet", "Add one: patchstack pin TAG")
        releases = [pin for pin in self.pins if not pin.snapshot]
        if spec is None:
            # Users of a published package get a release unless they ask for a snapshot.
            return (releases if self.upstream.pypi and releases else self.pins)[-1]
        spec = spec.strip()
        if family := re.fullmatch(r"v?(\d+(?:\.\d+)*)\.[x*]", spec, re.IGNORECASE):
            prefix = tuple(map(int, family[1].split(".")))
            found = [pin for pin in releases if (*pin.order.release, 0, 0)[: len(prefix)] == prefix]
        elif exact := self.find(spec):
            found = [exact]
        elif spec == self.upstream.branch:
            found = [pin for pin in self.pins if pin.snapshot]
        else:
            found = [pin for pin in self.pins if len(spec) >= 7 and (pin.commit or "").startswith(spec.lower())]
        if not found:
            raise PatchstackError(
                f"no pin matches {spec!r}; the pins are {', '.join(pin.version for pin in self.pins)}",
                "Name one of them, or add it: patchstack pin TAG",
            )
        return found[-1]

    @property
    def base_pin(self) -> Pin:
        """The pin that the patches are written against."""
        return self.pin(self.base)


def document_of(data: bytes) -> tomlkit.TOMLDocument:
    return tomlkit.parse(data.decode("utf-8-sig").replace("\r\n", "\n"))


def _merged(below: dict[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    return below | {
        key: _merged(below[key], value) if isinstance(value, dict) and isinstance(below.get(key), dict) else value
        for key, value in above.items()
    }


def _on_top_of(parent: Manifest, own: dict[str, Any]) -> dict[str, Any]:
    """Our settings win, key by key. Our series come after the parent's, and our pins are added to its."""
    below = msgspec.to_builtins(parent) | {"extends": None}
    pins = [pin for pin in msgspec.convert(own.get("pins", []), list[Pin]) if not parent.find(pin.version)]
    series = msgspec.convert(own.get("series", []), list[str])
    if twice := [name for name in series if name in parent.series]:
        raise ValueError(f"the stack that this one extends has a series {twice[0]} too; rename yours, and its folder")
    return _merged(below, own) | {"series": parent.series + series, "pins": msgspec.to_builtins(parent.pins + pins)}


def read(files: Mapping[str, bytes], root: Path) -> Manifest:
    """The manifest of the stack with these files, with all that it inherits."""
    found = None
    for prefix in reversed(layers.prefixes(files)):
        found = parse(files[prefix + FILE], str(root / prefix / FILE), found)
    assert found
    return found


def parse(data: bytes, where: str, parent: Manifest | None = None) -> Manifest:
    hint = "Mend the file; docs/reference/formats.md describes it."
    try:
        raw = document_of(data).unwrap()
        if isinstance(raw.get("format"), int) and raw["format"] != FORMAT:
            raise PatchstackError(
                f"{where}: format {raw['format']} is not one that this patchstack reads ({FORMAT})",
                "Upgrade patchstack.",
            )
        if parent and "extends" not in raw:
            raise ValueError(f"it has no table [extends], though {layers.INHERITED}/ lies beside it")
        if not parent and "extends" in raw and "upstream" not in raw:
            raise PatchstackError(
                f"{where} extends another stack, but the copy of that in {layers.INHERITED}/ is missing",
                "Restore that folder with git. It must be committed with the rest of the stack.",
            )
        manifest = msgspec.convert(_on_top_of(parent, raw) if parent else raw, Manifest)
    except (ValueError, msgspec.ValidationError, tomlkit.exceptions.TOMLKitError) as error:
        raise PatchstackError(f"{where}: {error}", hint) from None
    manifest.pins.sort(key=lambda pin: pin.order)
    for kind, names in (("series", manifest.series), ("pin", [pin.order for pin in manifest.pins])):
        if twice := next((name for at, name in enumerate(names) if name in names[:at]), None):
            raise PatchstackError(f"{where}: {kind} {twice} is listed twice", hint)
    if manifest.pins and not (manifest.base and manifest.find(manifest.base)):
        raise PatchstackError(f"{where}: `base` must name the pin that the patches are written against", hint)
    try:
        for url in (manifest.upstream.git, *(pin.url for pin in manifest.pins if pin.url)):
            check_url(url)
        check_argument(manifest.upstream.branch, "branch")
        for name in manifest.series:
            check_series_name(name)
        for path in filter(None, (*manifest.test.paths, manifest.test.junit, *manifest.build.artifacts)):
            check_path(path, "a path under [test] or [build]")
    except PatchstackError as error:
        raise PatchstackError(f"{where}: {error.problem}", error.hint) from None
    return manifest


def _fields(table: Table) -> dict[str, object]:
    return {key: value for key, value in msgspec.structs.asdict(table).items() if value is not None}


def new(upstream: Upstream) -> bytes:
    return tomlkit.dumps({"format": FORMAT, "series": [], "upstream": _fields(upstream)}).encode()


def extending(data: bytes | None, extends: Extends) -> bytes:
    """A manifest, or a new one, with this table [extends]."""
    document = document_of(data or tomlkit.dumps({"format": FORMAT, "series": []}).encode())
    document.pop("base", None)
    table = document.setdefault("extends", tomlkit.table())
    for key, value in msgspec.structs.asdict(extends).items():
        if value is None:
            table.pop(key, None)
        elif table.get(key) != value:  # A list that stays keeps its comments.
            table[key] = value
    return tomlkit.dumps(document).encode()


def edit(
    data: bytes, *, add_pin: Pin | None = None, drop_pin: Pin | None = None, base: str = "", add_series: str = ""
) -> bytes:
    """The same manifest, comments and all, with these changes."""
    document = document_of(data)
    if add_pin:
        document.setdefault("pins", tomlkit.aot()).append(_fields(add_pin))
    if drop_pin:
        pins = document.setdefault("pins", tomlkit.aot())
        del pins[[msgspec.convert(pin.unwrap(), Pin).order for pin in pins].index(drop_pin.order)]
    if base:
        document["base"] = base
    if add_series:
        document.setdefault("series", []).append(add_series)
    return tomlkit.dumps(document).encode()
