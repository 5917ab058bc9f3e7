"""`rebase`: move a stack to another upstream commit, and say what became of each patch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from patchstack import storage
from patchstack.engine.carry import Carried, carry
from patchstack.engine.landed import Place
from patchstack.engine.landed import State as PatchState
from patchstack.engine.replay import Replay
from patchstack.engine.stopping import stop_at_conflict
from patchstack.engine.variants import rewrite
from patchstack.errors import Conflict, PatchstackError
from patchstack.git.merge import Pick
from patchstack.progress import log
from patchstack.stack import store, upstreaming
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.state import waiting
from patchstack.state.waiting import Waiting
from patchstack.upstream.pins import with_pin
from patchstack.upstream.sources import at_hand
from patchstack.upstream.target import find


class Explanation(msgspec.Struct):
    """What was found out about the conflict of the patch whose diff has this fingerprint."""

    fingerprint: str
    first_bad: str | None = None
    first_bad_subject: str | None = None
    tests_pass_upstream: bool | None = None


class State(waiting.State):
    onto: Pin
    explain: bool = True
    explanations: dict[str, Explanation] = msgspec.field(default_factory=dict)


@dataclass
class PatchResult:
    name: str
    state: PatchState
    taken: list[Place]
    conflicts: list[Place]
    waits_for: list[str]
    restored: bool
    mended: bool
    doubts: list[str]
    blanks: list[Place]
    landed_in: str | None
    first_bad: str | None = None
    first_bad_subject: str | None = None
    tests_pass_upstream: bool | None = None

    def remarks(self) -> list[str]:
        """What a reader should know besides the state."""
        remarks = [f"upstream has {place}" for place in self.taken]
        remarks += [f"conflicts in {place}" for place in self.conflicts]
        remarks += self.doubts
        remarks += [f"merged with upstream's change of trailing blanks at {place}" for place in self.blanks]
        if self.landed_in:
            remarks.append(f"upstream has the commit {self.landed_in[:12]}, which the patch names")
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
class RebaseResult:
    """`files` are those of the stack that changed or, in a dry run, would."""

    old_base: str
    onto: str
    commit: str | None
    patches: list[PatchResult] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    checkout: Path | None = None
    kept: Path | None = None  # where the checkout is now, if it held more than the resolutions

    @property
    def conflicts(self) -> list[PatchResult]:
        return [patch for patch in self.patches if patch.state == "conflict"]


def start(
    stack: Stack, onto: str | None, git: str | None, dry_run: bool = False, run_tests: bool = True, explain: bool = True
) -> RebaseResult:
    """Rebase onto a pin, tag, branch or commit; by default onto upstream's main branch.

    Without `run_tests`, none of upstream's code is run. Without `explain`, conflicts are not bisected either.
    """
    if stack.manifest.extends and not dry_run:
        raise PatchstackError(
            "this stack extends another, and its base moves with that one's",
            "Run: patchstack update\nTo serve a release of your own choice: patchstack pin TAG",
        )
    session = Waiting(stack, "rebase", State)
    with storage.locked(session.folder), at_hand(stack, git) as sources:
        if not dry_run:
            session.refuse_another()
        state = State(find(stack, sources, onto), explain, base=stack.manifest.base_pin.version, git=sources.choice.git)
        return _run(Replay(stack, sources), state, None if dry_run else session, run_tests)


def resume(stack: Stack, skip: bool = False, explain: bool = True) -> RebaseResult:
    """Go on with the resolution in the checkout or, with `skip`, without the patch that conflicted."""
    session = Waiting(stack, "rebase", State)
    with storage.locked(session.folder):
        state = session.read()
        state.explain &= explain
        if stack.manifest.base_pin == state.onto and state.answered == state.stops:  # Cut off after it had stored all.
            return RebaseResult(state.base, state.onto.version, state.onto.commit, kept=session.end(state))
        session.check_stack(state)
        with at_hand(stack, state.git) as sources:
            session.record(sources.objects, state, skip)
            result = _run(Replay(stack, sources), state, session, run_tests=True)
        if not result.checkout:
            result.kept = session.end(state)
        return result


def abort(stack: Stack, command: str = "rebase") -> tuple[Path, Path | None]:
    """Give up a command that waits. Returns where its checkout was and, if anyone worked in it, where it is kept."""
    session = Waiting(stack, command, waiting.State)
    with storage.locked(session.folder):
        return session.folder, session.end()


def admit(stack: Stack, pin: Pin, git: str | None) -> Stack:
    """The stack with a new pin, and with the variants that give it what upstream took only after it was cut."""
    shrunk = any(p.retired or len(p.variants) > 1 or upstreaming.superseded_by(p.main.meta) for p in stack.patches)
    if pin in stack.manifest.pins or not shrunk or pin.order < stack.manifest.pins[0].order:
        return with_pin(stack, pin)
    with at_hand(stack, git) as sources:
        replay = Replay(stack, sources)
        carried = carry(replay, pin, {})
        if stuck := [one.patch.name for one in carried if one.conflicts and one.restored]:
            raise Conflict(
                f"{pin.version} lacks what upstream took of {stuck[0]}, and that conflicts with it",
                f"Pin it by resolving that: patchstack rebase --onto {pin.commit if pin.snapshot else pin.version}",
            )
        if any(one.restored for one in carried) or not any(one.conflicts for one in carried):
            return rewrite(replay, pin, carried, stack.manifest.base_pin)
    return with_pin(stack, pin)


def _run(replay: Replay, state: State, session: Waiting[State] | None, run_tests: bool) -> RebaseResult:
    """Without `session`, this is a dry run."""
    stack, target = replay.stack, state.onto
    log.info("rebasing from %s onto %s", state.base, target.version)
    tree = replay.sources.base(target).tree
    carried = carry(replay, target, {stop.name: Pick(stop.change(replay.objects), tree) for stop in state.answered})
    if state.explain:
        _explain(replay, state, carried, run_tests)
    result = RebaseResult(state.base, target.version, target.commit, results(carried, state.explanations))
    if result.conflicts:
        if session:
            stop_at_conflict(replay, session, state, target, carried)
            result.checkout = session.folder
    elif target != stack.manifest.base_pin or any(one.verdict.state != "clean" or one.mended for one in carried):
        new = rewrite(replay, target, carried, target)
        result.files = list(stack.changes_to(new))
        if session:
            store.save(stack, new, "rebase")
    return result


def _explain(replay: Replay, state: State, carried: Sequence[Carried], run_tests: bool) -> None:
    """Bisect and test each conflict that is new. The state keeps the answers for the rest of the rebase."""
    known = {(name, explanation.fingerprint) for name, explanation in state.explanations.items()}
    conflicts = (one for one in carried if one.verdict.conflicts)
    if not (new := [one for one in conflicts if (one.patch.name, one.variant.diff.fingerprint) not in known]):
        return
    from patchstack.commands.rebase import blame  # It loads the test runners, which a clean rebase does not need.

    commits = blame.first_bad(replay, state.onto, carried, new)
    passed = blame.tests_pass(replay, state.onto, new) if run_tests else {}
    for one in new:
        name, commit = one.patch.name, commits.get(one.patch.name)
        subject = commit.meta.subject.encode(errors="backslashreplace").decode() if commit else None
        state.explanations[name] = Explanation(
            one.variant.diff.fingerprint, commit.id if commit else None, subject, passed.get(name)
        )


def results(carried: Sequence[Carried], explanations: Mapping[str, Explanation]) -> list[PatchResult]:
    found: dict[str, PatchResult] = {}
    for one in carried:
        name, verdict = one.patch.name, one.verdict
        result = found[name] = PatchResult(
            name=name,
            state=verdict.state,
            taken=verdict.taken,
            conflicts=verdict.conflicts,
            waits_for=verdict.waits_for,
            restored=one.restored,
            mended=one.mended,
            doubts=verdict.doubts,
            blanks=verdict.blanks,
            landed_in=verdict.landed_in,
        )
        if verdict.waits_for:
            cause = found[verdict.waits_for[0]]
            result.first_bad, result.first_bad_subject = cause.first_bad, cause.first_bad_subject
        elif verdict.conflicts and (known := explanations.get(name)):
            result.first_bad, result.first_bad_subject = known.first_bad, known.first_bad_subject
            result.tests_pass_upstream = known.tests_pass_upstream
    return list(found.values())
