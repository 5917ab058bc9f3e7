"""What `install --undo` will do. It goes by the environment alone."""

from collections.abc import Collection, Sequence
from pathlib import Path

from patchstack.commands.install import guard_wheel
from patchstack.commands.install.plans import InstallPlan, Step, key
from patchstack.python import installed, wheels
from patchstack.python.environment import Environment
from patchstack.python.keeping import listed
from patchstack.python.site import Site
from patchstack.python.uv_project import LOCK, SETTINGS, WHEELS, Files, UvProject
from patchstack.stack.model import Stack


def plan(stacks: Sequence[Stack], environment: Environment, site: Site) -> InstallPlan:
    """The steps of `install`, backwards."""
    ours, steps = site.ours(), []
    if stacks[0].hook(guard_wheel.SOURCE) and (guard := ours.get(guard_wheel.NAME)):
        steps.append(Step("remove", guard.name, "guard", guard.version, None))
    for name in (key(stack.manifest.upstream.name) for stack in reversed(stacks)):
        saved, present = site.saved(name), environment.version(name)
        here = [copy for copy in installed.copies(environment, name) if copy.folder.parent == site.folder]
        kept = [f"your changes go to {site.kept}: {listed(copy.changed)}" for copy in here if copy.changed]
        if name in ours and saved:
            steps.append(Step("restore", name, "patched", ours[name].version, saved.version, kept))
        elif name in ours:
            steps.append(Step("remove", name, "patched", ours[name].version, None, kept))
        elif saved:
            since = f"another installer has {'replaced' if present else 'removed'} what patchstack installed"
            steps.append(Step("leave", name, "patched", present, present, [since]))

    going = {step.name for step in steps if step.action != "leave"}
    added = {name for name, one in ours.items() if name != guard_wheel.NAME and not one.text(wheels.RECORD)}
    needed_by = _needed(environment, environment.installed.keys() - going - added)
    for name in sorted(added):
        version = ours[name].version
        if name in needed_by:
            steps.append(Step("leave", name, "dependency", version, version, [f"{needed_by[name]} needs it"]))
        else:
            steps.append(Step("remove", name, "dependency", version, None))
    return InstallPlan(environment.python, site.folder, steps)


def in_project(stacks: Sequence[Stack], project: UvProject, site: Site) -> tuple[list[Step], Files]:
    """The step for a uv project, if it names wheels of ours, and the files to put back."""
    names = {guard_wheel.NAME, *(key(stack.manifest.upstream.name) for stack in stacks)}
    change = project.undoable(site.project_change)
    if change and all(key(Path(file).name.partition("-")[0]) in names for file in change.after if WHEELS in file):
        back = f"puts back {SETTINGS} and {LOCK} in {project.root}, and removes the wheels that it added"
        return [Step("edit", SETTINGS, "project", None, None, [back])], change.before
    why = "it names another stack's wheels too" if change else "it has changed since"
    until = f"{why}; uv puts the fixes back until you take {WHEELS}/ out of its sources"
    named = WHEELS in (project.root / SETTINGS).read_text()
    return [Step("leave", SETTINGS, "project", None, None, [until])] if named else [], {}


def _needed(environment: Environment, staying: Collection[str]) -> dict[str, str]:
    """All that these projects need, directly or not, each with one project that needs it."""
    needed_by: dict[str, str] = {}
    waiting = sorted(staying)
    for name in waiting:
        for need in environment.requirements(environment.installed[name].requires):
            if (needed := key(need.name)) in environment.installed and needed not in needed_by:
                needed_by[needed] = name
                waiting.append(needed)
    return needed_by
