"""`install`: put a stack's fixes into an environment, or take them out again.

The plan comes first and changes nothing. Then all wheels are unpacked and tried beside the environment, and only then
do they move in, one project at a time. The order is such that the environment works after each of them.
"""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from patchstack.commands.install import planning, target, undoing
from patchstack.commands.install.plans import InstallPlan, Step, key
from patchstack.errors import CheckFailed
from patchstack.progress import log
from patchstack.python import dependencies, installed, uv_project
from patchstack.python.environment import Environment
from patchstack.python.site import Site, Unpacked
from patchstack.stack import installing
from patchstack.stack.model import Stack
from patchstack.upstream import running
from patchstack.upstream.sources import Choice

# A plan, and what carries it out while the environment is held.
Planned = Iterator[tuple[InstallPlan, Callable[[], None]]]


@contextmanager
def install(
    stack: Stack,
    python: Path | None,
    spec: str | None,
    choice: Choice,
    dry_run: bool,
    replacing: bool,
    break_system: bool,
) -> Planned:
    stacks = [stack, *installing.companions(stack)]
    environment = target.environment(stacks, python)
    target.require_foundations(stack, environment)
    if not break_system:
        target.require_unmanaged(environment)
    site = target.site(environment, stacks)
    with nullcontext() if dry_run else site.changing(), tempfile.TemporaryDirectory(prefix="patchstack-") as scratch:
        # Read again: a run that held the folder, or one that was killed, may have changed it.
        environment = target.environment(stacks, Path(environment.python))
        plan, wheels = planning.plan(stacks, spec, choice, environment, site, Path(scratch), replacing)
        project = uv_project.find(environment)
        files, edits = project.plan([wheel.file for wheel in wheels]) if project else ({}, [])
        if project and edits:
            plan.steps.append(Step("edit", uv_project.SETTINGS, "project", None, None, edits))

        def carry_out() -> None:
            unpacked = []
            if downloaded := dependencies.download(environment, plan.missing, Path(scratch, "downloads")):
                unpacked.append(site.unpack("_dependencies", downloaded))
            for wheel in (wheel for wheel in wheels if not wheel.present):
                # uv will install the same wheel again, and first delete each file that is listed as the old one's.
                unpacked.append(site.unpack(wheel.name, [wheel.file], wheel.extensions, wheel.note, not project))
            _try(environment, site, unpacked, [one.manifest.upstream.name for one in stacks])
            if project and edits:
                project.carry_out(files, installing.settings(stack).foundations, site.project_change)
            for one in unpacked:
                site.install(one)

        yield plan, carry_out


@contextmanager
def undo(stack: Stack, python: Path | None, dry_run: bool) -> Planned:
    stacks = [stack, *installing.companions(stack)]
    environment = target.environment(stacks, python)
    site = target.changed_site(environment)
    with site.changing() if site.writable and not dry_run else nullcontext():
        environment = target.environment(stacks, Path(environment.python))
        plan, project = undoing.plan(stacks, environment, site), uv_project.find(environment)
        steps, files = undoing.in_project(stacks, project, site) if project else ([], {})
        plan.steps[:0] = steps

        def carry_out() -> None:
            if project and files:
                project.write(files)
                site.project_change.unlink()
            for step in plan.changes:
                if step.role in ("patched", "guard"):
                    site.restore([step.name])
            if added := [step.name for step in plan.changes if step.role == "dependency"]:
                site.restore(added)

        yield plan, carry_out


def _import_error(python: str, packages: Sequence[str], first: Sequence[Path] = ()) -> str:
    path = os.pathsep.join(filter(None, [*map(str, first), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [python, "-B", "-c", f"import {', '.join(packages)}"],
        capture_output=True,
        cwd=os.sep,
        env=running.environment({"PYTHONPATH": path}),
    )
    return (running.last_line(done.stderr) or f"Python ended with status {done.returncode}") if done.returncode else ""


def _try(environment: Environment, site: Site, unpacked: Sequence[Unpacked], projects: Sequence[str]) -> None:
    """The new packages must import, unless the ones that they replace do not either."""
    python = site.python
    packages = [installed.package_of(name) for name in projects if any(one.name == key(name) for one in unpacked)]
    if not packages:
        return
    log.info("trying %s beside the environment", " and ".join(packages))
    if not (error := _import_error(python, packages, [site.packages_in(one.folder) for one in unpacked])):
        return
    present = [package for package in map(installed.package_of, projects) if package in environment.origins]
    if not present or not _import_error(python, present):
        raise CheckFailed(
            f"the patched {' and '.join(packages)} would not import in {python}: {error}",
            "Nothing was changed. Mend that, or choose another release with --upstream; then run this again.",
        )
