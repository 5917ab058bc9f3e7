"""A folder of installed packages: putting wheels into it, and putting back what they replaced.

All that this needs lies in the folder itself, so it needs no pip there, no cache and no network:

    site-packages/.patchstack/
        saved/NAME/    what the first install of NAME replaced
        kept/NAME-N/   what left the environment, and held files that patchstack did not write. It is never emptied
        work/          wheels that are unpacked and wait to move in; files on their way out

Below each, files keep their paths from the environment's root, such as lib/python3.12/site-packages/demo and bin/demo.
"""

import csv
import fcntl
import os
import shutil
import stat
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import installer
import msgspec
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile

from patchstack.progress import log
from patchstack.python import intent, keeping, moves, wheels
from patchstack.python.environment import Distribution, Scheme, distributions
from patchstack.python.keeping import INSTALLER

LOCK = ".patchstack.lock"


@dataclass(frozen=True)
class Unpacked:
    """Wheels that will move in together, in place of the project `name`. The files `staying` do not move."""

    name: str
    folder: Path
    staying: Collection[Path]


class Site:
    def __init__(self, python: str, scheme: Scheme) -> None:
        self.python = python
        self.folder = Path(scheme.site)
        self._root = Path(os.path.commonpath([scheme.site, scheme.scripts]))
        self._scripts = Path(scheme.scripts)
        self._saved = self.folder / moves.FOLDER / "saved"
        self._work = self.folder / moves.FOLDER / "work"
        self.kept = self.folder / moves.FOLDER / "kept"
        self.project_change = self.folder / moves.FOLDER / "uv-project.json"

    @property
    def writable(self) -> bool:
        return os.access(next(path for path in (self.folder, *self.folder.parents) if path.exists()), os.W_OK)

    def named(self, name: str) -> list[Distribution]:
        return [found for found in distributions(self.folder) if found.name == name]

    def ours(self) -> dict[str, Distribution]:
        """What patchstack installed here, and no other installer has replaced since."""
        found = distributions(self.folder)
        theirs = {one.name for one in found if one.text("INSTALLER") != INSTALLER and not self._noted(one)}
        return {one.name: one for one in found if one.name not in theirs}

    def _noted(self, distribution: Distribution) -> bool:
        """uv installs the very wheel again that `install` has put in and named in the lock file."""
        note = intent.read_note(self.folder, distribution.name)
        return bool(note and note.version == distribution.version)

    def saved(self, name: str) -> Distribution | None:
        """What `restore` would put back."""
        return next(iter(distributions(self.packages_in(self._saved / name))), None)

    def packages_in(self, folder: Path) -> Path:
        return folder / self.folder.relative_to(self._root)

    def files_of(self, distribution: Distribution) -> set[Path]:
        """The files that its record lists, where they lie while it is installed."""
        rows = csv.reader(distribution.text("RECORD").splitlines())
        paths = {Path(os.path.normpath(self.folder / row[0])) for row in rows if row}
        return {path for path in paths if path.is_relative_to(self._root)} | {self.folder / distribution.path.name}

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the folder for a change. First finish what a killed run began, and remove what it left."""
        with self._locked():
            with self._modes():
                if moves.finish(self.folder):
                    log.warning("finished the step that an earlier run left half done in %s", self.folder)
            self._clear()
            own = self.folder / moves.FOLDER
            own.mkdir(exist_ok=True)
            self._share(own, stat.S_ISGID)  # All that is made in it then has the group too.
            try:
                yield
            finally:
                if not (self.folder / moves.JOURNAL).exists():
                    self._clear()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The lock lies in the folder, so that it holds for every user and node that shares it."""
        lock = self.folder / LOCK
        self.folder.mkdir(parents=True, exist_ok=True)
        while True:
            with self._modes():
                file = lock.open("a")
            with file:
                self._share(lock)
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    log.warning("waiting for another install into %s", self.folder)
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not (lock.exists() and os.path.samestat(os.fstat(file.fileno()), lock.stat())):
                    continue  # The run before removed this file as it ended.
                try:
                    yield
                finally:
                    lock.unlink()
                return

    @contextmanager
    def _modes(self) -> Iterator[None]:
        """Give new files the modes of the folder, whatever the umask of whoever installs."""
        umask = os.umask(~self.folder.stat().st_mode & 0o077)
        try:
            yield
        finally:
            os.umask(umask)

    def _share(self, path: Path, more: int = 0) -> None:
        """Give it the folder's group and, if it is a folder too, exactly that one's mode and `more`."""
        folder = self.folder.stat()
        # Only its owner may, and only as a member of the group. A lock is gone when its holder ends.
        with suppress(PermissionError, FileNotFoundError):
            if path.is_dir():
                path.chmod(folder.st_mode | more)
            os.chown(path, -1, folder.st_gid)

    def _clear(self) -> None:
        with self._modes():
            for folder in [*self._work.glob("incoming/*"), *self._work.glob("outgoing/*")]:
                self._let_go(folder)
        shutil.rmtree(self._work, ignore_errors=True)
        for folder in self._saved.glob("*"):
            if not self._files_in(folder):
                shutil.rmtree(folder)
        for folder in (self._saved, self._saved.parent):
            with suppress(OSError):
                folder.rmdir()

    def _let_go(self, folder: Path) -> None:
        elsewhere = [self._root, *(saved for saved in [self._saved / folder.name] if saved != folder)]
        keeping.let_go(folder, distributions(self.packages_in(folder)), elsewhere, self.kept, self._work / "trash")

    def unpack(
        self,
        name: str,
        files: Sequence[Path],
        extensions: Sequence[tuple[Path, Path]] = (),
        note: intent.Note | None = None,
        own_extensions: bool = True,
    ) -> Unpacked:
        """Nothing that Python sees changes yet. Each extension is a file to keep, and its path among the packages.

        With `own_extensions`, they are listed as the new distribution's, so that uninstalling that removes them.
        """
        folder = self._work / "unpacking" / name
        packages = self.packages_in(folder)
        places = {"purelib": packages, "platlib": packages, "data": folder, "headers": folder / "include" / name}
        places["scripts"] = folder / self._scripts.relative_to(self._root)
        destination = SchemeDictionaryDestination(
            {key: str(path) for key, path in places.items()}, self.python, "posix"
        )
        with self._modes(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skip installing")  # bytecode that a wheel ships, as regex's does
            for wheel in files:
                with WheelFile.open(wheel) as source:
                    installer.install(source, destination, {"INSTALLER": f"{INSTALLER}\n".encode()})
            if note:
                intent.note_file(packages, name).write_bytes(msgspec.json.encode(note))
            for made in folder.rglob("*"):
                self._share(made)
            staying = []
            for file, path in extensions:
                if (packages / path).exists():
                    continue
                if file == self.folder / path and not (packages / path.parts[0]).exists():
                    staying.append(file)
                else:
                    _link(file, packages / path)
                if own_extensions:
                    # One from outside this folder is a copy that patchstack wrote. Any other is the user's only one.
                    digest = "" if file.is_relative_to(self.folder) else wheels.digest(file.read_bytes())
                    with (distributions(packages)[0].path / "RECORD").open("a", newline="") as record:
                        csv.writer(record, lineterminator="\n").writerow([path, digest, ""])
            (self._work / "incoming").mkdir(exist_ok=True)
        return Unpacked(name, folder.rename(self._work / "incoming" / name), staying)

    def install(self, unpacked: Unpacked) -> None:
        name = unpacked.name
        leaving = {path for found in self.named(name) for path in self.files_of(found)} - set(unpacked.staying)
        if name in self.ours():
            outgoing = self._work / "outgoing" / name
            if unwanted := self.never_left(name) - set(unpacked.staying):
                self._exchange(unwanted, self._work / "nothing", self._saved / name)
        else:
            outgoing = self._saved / name
            if outgoing.exists():  # From an install that another installer has replaced since.
                with self._modes():
                    self._let_go(outgoing)
        self._exchange(leaving, unpacked.folder, outgoing)

    def restore(self, names: Sequence[str]) -> None:
        """Take these out together. Only the first can have replaced something, which then comes back."""
        leaving = {path for name in names for found in self.named(name) for path in self.files_of(found)}
        leaving.add(intent.note_file(self.folder, names[0]))
        self._exchange(leaving - self.never_left(names[0]), self._saved / names[0], self._work / "outgoing" / names[0])

    def never_left(self, name: str) -> set[Path]:
        """The files of what was replaced that stayed in their places: its compiled extensions."""
        if not (saved := self.saved(name)):
            return set()
        return {path for path in self.files_of(saved) - self._files_in(self._saved / name) if ".so" in path.suffixes}

    def _files_in(self, folder: Path) -> set[Path]:
        found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
        return {self._root / path.relative_to(folder) for path in found}

    def _exchange(self, leaving: Collection[Path], incoming: Path, outgoing: Path) -> None:
        def below(folder: Path, path: Path) -> Path:
            return folder / path.relative_to(self._root)

        arriving = _whole(self._files_in(incoming), self.folder)
        departing = [path for path in _whole(leaving, self.folder) if path not in arriving and os.path.lexists(path)]
        steps = []
        for path in arriving:
            if os.path.lexists(path):
                steps.append((path, below(outgoing, path)))
            steps.append((below(incoming, path), path))
        steps += [(path, below(outgoing, path)) for path in departing]
        with self._modes():
            moves.run(self.folder, steps, [self.packages_in(incoming), self.packages_in(outgoing)])
        for path in departing:
            if path.is_relative_to(self.folder):
                _tidy_after(path, self.folder)


def _whole(files: Collection[Path], site: Path) -> list[Path]:
    """What to rename in order to move these files: a package or a metadata folder as one, any other file alone."""

    def unit(file: Path) -> Path:
        inside = (folder for folder in reversed(file.parents) if site in folder.parents)
        whole = (one for one in inside if one.suffix in (".dist-info", ".egg-info") or one / "__init__.py" in files)
        return next(whole, file)

    return sorted(set(map(unit, files)))


def _link(source: Path, target: Path) -> None:
    """A compiled extension can weigh a gigabyte, so it is copied only across file systems."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copy2(source, target)


def _tidy_after(gone: Path, site: Path) -> None:
    """Remove a module's bytecode, and the folders that are now empty: those would import as packages."""
    cache = gone.with_name("__pycache__")
    for bytecode in cache.glob(f"{gone.stem}.*.pyc"):
        bytecode.unlink()
    for folder in (cache, *takewhile(lambda parent: parent != site, gone.parents)):
        with suppress(OSError):
            folder.rmdir()
