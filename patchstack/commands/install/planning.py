"""What `install` will do: which release of each project, and what else is needed. The environment is only read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

from patchstack.commands.build import build
from patchstack.commands.doctor import contents
from patchstack.commands.install import guard_wheel
from patchstack.commands.install.plans import InstallPlan, Step, key
from patchstack.engine.replay import replaying
from patchstack.errors import PatchstackError
from patchstack.python import dependencies, installed, intent, keeping, wheel_facts
from patchstack.python.environment import Distribution, Environment, public
from patchstack.python.installed import Copy
from patchstack.python.keeping import listed
from patchstack.python.site import Site
from patchstack.python.wheel_facts import Facts
from patchstack.stack import installing
from patchstack.stack.model import Stack
from patchstack.upstream.sources import Choice


@dataclass(frozen=True)
class Wheel:
    """A wheel for the environment, which may be `present` there already.

    Each of `extensions` is a compiled file to keep, and its path among the packages.
    """

    name: str
    file: Path
    note: intent.Note
    present: bool = False
    extensions: list[tuple[Path, Path]] = field(default_factory=list)


WAY_OUT = "Choose the release to replace it with: --upstream VERSION, or main. This copy is then kept, not deleted."


class Unpatchable(PatchstackError):
    """Replacing the installed copy would lose something, so the user has to choose a release."""


class Misfit(PatchstackError):
    """A release needs another version of something that the environment has."""


def plan(
    stacks: Sequence[Stack],
    spec: str | None,
    choice: Choice,
    environment: Environment,
    site: Site,
    scratch: Path,
    replacing: bool,
) -> tuple[InstallPlan, list[Wheel]]:
    """`spec` and `choice` are for the first stack; the others are its companions.

    Unless `replacing`, a copy with changes or patches that the new one would lack is an error.
    """
    main = stacks[0]
    projects = [Project(main, replace(choice, python=environment.python), environment, site, scratch)]
    projects += [Project(stack, Choice(python=environment.python), environment, site, scratch) for stack in stacks[1:]]
    steps = [projects[0].plan(spec, replacing)]
    for companion in projects[1:]:
        try:
            steps.append(companion.plan(None, replacing))
        except Unpatchable as reason:
            way_out = f"to replace it: patchstack --stack {companion.stack.name} install --upstream VERSION"
            steps.append(companion.leave(reason.problem, way_out))
    wheels = [project.wheel for project in projects if project.wheel]

    if guard := guard_wheel.build(stacks, scratch):
        old, new = environment.version(guard_wheel.NAME), wheel_facts.read(guard).version
        present = old == new and any(
            site.folder / guard_wheel.MODULE in keeping.as_installed(one) for one in site.named(guard_wheel.NAME)
        )
        wheels.append(Wheel(guard_wheel.NAME, guard, intent.Note(new, str(main.root), str(main.project), {}), present))
        if not present:
            steps.append(Step("replace" if old else "add", guard_wheel.NAME, "guard", old, new, [guard_wheel.USE]))

    ours = {project.name for project in projects}
    needs = {str(need): need for project in projects for need in project.needs if key(need.name) not in ours}
    absent = [need for need in needs.values() if not environment.version(need.name)]
    added = dependencies.resolve(environment, absent, scratch)
    kept = {name: environment.version(name) for name in installing.settings(main).foundations}
    first = [Step("leave", name, "foundation", version, version) for name, version in kept.items()]
    first += [Step("add", name, "dependency", None, version) for name, version in added.items()]
    return InstallPlan(environment.python, site.folder, first + steps), wheels


class Project:
    """One stack's upstream, as the environment has it. `plan` sets `wheel` and `needs`."""

    def __init__(self, stack: Stack, choice: Choice, environment: Environment, site: Site, scratch: Path) -> None:
        self.stack, self.choice, self.environment, self.site, self.scratch = stack, choice, environment, site, scratch
        self.name = key(stack.manifest.upstream.name)
        copies = installed.copies(environment, stack.manifest.upstream.name)
        self.copy: Copy | None = copies[0] if copies else None
        self.distribution: Distribution | None = environment.installed.get(self.name)
        self.version = self.distribution.version if self.distribution else None
        self.wheel: Wheel | None = None
        self.needs: list[Requirement] = []

    def leave(self, *notes: str) -> Step:
        return Step("leave", self.name, "patched", self.version, self.version, notes)

    def plan(self, spec: str | None, replacing: bool) -> Step:
        """The one rule: what the new build would not carry on is named, and stops the plan unless the user agreed."""
        notes, others = [], intent.others(self.stack, self.environment, self.copy)
        if (theirs := [*others.held, *others.lacking]) and not replacing:
            raise PatchstackError(
                f"{self.name} here is meant to hold patches that this stack lacks: {', '.join(theirs)}",
                f"Run `install` in {others.project or 'the folder of their stack'}. To drop them, add --replace.",
            )
        if self.copy:
            release, changes, patched = self._examine(self.copy)
            if not (spec or replacing):
                if patched:
                    return self.leave(f"{self.copy.folder} holds every patch already")
                if changes:
                    problem = f"{self.copy.folder} has changes of its own, which would stop running: {listed(changes)}"
                    raise Unpatchable(problem, WAY_OUT)
            if not (spec or release):
                raise Unpatchable(f"{self.name} {self.version} is newer than every release with patches", WAY_OUT)
            if (
                not spec
                and self.version
                and (pin := self.stack.manifest.find(release or ""))
                and public(pin.version) != public(self.version)
            ):
                notes.append(
                    f"there are no patches for {public(self.version)}; {release} is the next release with them"
                )
            spec = spec or release
            notes += [f"your changes stop running, and are kept: {listed(changes)}"] if changes else []
        file, facts = self._build(spec) if spec else self._newest_that_fits(notes)
        self.needs = self.environment.requirements(facts.requires)
        present = bool(self.copy and self.copy.as_built and _same_build(self.copy, facts) and not others.lacking)
        self.wheel = Wheel(self.name, file, intent.note_for(self.stack, facts.version), present)
        if present:
            return self.leave("it is patched already")

        coming = {
            patch[part]
            for patch in facts.record["patches"] + facts.record["landed"]
            for part in ("name", "fingerprint")
        }
        before = ((self.copy and self.copy.record) or {}).get("patches", [])
        superseded = tuple(installing.superseded(self.stack))
        gone = [
            patch["name"]
            for patch in before
            if not {patch["name"], patch["fingerprint"]} & {*coming, *theirs}
            and not patch["fingerprint"].startswith(superseded)
        ]
        notes += [f"drops another stack's patches: {', '.join(theirs)}"] if theirs else []
        notes += [f"takes out {', '.join(gone)}"] if gone else []
        extensions = self._extensions(self.copy) if self.copy else []
        if not installing.settings(self.stack).same_extension(public(self.version or ""), public(facts.version)):
            notes += [f"sets aside {path}, which does not go with this release" for _, path in extensions]
            extensions = []
        self.wheel = replace(self.wheel, extensions=extensions)
        notes += [f"keeps {path}" for _, path in extensions]
        if self.distribution and self.distribution.text("INSTALLER") == "conda":
            notes.append("conda will go on listing the old version")
        if self.copy and self.copy.folder.parent != self.site.folder:
            notes.append(f"{self.copy.folder} stays as it is, and is no longer imported")
        action: Literal["add", "replace"] = "replace" if self.copy or self.distribution else "add"
        return Step(action, self.name, "patched", self.version, facts.version, notes)

    def _examine(self, copy: Copy) -> tuple[str | None, list[str], bool]:
        """The release to patch in its place, the user's changes, and whether it is the user's own with every patch."""
        manifest, distribution = self.stack.manifest, self.distribution
        if copy.as_built and copy.record and (pin := manifest.find(copy.record["upstream"])):
            return pin.version, [], False
        with replaying(self.stack, self.choice) as replay:
            found = contents.examine(replay, copy)
        editable = bool(distribution and distribution.editable)
        if distribution and not (
            editable or manifest.find(public(distribution.version)) or "+git." in distribution.version
        ):
            # With no pin to compare it to, a file from an index counts as upstream's if it is as it was installed.
            stock = set() if distribution.from_source else keeping.as_installed(distribution)
            changes = [path for path in found.foreign if copy.folder.parent / path not in stock]
            later = (
                pin for pin in manifest.pins if not pin.snapshot and pin.order > Version(public(distribution.version))
            )
            return next((pin.version for pin in later), None), changes, False
        theirs = editable or bool(found.foreign) or found.pin.snapshot
        return found.pin.commit if found.pin.snapshot else found.pin.version, found.foreign, found.patched and theirs

    def _build(self, spec: str) -> tuple[Path, Facts]:
        file = build(self.stack, spec, self.choice, self.scratch / "wheels").wheel
        facts = wheel_facts.read(file)
        if unmet := self._unmet(facts):
            raise Misfit(
                f"{self.name} {public(facts.version)} needs {unmet}",
                "Choose another release with --upstream, or upgrade that yourself. Nothing was changed.",
            )
        return file, facts

    def _newest_that_fits(self, notes: list[str]) -> tuple[Path, Facts]:
        manifest = self.stack.manifest
        *newer, oldest = [pin for pin in reversed(manifest.pins) if not pin.snapshot] or [manifest.pin()]
        for pin in newer:
            try:
                return self._build(pin.version)
            except Misfit as misfit:
                notes.append(misfit.problem)
        return self._build(oldest.version)

    def _unmet(self, facts: Facts) -> str:
        """What the wheel asks for in another version than is there. The user has accepted what the old copy lacks."""
        environment = self.environment
        if not facts.python.contains(environment.python_version, prereleases=True):
            return f"Python {facts.python}, and this is {environment.python_version}"
        accepted = environment.requirements(self.distribution.requires if self.distribution else [])
        for need in environment.requirements(facts.requires):
            present = environment.version(need.name)
            if present and need not in accepted and not need.specifier.contains(_release(present), prereleases=True):
                return f"{need.name}{need.specifier}, and there is {present}"
        return ""

    def _extensions(self, copy: Copy) -> list[tuple[Path, Path]]:
        """The copy's compiled files: those inside the package, and those that were installed beside it."""
        root = copy.folder.parent
        files = set(copy.folder.rglob("*.so"))
        if (found := self.distribution) and (found.editable or found.path.parent == self.site.folder):
            files |= {file for name in found.text("top_level.txt").split() for file in root.glob(f"{name}.*so")}
            files |= {file for file in self.site.files_of(found) if ".so" in file.suffixes and file.is_file()}
        if self.name in self.site.ours():
            files |= {file for file in self.site.never_left(self.name) if file.is_file()}
        paths = {file: file.relative_to(root) for file in sorted(files) if file.is_relative_to(root)}
        return [(file, path) for file, path in paths.items() if str(path) not in copy.files]


def _same_build(copy: Copy, facts: Facts) -> bool:
    return bool(copy.record) and all(
        (copy.record or {})[part] == facts.record[part] for part in ("upstream", "patches")
    )


def _release(version: str) -> str:
    """2.8.0 for 2.8.0a0+git1234, as NVIDIA's containers number their torch."""
    return Version(public(version)).base_version
