"""The checks that hold for every upstream: is the copy that Python imports patched, and does it hide another?"""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from patchstack.commands.doctor import contents
from patchstack.commands.doctor.contents import Contents
from patchstack.commands.doctor.report import Check
from patchstack.engine.replay import replaying
from patchstack.errors import PatchstackError
from patchstack.python import installed
from patchstack.python.environment import Environment
from patchstack.python.installed import Copy
from patchstack.stack.model import Stack
from patchstack.upstream.sources import Choice


@dataclass(frozen=True)
class Examined:
    """`cure` is the command that puts a patched copy in place."""

    package: str
    checks: list[Check]
    cure: str
    location: Path | None = None
    found: Contents | None = None

    @property
    def patched(self) -> bool:
        return bool(self.found and not self.found.missing)


def examine(stack: Stack, choice: Choice, environment: Environment) -> Examined:
    project = stack.manifest.upstream.name
    package = installed.package_of(project)
    if not (copies := installed.copies(environment, project, [Path.cwd()])):
        cure = _command(stack, "install", "--python", environment.python)
        return Examined(package, [Check(package, "fail", "it is not installed", cure)], cure)
    first, *others = copies
    with replaying(stack, replace(choice, python=environment.python)) as replay:
        found = contents.examine(replay, first)
        hidden = [copy for copy in others if found.missing and not contents.examine(replay, copy).missing]
    cure = _cure(stack, environment, first, found, bool(hidden))
    detail = f"{_describe(first, found)}, in {first.folder}"
    checks = [Check(package, "fail", detail, cure) if found.missing else Check(package, "ok", detail)]
    if found.foreign:
        checks.append(Check("files", "warn", f"neither upstream's nor the stack's: {found.listed}"))
    for copy in others:
        if copy in hidden:
            checks.append(Check("shadowing", "fail", f"{first.folder} hides the patched copy in {copy.folder}", cure))
        else:
            checks.append(Check("shadowing", "warn", f"{first.folder} hides another copy in {copy.folder}"))
    return Examined(package, checks, cure, first.folder, found)


def examine_companion(stack: Stack, environment: Environment) -> Examined:
    """Whether the package can do with a stock companion, or with none, is for the stack's doctor.py to say."""
    try:
        examined = examine(stack, Choice(), environment)
    except PatchstackError as error:  # as with no network
        package = installed.package_of(stack.manifest.upstream.name)
        cure = _command(stack, "install", "--python", environment.python)
        detail = f"not today's build, and taken to be unpatched: {error.problem.splitlines()[0]}"
        return Examined(package, [Check(package, "warn", detail, cure)], cure)
    checks = [replace(check, state="warn") if check.state == "fail" else check for check in examined.checks]
    return replace(examined, checks=checks if examined.found else [])


def _describe(copy: Copy, found: Contents) -> str:
    version, total = found.pin.version, len(found.held) + len(found.missing)
    if not found.missing:
        return f"{version} with all {total} patches to its files"
    if found.held or found.foreign or copy.as_built:
        return f"{version}, lacking {len(found.missing)} of the {total} patches to its files"
    if copy.record:
        return f"stock {version}, written over the patched wheel's files"
    return f"stock {version}" + (": pip installed upstream's own wheel, or put it back" if copy.versions else "")


def _command(stack: Stack, *args: str) -> str:
    return shlex.join(["patchstack", *(["--stack", stack.name] if stack.name else []), *args])


def _cure(stack: Stack, environment: Environment, copy: Copy, found: Contents, hides_patched: bool) -> str:
    aside = shlex.join(["mv", str(copy.folder), f"{copy.folder}.unpatched"])
    if hides_patched:
        return aside
    install = ["install", "--python", environment.python]
    if copy.folder.parent == Path.cwd().resolve() or environment.comes_first(copy.folder.parent):
        return f"{aside} && {_command(stack, *install)}"  # Nothing that is installed would be imported in its place.
    claimed = [version.partition("+")[0] for version in copy.versions]
    if found.foreign and all(map(stack.manifest.find, claimed)):  # `install` would not drop those files unasked.
        install += ["--upstream", stack.manifest.upstream.branch if found.pin.snapshot else found.pin.version]
    return _command(stack, *install)
