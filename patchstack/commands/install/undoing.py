"""What `install --undo` will do. It goes by the environment alone."""

from collections.abc import Collection, Sequence

from patchstack.commands.install import guard_wheel
from patchstack.commands.install.plans import InstallPlan, Step, key
from patchstack.python import wheels
from patchstack.python.environment import Environment
from patchstack.python.site import Site
from patchstack.stack.model import Stack


def plan(stacks: Sequence[Stack], environment: Environment, site: Site) -> InstallPlan:
    """The steps of `install`, backwards."""
    ours, steps = site.ours(), []
    if guard_wheel.SOURCE in stacks[0].files and (guard := ours.get(guard_wheel.NAME)):
        steps.append(Step("remove", guard.name, "guard", guard.version, None))
    for name in (key(stack.manifest.upstream.name) for stack in reversed(stacks)):
        saved, present = site.saved(name), environment.version(name)
        if name in ours and saved:
            steps.append(Step("restore", name, "patched", ours[name].version, saved.version))
        elif name in ours:
            steps.append(Step("remove", name, "patched", ours[name].version, None))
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
