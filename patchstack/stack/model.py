"""A stack as one immutable value, parsed from the files of its folder."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from patchstack import limits
from patchstack.errors import PatchstackError
from patchstack.stack import added_files, layers, mail, manifest, series, versions
from patchstack.stack.diff import Diff
from patchstack.stack.mail import Meta
from patchstack.stack.manifest import Pin

FOLDER = "patches"
STACKS = "stacks"  # in patches/, for the stacks beside the main one
HOOKS = "hooks"  # in a stack's folder, for its scripts and settings for doctor, bench, audit and install

# An edited stack shares most files with the one before.
_parse_mail = lru_cache(maxsize=2 * limits.PATCHES)(mail.parse)


@dataclass(frozen=True, eq=False)
class Variant:
    """One file of a patch, written against the pin `base`. `path` is relative to the stack's folder."""

    path: str
    base: Pin
    meta: Meta
    diff: Diff

    @cached_property
    def _ranges(self) -> list[SpecifierSet]:
        try:
            return [versions.specifier(text) for text in self.meta.trailers("Applies-To")]
        except InvalidSpecifier as error:
            raise PatchstackError(
                f"{self.path}: Applies-To: {error}", "Give a version range such as >=2.3,<3."
            ) from None

    def applies_to(self, pin: Pin) -> bool:
        """Whether this file's `Applies-To:` trailers, if it has any, allow the pin."""
        return not self._ranges or all(allowed.contains(pin.order, prereleases=True) for allowed in self._ranges)


class _OnPin(Protocol):
    @property
    def base(self) -> Pin: ...


_T = TypeVar("_T", bound=_OnPin)


def serving(variants: Collection[_T], pin: Pin) -> _T:
    """Of a patch's variants, the oldest that is written against `pin` or a newer one, else the newest."""
    if len(variants) == 1:
        return next(iter(variants))
    in_order = sorted(variants, key=lambda one: one.base.order)
    return next((one for one in in_order if one.base.order >= pin.order), in_order[-1])


@dataclass(frozen=True, eq=False)
class Patch:
    """One line of a series, with its variants from the oldest base to the newest.

    SERIES/FILE is written against the stack's base. A variant, SERIES/PIN/FILE, serves PIN and the pins before it.
    A patch that the series lists as PIN/FILE is retired: it serves no pin after PIN.
    """

    series: str
    file: str
    listed: str
    variants: tuple[Variant, ...]
    switched_off: bool = False  # by `extends.without`: it then serves no pin

    @property
    def name(self) -> str:
        return f"{self.series}/{self.file}"

    @property
    def retired(self) -> bool:
        return self.listed != self.file

    @cached_property
    def main(self) -> Variant:
        """The variant that the series lists."""
        return next(variant for variant in self.variants if variant.path == f"{self.series}/{self.listed}")

    @cached_property
    def paths(self) -> set[str]:
        """The files that any of its variants touches."""
        return {path for variant in self.variants for path in variant.diff.paths}

    def variant(self, pin: Pin) -> Variant | None:
        """The variant that serves `pin`, or None where the patch is not meant for it."""
        if self.switched_off or (self.retired and pin.order > self.main.base.order):
            return None
        if len(self.variants) == 1:
            return self.main if self.main.applies_to(pin) else None
        variant = serving(self.variants, pin)
        return variant if self.main.applies_to(pin) and variant.applies_to(pin) else None

    def trailers(self, key: str, pin: Pin | None = None) -> list[str]:
        """A trailer's values in the main variant and, with `pin`, in the variant that serves it."""
        serving = (pin and self.variant(pin)) or self.main
        return list(dict.fromkeys(value for one in (self.main, serving) for value in one.meta.trailers(key)))


def top_folder(root: Path) -> Path:
    """The patches/ folder that holds the stack in `root`. For the main stack that is `root` itself."""
    above = root.parent.parent if root.parent.name == STACKS else root.parent
    while above.name == layers.INHERITED:
        above = above.parent
    nested = above.name == FOLDER or (above / manifest.FILE).exists()
    return above if nested and root.name != FOLDER else root


def stack_name(root: Path) -> str:
    """What --stack calls the stack in this folder: the folder's name, and nothing for the main stack."""
    return "" if top_folder(root) == root else root.name


class Stack:
    """`files` holds every patch whole. `stored` is the same stack as it lies on disk.

    Where the stack extends another, `files` and `patches` hold that one's series too, as if they were ours.
    """

    def __init__(self, root: Path, files: Mapping[str, bytes], switch_off: bool = True) -> None:
        self.root = root
        self.name = stack_name(root)
        self.project = top_folder(root).parent  # the folder that holds patches/
        self.files = files
        self.manifest = manifest.read(files, root)
        copy = layers.inherited(files)
        self.inherited_series = manifest.read(copy, root / layers.INHERITED).series if manifest.FILE in copy else []
        self.own_series = [name for name in self.manifest.series if name not in self.inherited_series]
        listed = [(name, entry) for name in self.manifest.series for entry in self._listed(name)]
        if len(listed) > limits.PATCHES:
            raise PatchstackError(
                f"{root} lists {len(listed):,} patches; the limit is {limits.PATCHES:,}", "Squash some."
            )
        self.patches = [self._patch(name, entry) for name, entry in listed]
        self.by_name = {patch.name: patch for patch in self.patches}
        if len(self.by_name) < len(self.patches):
            twice = next(patch for patch in self.patches if self.by_name[patch.name] is not patch)
            raise PatchstackError(f"{root / twice.series}/series lists {twice.file} twice", "Remove one of the lines.")
        if switch_off and self.manifest.extends:
            self._switch_off()

    def _switch_off(self) -> None:
        off: set[Patch] = set()
        for prefix in layers.prefixes(self.files):
            extends = manifest.document_of(self.files[prefix + manifest.FILE]).get("extends", {})
            for name in extends.get("without", []):
                if not (found := [patch for patch in self.named(name) if patch.series in self.inherited_series]):
                    raise PatchstackError(
                        f"{self.root / prefix / manifest.FILE}: `without`: {str(name)!r} is no inherited patch",
                        "Write it as SERIES/FILE or SERIES, or take it out.",
                    )
                off.update(found)
        self.patches = [replace(patch, switched_off=True) if patch in off else patch for patch in self.patches]
        self.by_name = {patch.name: patch for patch in self.patches}
        self.__dict__.pop("_by_spelling", None)

    @cached_property
    def own(self) -> list[Patch]:
        """The patches that are not inherited. A companion of the stack that we extend has none."""
        if layers.INHERITED in self.root.parts:
            return []
        return [patch for patch in self.patches if patch.series not in self.inherited_series]

    @classmethod
    def from_stored(cls, root: Path, stored: Mapping[str, bytes]) -> "Stack":
        settings = manifest.read(stored, root)
        pins = {pin.version for pin in settings.pins}
        files = added_files.put_in(root, stored, pins)
        if manifest.FILE in (copy := layers.inherited(stored)):
            files |= _series_of(cls.from_stored(root / layers.INHERITED, copy), settings, stored)
        stack = cls(root, files)
        if settings.added_files == "beside-patches":
            added_files.check_no_stray(root, stack.files, pins)
        stack.__dict__["stored"] = stored
        return stack

    @cached_property
    def stored(self) -> Mapping[str, bytes]:
        files = {p: data for p, data in self.files.items() if p.partition("/")[0] not in self.inherited_series}
        if self.manifest.added_files == "in-patches":
            return files
        diffs = [
            {one.path: one.diff for one in (patch.main, *patch.variants)}
            for patch in self.patches
            if patch.main.path in files
        ]
        for path in sorted(files.keys() - {path for variants in diffs for path in variants}):
            if path.endswith(".patch") and f"{path.partition('/')[0]}/series" in files:  # one that is switched off
                with suppress(PatchstackError):
                    diffs.append({path: _parse_mail(files[path], path).diff})
        return added_files.take_out(files, diffs, {pin.version for pin in self.manifest.pins})

    def changes_to(self, new: "Stack") -> dict[str, bytes | None]:
        """What would be written to disk, or removed where None, to make this stack `new`."""
        paths = sorted({*self.stored, *new.stored})
        return {path: new.stored.get(path) for path in paths if self.stored.get(path) != new.stored.get(path)}

    def restored(self, changes: Mapping[str, bytes | None]) -> "Stack":
        """As `edited`, for files as they lie on disk."""
        stored = {**self.stored, **changes}
        return Stack.from_stored(self.root, {path: data for path, data in stored.items() if data is not None})

    def _listed(self, name: str) -> list[series.Listed]:
        if f"{name}/series" not in self.files:
            raise PatchstackError(
                f"{self.root / name}/series is missing", f"Restore it, or take {name!r} out of {manifest.FILE}."
            )
        return series.parse(self.files[f"{name}/series"], f"{self.root / name}/series")

    def _patch(self, name: str, entry: series.Listed) -> Patch:
        listed = f"{name}/{entry.path}"
        if listed not in self.files:
            raise PatchstackError(
                f"{self.root / name}/series:{entry.line}: there is no file {entry.path}",
                "Restore the file, mend the name (letter case counts) or remove the line.",
            )
        folder, _, rest = entry.path.partition("/")
        file = rest if rest and any(folder == pin.version for pin in self.manifest.pins) else entry.path
        bases = {variant_path(name, file, pin): pin for pin in self.manifest.pins}
        if file == entry.path:
            base = self.manifest.base_pin
            if (shadow := variant_path(name, file, base)) in self.files:
                raise PatchstackError(
                    f"{self.root / shadow} and {listed} are both written against {base.version}", "Remove one."
                )
            bases[listed] = base
        variants = []
        for path, pin in bases.items():
            if path in self.files:
                read = _parse_mail(self.files[path], f"{self.root}/{path}", entry.strip if path == listed else None)
                variants.append(Variant(path, pin, read.meta, read.diff))
        if len(variants) > 1:
            variants.sort(key=lambda variant: variant.base.order)
        return Patch(name, file, entry.path, tuple(variants))

    def hook(self, name: str) -> Path | None:
        """Where this stack has the hook `name`: in hooks/, beside stack.toml, or in the stack that it extends."""
        paths = (prefix + path for prefix in layers.prefixes(self.files) for path in (f"{HOOKS}/{name}", name))
        return next((self.root / path for path in paths if path in self.files), None)

    def destination(self, dest: Path | None, ending: str) -> Path:
        """Where a command writes: the user's --dest, else build/UPSTREAM-ENDING."""
        dest = (dest or Path("build", f"{self.manifest.upstream.name}-{ending}")).resolve()
        if dest.is_relative_to(self.root):
            raise PatchstackError(f"{dest} is inside the stack's folder", "Choose another --dest.")
        return dest

    def in_series(self, name: str) -> list[Patch]:
        return [patch for patch in self.patches if patch.series == name]

    @cached_property
    def _by_spelling(self) -> dict[str, list[Patch]]:
        found: dict[str, list[Patch]] = {}
        for patch in self.patches:
            for spelling in {patch.name, patch.file, *(variant.path for variant in patch.variants)}:
                found.setdefault(spelling, []).append(patch)
        return found

    def named(self, name: str, near: str = "", series_too: bool = True) -> list[Patch]:
        """The patches that a name stands for, wherever a user writes one. The first of these readings counts:

        SERIES/FILE or the path of one of its files, a file of the series `near`, a whole series, any series' file.
        The ending .patch may be left out.
        """
        name = name.strip()
        for folder in (self.root, ".", self.root.relative_to(self.project), self.root.name):
            name = name if name in self._by_spelling else name.removeprefix(f"{folder}/")
        for spelling in (name, f"{name}.patch", f"{near}/{name}", f"{near}/{name}.patch"):
            if "/" in spelling and spelling in self._by_spelling:
                return self._by_spelling[spelling]
        if series_too and name.rstrip("/") in self.manifest.series:
            return self.in_series(name.rstrip("/"))
        found = self._by_spelling.get(name) or self._by_spelling.get(f"{name}.patch", [])
        if len(found) > 1:
            raise PatchstackError(f"{name!r} may be {' or '.join(one.name for one in found)}", "Give the full name.")
        return found

    def patch(self, name: str) -> Patch:
        if not (found := self.named(name, series_too=False)):
            raise PatchstackError(
                f"there is no patch {name!r}", "Write it as SERIES/FILE. `patchstack status --offline` lists them."
            )
        return found[0]

    def chosen(self, series: Collection[str] | None, names: Collection[str] | None) -> set[Patch] | None:
        """Exactly the patches that --series and --patch name, without those that they need. None without either."""
        for name in series or ():
            if name not in self.manifest.series:
                raise PatchstackError(
                    f"there is no series {name!r}", f"The series are: {', '.join(self.manifest.series) or 'none yet'}."
                )
        if not series and not names:
            return None
        return {*(patch for patch in self.patches if patch.series in (series or ())), *map(self.patch, names or ())}

    def needs(self, patch: Patch, pin: Pin | None = None) -> list[Patch]:
        """The patches that `Depends-On:` names."""
        needed: list[Patch] = []
        for name in re.findall(r"[^,\s]+", " ".join(patch.trailers("Depends-On", pin))):
            if not (found := self.named(name, patch.series)):
                raise PatchstackError(
                    f"{self.root / patch.main.path}: 'Depends-On: {name}' names no patch or series",
                    "Write it as SERIES/FILE.patch, or remove the trailer.",
                )
            needed += found
        return needed

    def select(self, series: Collection[str] | None, pin: Pin | None = None) -> list[Patch]:
        """The patches of these series (by default, of all) and those they depend on, in order."""
        chosen = self.chosen(series, None)
        return self.patches if chosen is None else self.with_needs(chosen, pin)

    def with_needs(self, patches: Iterable[Patch], pin: Pin | None = None) -> list[Patch]:
        chosen: set[Patch] = set()
        waiting = list(patches)
        while waiting:
            if (patch := waiting.pop()) not in chosen:
                chosen.add(patch)
                waiting += self.needs(patch, pin)
        return [patch for patch in self.patches if patch in chosen]

    def edited(self, changes: Mapping[str, bytes | None]) -> "Stack":
        """The stack with these files written, or removed where None. Nothing is stored before `store.save`."""
        files = {**self.files, **changes}
        return Stack(self.root, {path: data for path, data in files.items() if data is not None})

    def with_variants(self, pin: Pin, texts: Mapping[str, bytes]) -> "Stack":
        """The stack in which these patches, by name, have these texts in stored form as their variants for `pin`."""
        changes = {}
        for name, text in texts.items():
            patch = self.by_name[name]
            path = patch.main.path if patch.main.base == pin else variant_path(patch.series, patch.file, pin)
            changes[path] = text
            if path == patch.main.path and patch.main.diff.strip != 1:  # The stored form needs no -pN.
                listing = f"{patch.series}/series"
                changes[listing] = series.renamed(
                    changes.get(listing, self.files[listing]), {patch.listed: patch.listed}
                )
        return self.edited(changes) if changes else self

    def listing(self, name: str, paths: Sequence[str]) -> dict[str, bytes]:
        """The file that makes the series `name` list exactly `paths`, for `edited`."""
        return {f"{name}/series": series.rewrite(self.files.get(f"{name}/series", b""), paths)}

    def with_series(self, name: str) -> "Stack":
        if name in self.manifest.series:
            return self
        listed = self.files.get(f"{name}/series", b"")
        return self.edited(
            {manifest.FILE: manifest.edit(self.files[manifest.FILE], add_series=name), f"{name}/series": listed}
        )


def variant_path(series: str, file: str, pin: Pin | None) -> str:
    """Where the variant for `pin` lies. Without a pin, the one for the stack's base."""
    return f"{series}/{pin.version}/{file}" if pin else f"{series}/{file}"


def _series_of(parent: Stack, settings: manifest.Manifest, ours: Collection[str]) -> dict[str, bytes]:
    """The files that a stack with these settings and files takes over from `parent`."""
    root, names = parent.root.parent, parent.manifest.series
    if settings.base != parent.manifest.base:
        raise PatchstackError(f"{root / manifest.FILE}: `base` is inherited, and cannot be set", "Remove that line.")
    if hidden := [path for path in ours if path.partition("/")[0] in names]:
        raise PatchstackError(
            f"{root / hidden[0]} would not be read, since the series of that name is inherited",
            "Move it into a series of your own.",
        )
    return {path: data for path, data in parent.files.items() if path.partition("/")[0] in names}


def file_name(wanted: str, taken: Collection[str]) -> str:
    """A patch file name made from a subject or another file's name, and not among `taken`."""
    stem = re.sub(r"\.(patch|diff)$", "", wanted)
    stem = re.sub(r"[^\w.+]+|\.{2,}", "-", stem, flags=re.ASCII)[:72].strip("-.") or "patch"
    name, count = f"{stem}.patch", 1
    while name in taken:
        count += 1
        name = f"{stem}-{count}.patch"
    return name
