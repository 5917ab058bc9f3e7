"""`build --all`: every wheel that `install` would put in, for installers that go by a list of requirements."""

import hashlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_wheel_filename

from patchstack import storage
from patchstack.commands.build import build
from patchstack.commands.install import guard_wheel, planning
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.python import dependencies, installed
from patchstack.python.site import Site
from patchstack.stack import installing
from patchstack.stack.model import Stack
from patchstack.upstream.sources import Choice

HEADER = "# Written by `patchstack build --all`. Use it with: pip install --no-deps -r THIS_FILE\n"


@dataclass(frozen=True)
class BuiltAll:
    wheels: list[Path]
    requirements: Path


def build_all(
    stack: Stack, spec: str | None, choice: Choice, out: Path, python: Path | None, cuda: bool, arch: Sequence[str]
) -> BuiltAll:
    """`spec` and `choice` are for `stack`, and not for its companions."""
    if stack.manifest.build.command:
        raise PatchstackError("this stack has its own build command, so it has no wheels", "Leave out --all.")
    stacks, requirements = [stack, *installing.companions(stack)], out.absolute() / "requirements.txt"
    if requirements.exists() and not requirements.read_bytes().startswith(HEADER.strip().encode()):
        raise PatchstackError(f"{requirements} is not patchstack's to overwrite", "Name another folder with --out.")
    with tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
        scratch = Path(temporary)
        if python and not (cuda or arch):
            files = _as_installed_into(python, stacks, spec, choice, scratch)
        else:
            files = [build(stack, spec, choice, scratch, python, cuda, arch).wheel]
            for other in stacks[1:]:
                flavour = (cuda, arch) if other.manifest.build.cuda else (False, ())
                files.append(build(other, None, Choice(python=python), scratch, python, *flavour).wheel)
            files += filter(None, [guard_wheel.build(stacks, scratch)])
        out.mkdir(parents=True, exist_ok=True)
        # Both pip and uv take this path from the file's own folder. Found so, a wheel is frozen as NAME==VERSION.
        lines = [HEADER, "--find-links .\n"]
        for file in files:
            data, (name, version, *_) = file.read_bytes(), parse_wheel_filename(file.name)
            storage.write_whole(out / file.name, data)
            lines.append(f"{name}=={version} --hash=sha256:{hashlib.sha256(data).hexdigest()}\n")
    storage.write_whole(requirements, "".join(lines).encode())
    return BuiltAll([requirements.with_name(file.name) for file in files], requirements)


def _as_installed_into(
    python: Path, stacks: Sequence[Stack], spec: str | None, choice: Choice, scratch: Path
) -> list[Path]:
    """The releases that suit this environment, and the dependencies that it lacks."""
    environment = installed.environment(python, stacks)
    site = Site(environment.python, environment.schemes[0])
    plan, wheels = planning.plan(stacks, spec, choice, environment, site, scratch, replacing=True)
    for step in plan.steps:
        if step.role == "patched" and all(wheel.name != step.name for wheel in wheels):
            log.warning("no wheel of %s: %s", step.name, step.notes[0])
    return [*(wheel.file for wheel in wheels), *dependencies.download(environment, plan.missing, scratch / "downloads")]
