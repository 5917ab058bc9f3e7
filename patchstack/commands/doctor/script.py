"""Running a stack's doctor.py in the Python under examination."""

import json
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec

from patchstack.commands.doctor.copies import Examined
from patchstack.commands.doctor.report import Check
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack import store
from patchstack.upstream import running

FILE = "doctor.py"
SECONDS = 600


class Listing(msgspec.Struct):
    checks: list[str]
    probes: list[str]
    advisory: list[str] = []


def run(script: Path, python: str, examined: Sequence[Examined], probe: bool) -> tuple[list[Check], list[Check]]:
    """The checks' answers, and the probes' if they are asked for."""
    known = {one.package: {"patched": one.patched, "cure": one.cure} for one in examined}
    env = running.environment({"PATCHSTACK_PACKAGES": json.dumps(known), "PATCHSTACK_BUNDLED": str(store.bundled())})
    listed = subprocess.run([python, script], capture_output=True, env=env)
    try:
        names = msgspec.json.decode(running.last_line(listed.stdout), type=Listing)
    except msgspec.DecodeError as error:
        problem = running.last_line(listed.stderr) if listed.returncode else error
        raise PatchstackError(f"{script} does not run: {problem}", "Use Python 3.9 or newer.") from None
    log.info("checking %s", ", ".join(names.checks))
    with ThreadPoolExecutor() as pool:
        checks = list(pool.map(lambda name: _ask([python, str(script), name], env, "fail"), names.checks))
    probes = []
    for name in names.probes if probe else ():
        log.info("probing %s", name)
        probes.append(replace(_ask([python, str(script), name], env, "crashed"), advisory=name in names.advisory))
    return checks, probes


def _ask(command: list[str], env: Mapping[str, str], on_death: str) -> Check:
    """One check in a process of its own, since a bad extension or a wrapped address can kill it."""
    name, again = command[-1], shlex.join([command[0], "-X", "faulthandler", *command[1:]]) + "  # shows where it stops"
    try:
        done = subprocess.run(command, capture_output=True, timeout=SECONDS, env=env)
    except subprocess.TimeoutExpired:
        return Check(name, on_death, f"no answer in {SECONDS} s", again)
    try:
        return msgspec.json.decode(running.last_line(done.stdout), type=Check)
    except msgspec.DecodeError:
        said = signal.strsignal(-done.returncode) if done.returncode < 0 else running.last_line(done.stderr)
        return Check(name, on_death, said or "", again)
