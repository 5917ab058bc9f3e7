"""Pin new releases, rebase a copy of each stack onto upstream's main, and list the checks. Runs no upstream code."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from patchstack.commands import rebase, update
from patchstack.commands.pin import add_pin
from patchstack.errors import Conflict, PatchstackError
from patchstack.progress import log
from patchstack.stack import store
from patchstack.stack.model import Stack
from patchstack.upstream import downloads
from patchstack.upstream.mirror import absolute
from patchstack.upstream.sources import Choice, at_hand
from patchstack.weekly import command, needs
from patchstack.weekly.folder import Folder, WeekPlan, described, sha256, stacks_in


@dataclass(frozen=True)
class Options:
    """`stack` None stands for all. `git` is for the first of them, and `forks` are by stack."""

    stack: str | None
    git: str | None
    forks: Mapping[str, str]
    model: Path | None
    gpu: bool
    slow_tests: bool


@contextmanager
def _noting_failure(plan: WeekPlan) -> Iterator[None]:
    try:
        yield
    except PatchstackError as error:
        log.warning("error: %s", described(error))
        plan.fail(error)


def make(path: Path, options: Options) -> dict[Folder, WeekPlan]:
    """What goes wrong with one stack is written into its plan, and holds up neither its checks nor another stack."""
    first = store.load(store.find(options.stack or "", writable=True))
    if options.stack and options.stack not in (first.name, first.manifest.upstream.name):
        raise PatchstackError(f"there is no stack {options.stack!r}", "Name a folder under patches/ with a stack.toml.")
    top = first.project / store.FOLDER
    if unknown := [name for name in options.forks if name not in ("", *stacks_in(top))]:
        raise PatchstackError(f"a fork is named for {unknown[0]!r}, which is no stack", "Check WEEKLY_FORK.")
    plans = {Folder(path, name): WeekPlan() for name in (stacks_in(top) if options.stack is None else [first.name])}
    for folder, plan in plans.items():
        with _noting_failure(plan):
            if fork := options.forks.get(folder.name):
                needs.fork_access(fork)
    for part in (Folder(path).project, path / "checks"):
        if part.exists():
            shutil.rmtree(part)

    def left_out(at: str, names: list[str]) -> list[str]:
        folders = (Path(at, name) for name in names if Path(at, name).is_dir())
        return [one.name for one in folders if not store.belongs(str(one.relative_to(top)))]

    shutil.copytree(top, Folder(path).project / store.FOLDER, ignore=left_out)
    for folder, plan in plans.items():
        is_first = folder.name == first.name
        with _noting_failure(plan):
            _fill(folder, plan, options, first.project, options.git if is_first else None)
        plan.checks += ["slow-tests"] if options.slow_tests and is_first else []
        folder.write_plan(plan)
    return plans


def _fill(folder: Folder, plan: WeekPlan, options: Options, project: Path, git: str | None) -> None:
    old = folder.stack()
    plan.git = git and absolute(git, Path.cwd())
    if not git and (url := absolute(old.manifest.upstream.git, project)) != old.manifest.upstream.git:
        plan.git = url  # A relative path would not lead there from the copy.
    _bring_tarballs(old, project)
    if options.model and (not folder.name or old.hook("audit_model.py")):
        plan.model = str(options.model)
    with _noting_failure(plan):
        if old.manifest.extends:
            _update(folder, plan, project)
        else:
            _pin_releases(folder, plan)
            plan.rebase = rebase.start(folder.stack(), None, plan.git, run_tests=False)
        if plan.rebase and plan.rebase.conflicts:
            rebase.abort(folder.stack(), "update" if plan.extends else "rebase")
            plan.rebase.checkout = None
        _record_merges(folder, plan, options.forks.get(folder.name))
    new = folder.stack()
    _list_checks(folder, new, plan, options.gpu)
    plan.before = {path: sha256(old.stored.get(path)) for path in old.changes_to(new)}


def _update(folder: Folder, plan: WeekPlan, project: Path) -> None:
    """A stack that extends another follows that one, which follows upstream."""
    stack = folder.stack()
    plan.extends = stack.manifest.extends.stack if stack.manifest.extends else ""
    plan.rebase = result = update.start(stack, plan.git, project=project)
    plan.pinned = result.pins_added
    plan.notes += [f"Inherited: {patch.name} is {patch.state}." for patch in result.inherited]
    if result.conflicts:
        plan.fail(Conflict(f"{result.conflicts[0].name} conflicts with the newer state of {plan.extends}"))
    _bring_tarballs(folder.stack(), project)


def _bring_tarballs(copy: Stack, project: Path) -> None:
    """A pin may name its tarball by a path within the project."""
    for url in (pin.url for pin in copy.manifest.pins if pin.url and pin.url.startswith("./")):
        if (project / url).is_file() and (target := (copy.project / url).resolve()).is_relative_to(copy.project):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(project / url, target)


def _pin_releases(folder: Folder, plan: WeekPlan) -> None:
    """The releases of a package on PyPI are its sdists, with or without a tag. Else they are the tags."""
    stack = folder.stack()
    project = stack.manifest.upstream.pypi
    newest = next((pin for pin in reversed(stack.manifest.pins) if not pin.snapshot), None)
    with at_hand(stack, plan.git) as sources:
        tags = sources.releases()
    published = downloads.sdists(project) if project else set(tags)
    for version in sorted({*tags, *published}):
        if version.is_prerelease or (newest and version <= newest.order):
            continue
        if version not in published:
            plan.notes.append(f"{tags[version]} is not pinned: it has no sdist yet.")
        elif newest and newest.url:
            plan.notes.append(f"{tags[version]} is not pinned: give `patchstack pin` its tarball.")
        else:
            with _noting_failure(plan):
                choice = Choice(None if version in tags else "sdist", plan.git)
                plan.pinned.append(add_pin(folder.stack(), tags.get(version, str(version)), choice)[0].version)


def _record_merges(folder: Folder, plan: WeekPlan, fork: str | None) -> None:
    options = [*(["--fork", fork] if fork else []), *(["--git", plan.git] if plan.git else [])]
    done = command.run(folder, "status", "--record", "--markdown", *options)
    if done.returncode:
        raise PatchstackError("patchstack status failed", done.stderr)
    plan.status = done.stdout


def _list_checks(folder: Folder, stack: Stack, plan: WeekPlan, gpu: bool) -> None:
    """Every pin is proven and built, also where the rebase has failed: users install releases, not upstream's main."""
    manifest = stack.manifest
    checks = ["conflicts"] if plan.rebase and plan.rebase.conflicts and not plan.extends else []
    checks += [f"cpu-{pin.version}" for pin in manifest.pins] + (["audit"] if plan.model else [])
    plan.checks = [folder.check_name(check) for check in checks]
    if gpu:
        plan.gpu_checks = sorted({folder.check_name(f"cuda-{p.version}") for p in (manifest.pin(), manifest.base_pin)})
    else:
        plan.notes.append("The GPU tests were skipped: no GPU runner is configured.")
