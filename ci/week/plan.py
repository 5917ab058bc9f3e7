"""Pin new releases, rebase a copy of the stack onto upstream's main, and list the checks. Runs no upstream code."""

import shutil
from pathlib import Path

from patchstack.commands import rebase
from patchstack.engine.replay import replaying
from patchstack.errors import PatchstackError
from patchstack.stack import store
from patchstack.stack.model import Stack
from patchstack.upstream import index
from patchstack.upstream.mirror import absolute
from patchstack.upstream.pins import describe, tag_version
from patchstack.upstream.sources import Choice
from week import command
from week.folder import Folder, Plan, sha256


def make(folder: Folder, git: str | None, fork: str | None, model: Path | None, gpu: bool) -> Plan:
    """What goes wrong here is written into the plan, for the tracking issue."""
    old = store.load(writable=True)
    for part in (folder.project, folder.path / "checks"):
        if part.exists():
            shutil.rmtree(part)
    shutil.copytree(old.root, folder.project / store.FOLDER, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    plan = Plan(git=git and absolute(git, Path.cwd()), model=str(model) if model else None)
    if not git and (url := absolute(old.manifest.upstream.git, old.root.parent)) != old.manifest.upstream.git:
        plan.git = url  # A relative path would not lead there from the copy.
    try:
        _pin_releases(folder, plan)
        plan.rebase = rebase.start(folder.stack(), None, plan.git, run_tests=False)
        if plan.rebase.conflicts:
            rebase.abort(folder.stack())
            plan.rebase.checkout, plan.checks = None, ["conflicts"]
        else:
            _record_merges(folder, plan, fork)
            _list_checks(folder.stack(), plan, gpu)
    except PatchstackError as error:
        plan.error = f"{error.problem}\n{error.hint}"
    new = folder.stack().files
    paths = sorted(path for path in {*old.files, *new} if not Path(path).name.startswith("."))
    plan.before = {path: sha256(old.files.get(path)) for path in paths if old.files.get(path) != new.get(path)}
    folder.write_plan(plan)
    return plan


def _pin_releases(folder: Folder, plan: Plan) -> None:
    stack = folder.stack()
    project = stack.manifest.upstream.pypi
    newest = max((pin.order for pin in stack.manifest.pins if not pin.snapshot), default=None)
    with replaying(stack, Choice(git=plan.git)) as replay:
        tags = {version: tag for tag in replay.sources.mirror.tags() if (version := tag_version(tag))}
        fresh = sorted(version for version in tags if not version.is_prerelease and (not newest or version > newest))
        published = index.sdists(project) if project and fresh else {}
        for version in fresh:
            if project and version not in published:
                plan.notes.append(f"{tags[version]} is not pinned: it has no sdist yet.")
                continue
            stack = folder.stack()
            store.save(stack, rebase.admit(stack, describe(stack, replay.sources, tags[version]), plan.git))
            plan.pinned.append(str(version))


def _record_merges(folder: Folder, plan: Plan, fork: str | None) -> None:
    options = [*(["--fork", fork] if fork else []), *(["--git", plan.git] if plan.git else [])]
    done = command.run(folder, "status", "--record", "--markdown", *options)
    if done.returncode:
        raise PatchstackError("patchstack status failed", done.stderr)
    plan.status = done.stdout


def _list_checks(stack: Stack, plan: Plan, gpu: bool) -> None:
    manifest = stack.manifest
    plan.checks = [f"cpu-{pin.version}" for pin in manifest.pins] + (["audit"] if plan.model else [])
    if gpu:
        plan.gpu_checks = sorted({f"cuda-{pin.version}" for pin in (manifest.pin(), manifest.base_pin)})
    else:
        plan.notes.append("The GPU tests were skipped: no GPU runner is configured.")
