"""The checks that hold for every upstream: is the copy that Python imports patched, and does it hide another?"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from patchstack.commands.doctor import contents
from patchstack.commands.doctor.contents import Contents
from patchstack.commands.doctor.report import Check
from patchstack.engine.replay import replaying
from patchstack.errors import PatchstackError
from patchstack.python import dependencies, installed, intent
from patchstack.python.environment import Environment, public
from patchstack.python.installed import Copy
from patchstack.python.keeping import listed
from patchstack.python.site import Site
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
        return bool(self.found and self.found.patched)


def examine(stack: Stack, choice: Choice, environment: Environment) -> Examined:
    project = stack.manifest.upstream.name
    package = installed.package_of(project)
    # `python -m` and a script in the working folder import a copy that lies there. A script in a subfolder does not.
    here, elsewhere = installed.copies(environment, project, [Path.cwd()]), installed.copies(environment, project)
    if stray := _stray(package, environment, elsewhere):
        cure = shlex.join(["mv", str(stray), f"{stray}.unpatched"])
        return Examined(package, [Check(package, "fail", f"{stray} is imported in its place", cure)], cure)
    if not here:
        cure = _install(stack, environment, intent.others(stack, environment, None))
        return Examined(package, [Check(package, "fail", "it is not installed", cure)], cure)
    with replaying(stack, replace(choice, python=environment.python)) as replay:
        first, found = here[0], contents.examine(replay, here[0])
        behind = here[1:]
        if found.patched and elsewhere and elsewhere[0].folder != first.folder:
            behind = elsewhere[1:]
            if not (theirs := contents.examine(replay, elsewhere[0])).patched:
                first, found = elsewhere[0], theirs
        hidden = [copy for copy in behind if not found.patched and contents.examine(replay, copy).patched]
    others = intent.others(stack, environment, elsewhere[0] if elsewhere else first)
    cure = _cure(stack, environment, first, found, bool(hidden), others)
    detail = f"{_describe(first, found)}, in {first.folder}"
    if first is not here[0]:
        detail += f"; only a script in {Path.cwd()} itself gets the copy that lies there"
    checks = [Check(package, "fail", detail, cure) if found.missing else Check(package, "ok", detail)]
    if found.overriding:
        checks.append(Check("files", "fail", f"these may run in place of the fixes: {listed(found.overriding)}", cure))
    elif found.foreign:
        checks.append(Check("files", "warn", f"neither upstream's nor the stack's: {listed(found.foreign)}"))
    whose = f"another stack's patches{f', from {others.project}' if others.project else ''}"
    if others.lacking:
        checks.append(Check("stack", "fail", f"it is meant to hold {whose}, and lacks {listed(others.lacking)}", cure))
    elif others.held:
        checks.append(Check("stack", "warn", f"it holds {whose}, which are not judged here: {listed(others.held)}"))
    for copy in behind:
        if copy in hidden:
            checks.append(Check("shadowing", "fail", f"{first.folder} hides the patched copy in {copy.folder}", cure))
        else:
            checks.append(Check("shadowing", "warn", f"{first.folder} hides another copy in {copy.folder}"))
    return Examined(package, checks, cure, first.folder, found)


def _stray(package: str, environment: Environment, copies: Sequence[Copy]) -> Path | None:
    """A single module or an archive that is imported under the package's name."""
    if (module := Path.cwd() / f"{package}.py").is_file():
        return module
    origin = environment.origins.get(package)
    if not origin or (copies and origin.parent.resolve() == copies[0].folder and origin.stem == "__init__"):
        return None
    return next(path for path in (origin, *origin.parents) if path.exists())


def examine_companion(stack: Stack, environment: Environment) -> Examined:
    """Whether the package can do with a stock companion, or with none, is for the stack's doctor.py to say."""
    try:
        examined = examine(stack, Choice(), environment)
    except PatchstackError as error:  # as with no network
        package = installed.package_of(stack.manifest.upstream.name)
        cure = _command(stack, "install", "--python", environment.python)
        detail = f"not today's build, and taken to be unpatched: {error.problem.splitlines()[0]}"
        return Examined(package, [Check(package, "warn", detail, cure)], cure)
    checks = [
        replace(check, state="warn") if check.state == "fail" and check.name != "stack" else check
        for check in examined.checks
    ]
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


def _cure(
    stack: Stack, environment: Environment, copy: Copy, found: Contents, hides_patched: bool, others: intent.Others
) -> str:
    """A command that `install` will not refuse."""
    aside = shlex.join(["mv", str(copy.folder), f"{copy.folder}.unpatched"])
    if hides_patched:
        return aside
    in_front = copy.folder.parent == Path.cwd().resolve() or environment.comes_first(copy.folder.parent)
    if in_front and copy.folder.parent not in (Path(scheme.site) for scheme in environment.schemes):
        return f"{aside} && {_install(stack, environment, others)}"  # Nothing that is installed would be imported.
    newest = stack.manifest.pin().order
    newer = any("+git." not in version and Version(public(version)) > newest for version in copy.versions)
    if newer or found.foreign:  # `install` would not choose a release, or drop those files, unasked.
        release = stack.manifest.upstream.branch if newer or found.pin.snapshot else found.pin.version
        return _install(stack, environment, others, "--upstream", release)
    return _install(stack, environment, others)


def _install(stack: Stack, environment: Environment, others: intent.Others, *args: str) -> str:
    python, before = environment.python, ""
    sites = (Site(python, scheme) for scheme in environment.schemes)
    if not any(site.writable for site in sites) or dependencies.pip_refuses(environment):
        before, python = f"{shlex.quote(python)} -m venv --system-site-packages patched-env && ", "patched-env"
    where = ["-C", others.project] if others.project and Path(others.project).is_dir() else []
    if not (others.held or others.lacking):
        return before + _command(stack, "install", "--python", python, *args)
    if where:
        return before + _command(stack, *where, "install", "--python", python, *args)
    command = _command(stack, "install", "--python", python, *args, "--replace")
    return f"{before}{command}  # drops the other stack's patches; to keep them, run install in that stack's folder"
