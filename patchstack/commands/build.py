"""`build`: a wheel of the patched tree, checked against that tree, or whatever the stack's own command makes."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from patchstack import storage
from patchstack.engine.replay import Applied, Replay, replaying
from patchstack.errors import CheckFailed, PatchstackError
from patchstack.progress import log
from patchstack.python import interpreter, wheels
from patchstack.python.environment import Environment
from patchstack.python.runner import is_test
from patchstack.stack.guards import redact
from patchstack.stack.manifest import Flavour
from patchstack.stack.model import Stack
from patchstack.upstream import pins, running, submodules
from patchstack.upstream.sources import Choice


@dataclass(frozen=True)
class BuiltWheel:
    wheel: Path
    version: str
    patches: list[str]
    files_checked: int


@dataclass(frozen=True)
class BuiltArtifacts:
    artifacts: list[Path]
    version: str
    patches: list[str]


def build(
    stack: Stack,
    spec: str | None,
    choice: Choice,
    out: Path,
    python: Path | None = None,
    cuda: bool = False,
    arch: Sequence[str] = (),
) -> BuiltWheel:
    """Build the wheel of a pin, or of upstream's branch, into the folder `out`."""
    settings, flavour = stack.manifest.build, _flavour(stack, cuda, arch)
    executable = interpreter.find(python)
    Environment(executable).require(["build", *flavour.requires])
    with replaying(stack, choice) as replay, tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
        applied, folder = _lay_out(stack, spec, replay, Path(temporary), cuda)
        built = _run_backend(executable, folder, Path(temporary, "dist"), flavour, settings.isolated)
        shipped = [
            path
            for path in _patched(applied)
            if not is_test(stack.manifest.test, path) and not any(fnmatchcase(path, glob) for glob in settings.omitted)
        ]
        tree = submodules.expand(replay.sources, applied.tree)
        wheels.check(built, tree, shipped, flavour.generated, replay.objects.object_format())
        files = wheels.contents(built)
        patches = [
            {
                "name": step.patch.name,
                "subject": step.variant.meta.subject,
                "fingerprint": step.variant.diff.fingerprint,
            }
            for step in applied.steps
        ]
        held = ((patch.name, patch.variant(applied.pin)) for patch in applied.landed)
        landed = [{"name": name, "fingerprint": variant.diff.fingerprint} for name, variant in held if variant]
        record = {"upstream": applied.pin.version, "commit": applied.head, "cuda": cuda, "landed": landed}
        record["replaced"] = sorted({old.blob for step in applied.steps for old, _ in step.change.values() if old})
        local = _local_version(applied, [patches, files, cuda, flavour.env])
        stamped = wheels.stamp(built, local, {**record, "patches": patches, "files": files}, Path(temporary))
        out.mkdir(parents=True, exist_ok=True)
        storage.write_whole(out / stamped.name, stamped.read_bytes())
    names = [step.patch.name for step in applied.steps]
    return BuiltWheel(out.absolute() / stamped.name, stamped.name.split("-")[1], names, len(files))


def build_by_command(
    stack: Stack, spec: str | None, choice: Choice, out: Path, python: Path | None, cuda: bool, arch: Sequence[str]
) -> BuiltArtifacts:
    """Run the stack's `build.command`, and keep its `artifacts` in a folder of their own below `out`."""
    settings, flavour = stack.manifest.build, _flavour(stack, cuda, arch)
    assert settings.command
    with replaying(stack, choice) as replay, tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
        applied, folder = _lay_out(stack, spec, replay, Path(temporary), cuda)
        env, output = {"PYTHON": interpreter.find(python), **_repeatable(), **flavour.env}, Path(temporary, "log")
        process = running.start_shell(settings.command, folder, env, output)
        try:
            if process.wait():
                raise _failed(output.read_bytes())
        finally:
            running.kill(process)
        made = {glob: sorted(folder.glob(glob)) for glob in settings.artifacts}
        if unmatched := [glob for glob, paths in made.items() if not paths]:
            raise CheckFailed(
                f"the build made nothing that matches {unmatched[0]}", "Check `command` and `artifacts` under [build]."
            )
        local = _local_version(applied, [settings.command, settings.artifacts, flavour.env])
        version = f"{applied.pin.version.partition('+')[0]}+{local}"
        dest = out.absolute() / f"{stack.manifest.upstream.name}-{version}"
        kept = [_keep(path, dest / path.relative_to(folder)) for paths in made.values() for path in paths]
    return BuiltArtifacts(list(dict.fromkeys(kept)), version, [step.patch.name for step in applied.steps])


def _lay_out(stack: Stack, spec: str | None, replay: Replay, temporary: Path, cuda: bool) -> tuple[Applied, Path]:
    applied = replay.apply(pins.select(stack, replay.sources, spec))
    log.info("building %s %s%s", stack.manifest.upstream.name, applied.pin.version, " with CUDA" if cuda else "")
    return applied, running.write_tree(replay.sources, applied.tree, temporary.resolve() / "tree", _patched(applied))


def _patched(applied: Applied) -> set[str]:
    return {path for step in applied.steps for path in step.change}


def _local_version(applied: Applied, inputs: object) -> str:
    """patchstack.N.hHASH, for N patches. The hash covers upstream's tree, each patch with its message, and `inputs`."""
    digest = hashlib.sha256(json.dumps([applied.head, inputs], sort_keys=True).encode()).hexdigest()
    # Without the letter, a hash that is all digits would be read as a number and lose its leading zeros.
    return ".".join(filter(None, [applied.pin.order.local, "patchstack", str(len(applied.steps)), f"h{digest[:10]}"]))


def _repeatable() -> dict[str, str]:
    """What makes build tools give the same bytes each time."""
    return {"SOURCE_DATE_EPOCH": str(running.FIXED_TIME), "PYTHONHASHSEED": "0"}


def _keep(made: Path, dest: Path) -> Path:
    """Copy a file, link or folder that the build made. Each file arrives whole or not at all."""
    if made.is_dir() and not made.is_symlink():
        dest.mkdir(parents=True, exist_ok=True)
        for entry in made.iterdir():
            _keep(entry, dest / entry.name)
    else:
        dest.parent.mkdir(parents=True, exist_ok=True)
        draft = dest.with_name(f".{dest.name}.{os.getpid()}")
        try:
            shutil.copy2(made, draft, follow_symlinks=False)
            draft.replace(dest)
        finally:
            draft.unlink(missing_ok=True)
    return dest


def _flavour(stack: Stack, cuda: bool, arch: Sequence[str]) -> Flavour:
    settings = stack.manifest.build
    if not cuda:
        if arch:
            raise PatchstackError("--arch is for the CUDA extension", "Add --cuda.")
        return settings
    if not settings.cuda:
        raise PatchstackError("stack.toml has no [build.cuda] table", "Add one, or leave out --cuda.")
    names = re.findall(r"[^\s,;]+", " ".join(arch))
    for name in names:
        if not re.fullmatch(r"\d+\.\d[a-z]?(\+PTX)?", name):
            raise PatchstackError(f"{name!r} is not a CUDA architecture", "Give its compute capability: --arch 9.0")
    env = {
        key: value.replace("{arch}", ";".join(names))
        for key, value in settings.cuda.env.items()
        if names or "{arch}" not in value
    }
    return Flavour(env, settings.cuda.requires, settings.cuda.generated)


def _run_backend(python: str, tree: Path, dist: Path, flavour: Flavour, isolated: bool) -> Path:
    command = [python, "-m", "build", "--wheel", "--outdir", str(dist), str(tree)]
    command += [] if isolated else ["--no-isolation", "--skip-dependency-check"]
    # A compiler writes its sources' paths into what it makes, and the tree is in another place each time.
    paths = f"{os.environ.get('CPPFLAGS', '')} {shlex.quote(f'-ffile-prefix-map={tree}=.')}".strip()
    done = subprocess.run(
        command,
        cwd=tree.parent,
        env=running.environment({**_repeatable(), "CPPFLAGS": paths, **flavour.env}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    built = list(dist.glob("*.whl"))
    if done.returncode or len(built) != 1:
        raise _failed(done.stdout)
    return built[0]


def _failed(output: bytes) -> CheckFailed:
    text, kept = redact(output.decode(errors="replace")), storage.cache_dir() / "build.log"
    storage.write_whole(kept, text.encode())
    tail = "\n".join(f"  | {line}" for line in text.strip().splitlines()[-6:])
    return CheckFailed(f"upstream's build failed:\n{tail}", f"Its whole output is in {kept}.")
