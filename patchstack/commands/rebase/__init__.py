"""`rebase`: move a stack to another upstream commit, and say what became of each patch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from patchstack import storage
from patchstack.commands.rebase import blame, session
from patchstack.commands.rebase.session import Session
from patchstack.engine.carry import Carried, carry
from patchstack.engine.landed import Place, State
from patchstack.engine.replay import Replay
from patchstack.engine.variants import rewrite
from patchstack.errors import Conflict, PatchstackError
from patchstack.git.merge import Pick
from patchstack.git.objects import scratch
from patchstack.progress import log
from patchstack.stack import store
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.upstream.pins import with_pin
from patchstack.upstream.target import History, find


@dataclass
class PatchResult:
    name: str
    state: State
    taken: list[Place]
    conflicts: list[Place]
    waits_for: list[str]
    restored: bool
    mended: bool
    first_bad: str | None = None
    first_bad_subject: str | None = None
    tests_pass_upstream: bool | None = None

    def remarks(self) -> list[str]:
        """What a reader should know besides the state."""
        remarks = [f"upstream has {place}" for place in self.taken]
        remarks += [f"conflicts in {place}" for place in self.conflicts]
        remarks += [f"not judged: it needs {name}" for name in self.waits_for]
        if self.first_bad and not self.waits_for:
            remarks.append(f"first broken by {self.first_bad[:12]} {self.first_bad_subject}")
        if self.tests_pass_upstream:
            remarks.append("its tests pass on plain upstream, which seems to have fixed this another way")
        if self.restored:
            remarks.append("restored: upstream had taken this, but the target lacks it")
        if self.mended:
            remarks.append("retired by your decision" if self.state == "landed" else "as you resolved it")
        return remarks


@dataclass
class Result:
    """`files` are those of the stack that changed or, in a dry run, would."""

    old_base: str
    onto: str
    commit: str
    patches: list[PatchResult] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    checkout: Path | None = None

    @property
    def conflicts(self) -> list[PatchResult]:
        return [patch for patch in self.patches if patch.state == "conflict"]


@contextmanager
def _history(stack: Stack, git: str | None) -> Iterator[History]:
    with scratch() as objects:
        yield History(objects, stack, git)


def start(stack: Stack, onto: str | None, git: str | None, dry_run: bool = False, run_tests: bool = True) -> Result:
    """Rebase onto a pin, tag, branch or commit; by default onto upstream's main branch.

    Without `run_tests`, none of upstream's code is run.
    """
    waiting = Session(stack)
    with storage.locked(waiting.folder), _history(stack, git) as history:
        if waiting.waiting and not dry_run:
            raise PatchstackError(
                f"a rebase is in progress in {waiting.folder}",
                "Finish it with `patchstack rebase --continue`, or give it up with --abort.",
            )
        target = find(stack, history, onto)
        state = session.State(session.FORMAT, stack.manifest.base_pin.version, target, history.choice.git)
        return _run(stack, history, state, {}, None if dry_run else waiting, run_tests)


def resume(stack: Stack, skip: bool = False) -> Result:
    """Go on with the resolution in the checkout or, with `skip`, without the patch that conflicted."""
    waiting = Session(stack)
    with storage.locked(waiting.folder):
        state = waiting.read()
        if stack.manifest.base_pin == state.onto and state.stops[-1].resolved:  # Cut off after it had stored all.
            waiting.end()
            return Result(state.base, state.onto.version, state.onto.commit)
        waiting.check_stack(state)
        with _history(stack, state.git) as history:
            waiting.record(history.objects, state, skip)
            mended = waiting.resolutions(history.objects, state, history.base(state.onto).tree)
            result = _run(stack, history, state, mended, waiting, run_tests=True)
        if not result.checkout:
            waiting.end()
        return result


def abort(stack: Stack) -> Path:
    """Give up the rebase, and return the checkout that was removed."""
    waiting = Session(stack)
    with storage.locked(waiting.folder):
        waiting.require()
        waiting.end()
    return waiting.folder


def admit(stack: Stack, pin: Pin, git: str | None) -> Stack:
    """The stack with a new pin, and with the variants that give it what upstream took only after it was cut."""
    shrunk = any(patch.retired or len(patch.variants) > 1 for patch in stack.patches)
    if pin in stack.manifest.pins or not shrunk or pin.order < stack.manifest.pins[0].order:
        return with_pin(stack, pin)
    with _history(stack, git) as history:
        replay = Replay(stack, history)
        carried = carry(replay, history, pin, {})
        stuck = [one for one in carried if one.verdict.state == "conflict"]
        if not stuck:
            return rewrite(replay, pin, carried, stack.manifest.base_pin)
        if lacking := [one.patch.name for one in carried if one.restored]:
            raise Conflict(
                f"{pin.version} lacks what upstream took of {lacking[0]}, and {stuck[0].patch.name} conflicts with it",
                f"Pin it by resolving that: patchstack rebase --onto {pin.commit if pin.snapshot else pin.version}",
            )
    return with_pin(stack, pin)


def _run(
    stack: Stack,
    history: History,
    state: session.State,
    mended: Mapping[str, Pick],
    waiting: Session | None,
    run_tests: bool,
) -> Result:
    """Without a session, this is a dry run."""
    target = state.onto
    log.info("rebasing from %s onto %s", state.base, target.version)
    replay = Replay(stack, history)
    carried = carry(replay, history, target, mended)
    result = Result(state.base, target.version, target.commit, _results(stack, history, target, carried, run_tests))
    if result.conflicts:
        if waiting:
            waiting.stop(history.objects, state, history.base(target), carried)
            result.checkout = waiting.folder
    elif target != stack.manifest.base_pin or any(one.verdict.state != "clean" or one.mended for one in carried):
        new = rewrite(replay, target, carried, target)
        result.files = [
            path for path in sorted({*stack.files, *new.files}) if stack.files.get(path) != new.files.get(path)
        ]
        if waiting:
            store.save(stack, new)
    return result


def _results(
    stack: Stack, history: History, target: Pin, carried: Sequence[Carried], run_tests: bool
) -> list[PatchResult]:
    results = {
        one.patch.name: PatchResult(
            one.patch.name,
            one.verdict.state,
            one.verdict.taken,
            one.verdict.conflicts,
            one.waits_for,
            one.restored,
            one.mended,
        )
        for one in carried
    }
    if conflicts := [one for one in carried if one.verdict.conflicts]:
        for name, commit in blame.first_bad(stack, history, target, carried, conflicts).items():
            results[name].first_bad, results[name].first_bad_subject = commit.id, commit.meta.subject
        # Tests take minutes. After the first stop, only those of the conflict at hand are run again.
        tried = conflicts[:1] if any(one.mended for one in carried) else conflicts
        for name, passed in blame.tests_pass(stack, history, target, tried if run_tests else []).items():
            results[name].tests_pass_upstream = passed
    for result in results.values():
        if result.waits_for:
            cause = results[result.waits_for[0]]
            result.first_bad, result.first_bad_subject = cause.first_bad, cause.first_bad_subject
    return list(results.values())
