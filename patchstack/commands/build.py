"""`build`: a wheel of the patched tree, checked against that tree before it is handed over."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patchstack import storage
from patchstack.engine.replay import replaying
from patchstack.errors import CheckFailed, PatchstackError
from patchstack.progress import log
from patchstack.python import interpreter, wheels
from patchstack.stack.manifest import Flavour
from patchstack.stack.model import Stack
from patchstack.upstream.sources import Choice


@dataclass(frozen=True)
class Result:
    wheel: Path
    version: str
    patches: list[str]
    files_checked: int


def build(
    stack: Stack, spec: str | None, choice: Choice, out: Path, python: Path | None, cuda: bool, arch: Sequence[str]
) -> Result:
    pin, settings = stack.manifest.pin(spec), stack.manifest.build
    flavour = _flavour(stack, cuda, arch)
    executable = interpreter.find(python)
    interpreter.require(executable, ["build", *flavour.requires])
    with replaying(stack, choice) as replay, tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
        applied = replay.apply(pin)
        tree = replay.objects.extract(applied.tree, Path(temporary, "tree"))
        log.info("building %s %s%s", stack.manifest.upstream.name, pin.version, " with CUDA" if cuda else "")
        built = _run_backend(executable, tree, Path(temporary, "dist"), flavour, settings.isolated)
        files = wheels.contents(built)
        wheels.check(files, applied.tree, {path for step in applied.steps for path in step.change}, flavour.generated)
        patches = [
            {
                "name": step.patch.name,
                "subject": step.edition.meta.subject,
                "fingerprint": step.edition.diff.fingerprint,
            }
            for step in applied.steps
        ]
        record = {"upstream": pin.version, "commit": applied.head, "cuda": cuda, "patches": patches, "files": files}
        local = ".".join(filter(None, [pin.order.local, "patchstack", str(len(patches))]))
        stamped = wheels.stamp(built, local, record, Path(temporary))
        out.mkdir(parents=True, exist_ok=True)
        storage.write_whole(out / stamped.name, stamped.read_bytes())
    names = [step.patch.name for step in applied.steps]
    return Result(out.absolute() / stamped.name, stamped.name.split("-")[1], names, len(files))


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
    done = subprocess.run(
        command,
        cwd=tree.parent,
        env=interpreter.environment(flavour.env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    built = list(dist.glob("*.whl"))
    if done.returncode or len(built) != 1:
        kept = storage.cache_dir() / "build.log"
        storage.write_whole(kept, done.stdout)
        tail = "\n".join(f"  | {line}" for line in done.stdout.decode(errors="replace").strip().splitlines()[-6:])
        raise CheckFailed(f"upstream's build failed:\n{tail}", f"Its whole output is in {kept}.")
    return built[0]
