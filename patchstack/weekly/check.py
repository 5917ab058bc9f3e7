"""The checks of a plan. These run upstream's code, and so never see a token."""

import json
import shutil
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from patchstack.cli import output
from patchstack.errors import Conflict, PatchstackError
from patchstack.weekly import command, needs
from patchstack.weekly.folder import Folder, Outcome, WeekPlan, described

AUDITED_SIZE = ("--batch", "64")  # With no length given, the audit tries every doubling.
FIX = "audit-fix.patch"
_TAIL = 4000


def owner(path: Path, name: str) -> Folder:
    """The stack whose plan has this check."""
    plans = {folder: folder.plan() for folder in Folder(path).planned()}
    owners = {check: folder for folder, plan in plans.items() for check in plan.checks + plan.gpu_checks}
    if name not in owners:
        raise PatchstackError(f"the plan has no check {name!r}", f"Its checks are: {', '.join(owners) or 'none'}.")
    return owners[name]


def run(folder: Folder, name: str) -> Outcome:
    plan, out = folder.plan(), folder.check(name)
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    kind, _, version = name.removeprefix(folder.check_name("")).partition("-")
    try:
        if kind == "conflicts":
            outcome = _conflicts(folder, plan, out)
        elif kind == "audit":
            outcome = _audit(folder, plan, out)
        elif name == "slow-tests":
            outcome = _outcome(command.python("-m", "pytest", "-q", "-m", "slow", f"--junitxml={out / 'junit.xml'}"))
        else:
            outcome = _prove(folder, plan, out, kind, version)
    except PatchstackError as error:
        output.note(f"error: {described(error)}")
        outcome = Outcome(False, described(error))
    folder.write_outcome(name, outcome)
    return outcome


def _patchstack(folder: Folder, plan: WeekPlan, *args: str | Path) -> CompletedProcess[str]:
    return command.run(folder, *args, *(["--git", plan.git] if plan.git else []), tokens=False)


def _outcome(done: CompletedProcess[str]) -> Outcome:
    return Outcome(not done.returncode, f"{done.stdout[-_TAIL:]}\n{done.stderr[-_TAIL // 4 :]}".strip())


def _prove(folder: Folder, plan: WeekPlan, out: Path, device: str, version: str) -> Outcome:
    if device == "cuda":
        needs.gpu_runner()
    stack = folder.stack()
    pin = stack.manifest.pin(version)
    if not any(patch.variant(pin) for patch in stack.patches):
        return Outcome(True, "No patch is left for this pin, so nothing was run.")
    options = ("--prove", "--device", device, "--junit", out / "junit.xml")
    done = _patchstack(folder, plan, "test", "--upstream", version, *options)
    (out / "test.txt").write_text(done.stdout + done.stderr)
    if device == "cpu" and not done.returncode:
        done = _patchstack(folder, plan, "build", "--upstream", version, "--out", out)
    return _outcome(done)


def _audit(folder: Folder, plan: WeekPlan, out: Path) -> Outcome:
    tree = folder.path / "audited"
    shutil.rmtree(tree, ignore_errors=True)
    done = _patchstack(folder, plan, "apply", "--upstream", folder.stack().manifest.base_pin.version, "--dest", tree)
    if done.returncode:
        return _outcome(done)
    model = Path(plan.model or "").absolute()
    options = (*AUDITED_SIZE, "--fix", out / FIX, "--these-layouts", "--json")
    done = command.run(folder, "audit", "--model", model, "--tree", tree, *options, tokens=False)
    shutil.rmtree(tree, ignore_errors=True)
    if not done.stdout:
        return Outcome(False, _outcome(done).output)
    (out / "audit.json").write_text(done.stdout)
    report = json.loads(done.stdout)
    outcome = _verdict(report["modes"])
    if (out / FIX).exists():
        outcome.patch = (out / FIX).read_text(errors="replace")
        left = ("  {file}:{line}: not mended by the patch".format_map(one) for one in report["fix"]["left"])
        outcome.output = "\n".join([outcome.output, *left])
    return outcome


def _verdict(modes: dict[str, dict[str, Any]]) -> Outcome:
    """The audit exits 0 on a kernel that it could not analyse. That must not make a week green."""
    lines = []
    for mode, found in modes.items():
        word = "safe" if found["safe"] else "not shown to be safe"
        lines.append(f"{mode}, batch {found['batch']}, {found['seqlen']:,} tokens: {word}")
        lines += ["  {file}:{line}: {kind} in {kernel}: {message}".format_map(one) for one in found["findings"]]
        lines += ["  not analysed: {subject}: {reason}".format_map(one) for one in found["not_analysed"]]
    return Outcome(all(found["safe"] for found in modes.values()), "\n".join(lines)[:_TAIL])


def _conflicts(folder: Folder, plan: WeekPlan, out: Path) -> Outcome:
    """The rebase again, now with each conflicting patch's tests tried on plain upstream."""
    assert plan.rebase and plan.rebase.commit
    done = _patchstack(folder, plan, "rebase", "--dry-run", "--json", "--onto", plan.rebase.commit)
    if done.returncode != Conflict.exit_code:
        return Outcome(False, _outcome(done).output)
    (out / "rebase.json").write_text(done.stdout)
    passing = [patch["name"] for patch in json.loads(done.stdout)["patches"] if patch["tests_pass_upstream"]]
    lines = [
        f"{name}: its tests pass on plain upstream, which seems to have fixed this another way" for name in passing
    ]
    return Outcome(False, "\n".join(lines) or "No conflicting patch has tests that pass on plain upstream.")
