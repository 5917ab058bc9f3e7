"""`update`: take the newer state of the stack that ours extends, and carry our patches over it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from patchstack import storage
from patchstack.commands import diff
from patchstack.commands.rebase import RebaseResult, results
from patchstack.engine.carry_over import CarryOver
from patchstack.engine.replay import Replay
from patchstack.engine.stopping import stop_at_conflict
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack import layers, manifest, ordering, store
from patchstack.stack.manifest import Extends
from patchstack.stack.model import Stack
from patchstack.state import waiting
from patchstack.state.waiting import Waiting
from patchstack.upstream import parents
from patchstack.upstream.sources import at_hand


@dataclass
class UpdateResult(RebaseResult):
    """`patches` are our own, as they fall on the pin `onto`. `inherited` lists the others that have changed."""

    state: str = ""
    pins_added: list[str] = field(default_factory=list)
    pins_removed: list[str] = field(default_factory=list)
    inherited: list[diff.PatchDiff] = field(default_factory=list)


class State(waiting.State):
    """The table [extends] and the copy that will be stored. A stop's `position` counts among the new pins."""

    extends: Extends
    copy: dict[str, bytes]


def start(
    stack: Stack, git: str | None, without: Sequence[str] = (), dry_run: bool = False, project: Path | None = None
) -> UpdateResult:
    """`without` names more inherited patches to switch off. `project` is where a copy of a stack came from."""
    if not (extends := stack.manifest.extends):
        raise PatchstackError(
            f"the stack in {stack.root} extends no other",
            "To follow upstream, run: patchstack rebase\nTo build on another stack: patchstack init --extends STACK",
        )
    if (held := layers.inherited(stack.stored)) and parents.state_of(held) != extends.state:
        raise PatchstackError(
            f"{stack.root / layers.INHERITED} has been edited, and an update would lose that",
            "Make the change in a patch or hook of your own, and restore that folder with git.",
        )
    session = Waiting(stack, "update", State)
    with storage.locked(session.folder):
        if not dry_run:
            session.refuse_another()
        parent = parents.fetch(extends, stack.root, project)
        new = Stack.from_stored(stack.root / layers.INHERITED, parent.files)
        off = _still_off(_inherited(stack), new, extends.without)
        for name in without:
            if not (found := new.named(name)):
                raise PatchstackError(f"no inherited patch or series is called {name!r}", "Write it as SERIES/FILE.")
            off.append(name if name in new.manifest.series else found[0].name)
        _name_dependents(new, without, off)
        extends = msgspec.structs.replace(parent.noted_in(extends), without=list(dict.fromkeys(off)))
        state = State(extends, parent.files, base=stack.manifest.base_pin.version, git=git)
        return _run(stack, state, None if dry_run else session)


def resume(stack: Stack, skip: bool = False) -> UpdateResult:
    """Go on with the resolution in the checkout or, with `skip`, without the patch wherever it conflicts."""
    session = Waiting(stack, "update", State)
    with storage.locked(session.folder):
        state = session.read()
        if stack.manifest.extends == state.extends and state.answered == state.stops:  # Cut off once all was stored.
            return UpdateResult(state.base, stack.manifest.base or "", None, kept=session.end(state))
        session.check_stack(state)
        result = _run(stack, state, session, skip)
        if not result.checkout:
            result.kept = session.end(state)
        return result


def _inherited(stack: Stack) -> Stack:
    return stack.edited({f"{name}/series": b"" for name in stack.own_series})


def _still_off(old: Stack, new: Stack, names: Sequence[str]) -> list[str]:
    """What was switched off stays so under its new name."""
    successors, off = ordering.successors(old, new), []
    for name in names:
        moved = [successors[patch] for patch in old.named(name) if successors.get(patch)]
        if not (now := ([name] if new.named(name) else []) + moved):
            log.warning("note: %s was switched off, and is now gone; see whether a new patch takes its place", name)
        off += now
    return off


def _name_dependents(new: Stack, names: Sequence[str], off: Sequence[str]) -> None:
    """They stay on, since a patch of our own may take the place of the one that they need."""
    still_on = set(new.patches).difference(*map(new.named, off))
    for name in names:
        if needing := [one.name for one in new.patches if one in still_on and {*new.needs(one)} & {*new.named(name)}]:
            log.warning("warning: %s is needed by %s; switch off those too, or replace it", name, ", ".join(needing))


def _beneath(stack: Stack, state: State) -> Stack:
    """The stack as it will be, but with our series empty."""
    files = {path: data for path, data in stack.stored.items() if path.partition("/")[0] not in stack.own_series}
    files |= {f"{name}/series": b"" for name in stack.own_series}
    files[manifest.FILE] = manifest.extending(files[manifest.FILE], state.extends)
    return Stack.from_stored(stack.root, layers.with_inherited(files, state.copy))


def _run(stack: Stack, state: State, session: Waiting[State] | None, skip: bool | None = None) -> UpdateResult:
    """Without `session`, this is a dry run. Unless `skip` is None, the person's answer is taken first."""
    beneath = _beneath(stack, state)
    base, pins = beneath.manifest.base_pin, beneath.manifest.pins
    before = _inherited(stack)
    changes = diff.compare("", before, beneath)
    result = UpdateResult(
        state.base,
        base.version,
        state.extends.commit,
        state=state.extends.state or "",
        pins_added=changes.pins_added,
        pins_removed=changes.pins_removed,
        inherited=[one for one in changes.patches if one.differs],
    )
    if state.extends == stack.manifest.extends and stack.inherited_series == beneath.inherited_series:
        return result
    with at_hand(beneath, state.git) as sources:
        if session and skip is not None:
            session.record(sources.objects, state, skip)
        answers = {(one.name, pins[one.position or 0].version): one.change(sources.objects) for one in state.answered}
        carried = CarryOver(Replay(stack, sources), beneath, answers)
        shown = carried.on_pins[-1 if carried.stuck else 0]
        result.onto, result.patches = shown.pin.version, results(shown.steps, {})
        if not carried.stuck:
            new = carried.write(
                {stack.by_name[one.name]: name for one, name in ordering.successors(before, beneath).items()}
            )
            result.files = store.save(stack, new, "update") if session else list(stack.changes_to(new))
        elif session:
            steps = [*(step for step in shown.beneath if not step.conflicts), *shown.steps]
            stop_at_conflict(carried.new, session, state, shown.pin, steps, position=pins.index(shown.pin))
            result.checkout = session.folder
    return result
