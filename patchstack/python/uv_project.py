"""An environment that a uv project governs. There `uv run` undoes every install that the lock file does not name."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tomlkit
from packaging.utils import canonicalize_name, parse_wheel_filename

from patchstack import storage
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.python.dependencies import quoted
from patchstack.python.environment import Environment, parse_requirements, public

SETTINGS, LOCK, WHEELS = "pyproject.toml", "uv.lock", "patchstack-wheels"

Files = dict[str, bytes | None]  # by their paths in the project; None for one that is absent


class Change(msgspec.Struct):
    before: Files
    after: Files


def find(environment: Environment) -> "UvProject | None":
    """The project whose .venv this is, or the one around the working folder if UV_PROJECT_ENVIRONMENT names it."""
    prefix = Path(environment.schemes[0].scripts).parent
    for root in (Path(environment.python).parent.parent.parent, prefix.parent, Path.cwd(), *Path.cwd().parents):
        places = [root / name for name in (".venv", os.environ.get("UV_PROJECT_ENVIRONMENT")) if name]
        if (root / LOCK).is_file() and (root / SETTINGS).is_file() and prefix in map(Path.resolve, places):
            return UvProject(root, environment)
    return None


@dataclass(frozen=True)
class UvProject:
    root: Path
    environment: Environment

    def read(self, names: Sequence[str] | Files) -> Files:
        return {name: file.read_bytes() if (file := self.root / name).exists() else None for name in names}

    def write(self, files: Files) -> None:
        for name, data in files.items():
            file = (self.root / name).resolve()
            if data is None:
                file.unlink(missing_ok=True)
            else:
                file.parent.mkdir(exist_ok=True)
                mode = file.stat().st_mode if file.exists() else None
                storage.write_whole(file, data)
                if mode:
                    file.chmod(mode)
        if (self.root / WHEELS).is_dir() and not any((self.root / WHEELS).iterdir()):
            (self.root / WHEELS).rmdir()

    def plan(self, wheels: Sequence[Path]) -> tuple[Files, list[str]]:
        """The files to write so that the project takes these wheels, and each change in words."""
        old = (self.root / SETTINGS).read_bytes()
        settings, said = self._parse(SETTINGS), []
        files: Files = {}
        named = {canonicalize_name(need.name) for need in parse_requirements(_dependencies(settings))}
        sources = settings.setdefault("tool", {}).setdefault("uv", {}).setdefault("sources", {})
        for wheel in wheels:
            name, path = parse_wheel_filename(wheel.name)[0], f"{WHEELS}/{wheel.name}"
            if not (self.root / path).exists():
                files[path] = wheel.read_bytes()
                said.append(f"adds {path}")
            if name not in named:  # uv heeds a source only for what the project itself asks for.
                # The root of a workspace may be no project. The group `dev` is synced by default too.
                table, key = ("project", "dependencies") if "project" in settings else ("dependency-groups", "dev")
                settings.setdefault(table, {}).setdefault(key, []).append(name)
                said.append(f'adds "{name}" to {table}.{key}')
            key = next((key for key in sources if canonicalize_name(key) == name), name)
            if (former := sources.get(key)) != {"path": path}:
                sources[key] = tomlkit.value(f'{{ path = "{path}" }}')
                if former and WHEELS not in str(former) and not isinstance(sources, tomlkit.items.InlineTable):
                    sources[key].comment(f"was {former.unwrap()}")
                said.append(f"sets tool.uv.sources.{key} to that wheel" + (f", in place of {former}" if former else ""))
        text = tomlkit.dumps(settings).encode()
        files |= {SETTINGS: text.replace(b"\n", b"\r\n") if b"\r\n" in old else text} if said else {}
        if said or any(wheel.name not in (self.root / LOCK).read_text() for wheel in wheels):
            self._uv()
            said.append(f"runs `uv lock` in {self.root}; commit {LOCK}, {SETTINGS} and {WHEELS}/")
        return files, said

    def carry_out(self, files: Files, foundations: Sequence[str], record: Path) -> None:
        """Write the files and lock, or else change nothing. `record` is where to note that, for `undo`."""
        earlier = self.undoable(record) or Change({}, {})
        text = (files.get(SETTINGS) or (self.root / SETTINGS).read_bytes()).decode()
        unused: Files = {name: None for name in earlier.after if name.startswith(WHEELS) and name not in text}
        before, locked = self.read([SETTINGS, LOCK, *files, *unused]), self._exact() if foundations else {}
        try:
            self.write(files)
            log.info("locking %s", self.root)
            self._run("lock")
            if foundations:
                self._require_unchanged(foundations, locked)
            self.write(unused)
            first = before | earlier.before
            record.parent.mkdir(exist_ok=True)
            storage.write_whole(record, msgspec.json.encode(Change(first, self.read(first))))
        except BaseException:
            self.write(before)
            raise

    def undoable(self, record: Path) -> Change | None:
        """What `install` changed in the project, if those files are still as it left them."""
        change = msgspec.json.decode(record.read_bytes(), type=Change) if record.exists() else None
        return change if change and self.read(change.after) == change.after else None

    def _parse(self, name: str) -> Any:
        try:
            return tomlkit.parse((self.root / name).read_text("utf-8-sig"))
        except (ValueError, tomlkit.exceptions.TOMLKitError) as error:
            raise PatchstackError(f"{self.root / name}: {error}", "Mend the file, then run this again.") from None

    def _exact(self) -> dict[str, str]:
        """What the lock file has for this environment, as `==VERSION` by project."""
        lines = self._run("export", "--frozen", "--no-hashes", "--no-annotate").splitlines()
        return {need.name: str(need.specifier) for need in self.environment.requirements(lines)}

    def _require_unchanged(self, foundations: Sequence[str], before: Mapping[str, str]) -> None:
        after = self._exact()
        for name in foundations:
            present, locked = self.environment.version(name), after.get(canonicalize_name(name))
            if locked not in (None, before.get(canonicalize_name(name)), f"=={present}", f"=={public(present or '')}"):
                raise PatchstackError(
                    f"with the patched wheels, uv would put {name}{locked} in place of {present}",
                    f"Nothing was changed. Make {self.root / SETTINGS} ask for your {name}, then run this again.",
                )

    def _uv(self) -> str:
        beside = os.pathsep.join([self.environment.schemes[0].scripts, sysconfig.get_path("scripts")])
        if not (found := shutil.which("uv") or shutil.which("uv", path=beside)):
            raise PatchstackError(
                f"{self.root / LOCK} governs this environment, and there is no uv to update it with",
                "Put uv on PATH, then run this again. Nothing was changed.",
            )
        return found

    def _run(self, *args: str) -> str:
        command = [self._uv(), *args, "--python", self.environment.python]
        # UV_FROZEN would make `uv lock` do nothing, and UV_LOCKED would make it fail.
        env = {name: value for name, value in os.environ.items() if name not in ("UV_FROZEN", "UV_LOCKED")}
        done = subprocess.run(command, cwd=self.root, env=env, capture_output=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise PatchstackError(
                f"`uv {args[0]}` fails in {self.root}:\n{quoted(done.stderr)}",
                "Nothing was changed. Mend that, or choose another release with --upstream; then run this again.",
            )
        return done.stdout.decode()


def _dependencies(settings: Mapping[str, Any]) -> Iterator[str]:
    project = settings.get("project", {})
    groups = [*project.get("optional-dependencies", {}).values(), *settings.get("dependency-groups", {}).values()]
    return (line for group in [project.get("dependencies", []), *groups] for line in group if isinstance(line, str))
