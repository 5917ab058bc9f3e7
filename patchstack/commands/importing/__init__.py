"""`import`: patch files, upstream's commits or a fork's branch become patches at the end of a series."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import msgspec

from patchstack import limits
from patchstack.commands.importing import commits, files
from patchstack.commands.importing.batch import Batch
from patchstack.commands.importing.incoming import Incoming
from patchstack.commands.importing.placing import Fit, Placer
from patchstack.engine.replay import Replay, replaying
from patchstack.engine.stopping import with_resolutions
from patchstack.errors import Conflict, PatchstackError
from patchstack.progress import log
from patchstack.stack import carried, store, upstreaming
from patchstack.stack.guards import check_series_name
from patchstack.stack.model import Patch, Stack
from patchstack.state import keep, waiting
from patchstack.state.waiting import Stop, Waiting
from patchstack.upstream.sources import Choice

_STOPPED = ".git/patchstack-stopped.patch"


class State(waiting.State):
    """`backports`: they are upstream's commits."""

    series: str
    patches: list[Incoming]
    closing_comments: list[str] = msgspec.field(default_factory=list)
    backports: bool = False


class ImportResult(msgspec.Struct, omit_defaults=True):
    """`skipped` are in the stack already. `landed` are in the base pin, and `left_out` were given up with --skip.

    `replaced` are the patches of a pull request's earlier version.
    """

    added: list[str]
    skipped: list[str]
    landed: list[str] = []
    left_out: list[str] = []
    replaced: list[str] = []


def import_patches(stack: Stack, name: str, paths: Sequence[Path], choice: Choice) -> ImportResult:
    """Patch files, mbox files and quilt folders. All are stored at once, or none is."""
    check_series_name(name)
    with replaying(stack, choice) as replay:
        return _start(replay, name, *files.read(replay.objects, paths))


def import_commits(stack: Stack, name: str, refs: Sequence[str], choice: Choice) -> ImportResult:
    """Upstream's commits or pull requests."""
    check_series_name(name)
    with replaying(stack, choice) as replay:
        return _start(replay, name, commits.from_upstream(replay.sources, refs), backports=True)


def import_branch(stack: Stack, name: str, repository: str, commit_range: str, choice: Choice) -> ImportResult:
    """The commits of a fork."""
    check_series_name(name)
    with replaying(stack, choice) as replay:
        return _start(replay, name, commits.from_fork(replay.sources, repository, commit_range))


def resume(stack: Stack, skip: bool = False) -> ImportResult:
    """Go on with the resolution in the checkout or, with `skip`, without the patch that did not fit."""
    session = Waiting(stack, "import", State)
    state = session.read()
    session.check_stack(state)
    if not skip and not (stop := state.stops[-1]).moved_on:
        new_files = (*session.checkout.untracked(), *session.checkout.added_since(stop.head))
        if left := [path for path in new_files if path.endswith(".rej")]:
            raise Conflict(
                f"{left[0]} still holds a part of {stop.name or 'the patch'}",
                f"In {session.folder}, make that change, delete the file and run `git add -A`, {session.then_go_on}",
            )
    with replaying(stack, Choice(git=state.git)) as replay:
        session.record(replay.objects, state, skip)
        result = _run(replay, state, session)
    session.end(state)
    return result


def _start(
    replay: Replay, name: str, patches: list[Incoming], closing: Sequence[str] = (), backports: bool = False
) -> ImportResult:
    stack, session = replay.stack, Waiting(replay.stack, "import", State)
    if len(patches) + len(stack.patches) > limits.PATCHES:
        raise PatchstackError(f"the stack would pass the limit of {limits.PATCHES:,} patches", "Squash some.")
    if session.in_progress and len(session.read().stops) == 1 and not keep.work_in(session.folder):
        session.end()  # A new import takes the place of one that nobody has worked on.
    session.refuse_another()
    base, git = stack.manifest.base_pin.version, replay.sources.choice.git
    return _run(replay, State(name, patches, list(closing), backports, base=base, git=git), session)


def _stop(session: Waiting[State], state: State, placer: Placer, position: int, stuck: Fit) -> Conflict:
    """Leave the checkout at this patch, and return what to tell the user."""
    objects, one = placer.objects, state.patches[position]
    stop = Stop([placer.applied.head, *placer.commits()][-1], one.where, position=position)
    paths = [path + ending for path in one.mail.diff.paths for ending in ("", ".rej")]
    with session.stopping(objects, state, placer.applied.base.commit, stop, paths) as there:
        # The later patches may be merged only with the files that they were made on.
        named = (patch.mail.meta.commit for patch in state.patches if not state.stops)
        if origins := [commit for name in named if name and (commit := objects.find("commit", name))]:
            there.receive(objects, origins)
            there.set_refs({f"refs/patchstack/{commit}": commit for commit in origins})
        (there.folder / _STOPPED).write_bytes(one.text)
        if stuck.pick:
            there.try_pick(objects, stuck.pick, one.mail.meta)
        else:
            there.apply_what_fits(one.mail.diff.text, one.strip)
    work = "resolve the conflict" if stuck.pick else f"make the changes that are left in *.rej (see {_STOPPED})"
    return Conflict(
        f"patch {position + 1} of {len(state.patches)}: {stuck.problem}",
        f"Nothing is stored yet. In {session.folder}, {work} and `git add` the result, {session.then_go_on}\n"
        "--skip leaves this patch out, and --abort gives up.",
    )


def _earlier_version(stack: Stack, incoming: Sequence[Incoming]) -> list[Patch]:
    """The patches that a pull request replaces. Raises if that would lose lines, or leave both versions applied."""
    first = incoming[0]
    known = carried.pull_requests(stack).get(first.pull or 0)
    patches = known.patches if known else []
    authors = {one.mail.meta.email for one in incoming}
    # Without the trailer, a link may also have been put on somebody else's commit by hand.
    patches = [one for one in patches if one.main.meta.trailers(carried.KEY) or one.main.meta.email in authors]
    linked = [
        patch
        for patch in stack.patches
        if first.head and not patch.switched_off and any(one.number == first.pull for one in upstreaming.links(patch))
    ]
    if inherited := [patch.name for patch in (*patches, *linked) if patch not in stack.own]:
        raise PatchstackError(
            f"the inherited {inherited[0]} stands for pull request {first.pull} already",
            f"Nothing was imported. To take it yourself, first run: patchstack update --without {inherited[0]}",
        )
    if own := [*(known.edited if known else []), *(patch for patch in linked if patch not in patches)]:
        raise PatchstackError(
            f"{own[0].name} stands for pull request {first.pull}, but may hold lines of your own",
            "Nothing was imported. In a checkout, keep those lines in another patch and drop that one, then export.",
        )
    for patch in patches:
        if len(patch.variants) > 1:
            log.warning("warning: the variants of %s go with it; `patchstack status` shows each pin", patch.name)
    return patches


def _run(replay: Replay, state: State, session: Waiting[State]) -> ImportResult:
    stack, result = replay.stack, ImportResult([], [])
    heads = {number: known.head for number, known in carried.pull_requests(stack).items()}
    for number, group in groupby(enumerate(state.patches), lambda pair: pair[1].pull):
        positions, patches = zip(*group, strict=True)
        if number in heads and heads[number] == patches[0].head:
            result.skipped += (patch.name for patch in carried.pull_requests(replay.stack)[number].patches)
            continue
        batch = Batch(replay, state.series, _earlier_version(replay.stack, patches) if number else [])
        for position in positions:
            _place(batch, session, state, position, result)
        grown, added = batch.grown(patches, state.closing_comments)
        result.added += added
        result.replaced += (patch.name for patch in batch.replaced)
        if added or batch.replaced:
            replay = Replay(with_resolutions(replay, grown, session, state, positions[0]), replay.sources)
    result.left_out += (
        stop.name for stop in state.answered if stop.fingerprint and stop.name not in replay.stack.by_name
    )
    store.save(stack, replay.stack, "import")
    return result


def _place(batch: Batch, session: Waiting[State], state: State, position: int, result: ImportResult) -> None:
    one = state.patches[position]
    answers = (stop for stop in state.answered if stop.position == position and stop.name in (one.where, ""))
    answer = next(answers, None)
    if copy := batch.copy_of(one):
        return result.skipped.append(copy.name)
    if answer and answer.skipped:
        return result.left_out.append(one.where)
    batch.base.read_ahead(state.patches, position)
    fit = batch.base.fit(one, answer.change(batch.replay.objects) if answer else None)
    if holder := batch.holder_of(one, fit):
        result.skipped.append(holder.name)
    elif fit.problem:
        raise _stop(session, state, batch.base, position, fit)
    elif not fit.held:
        batch.base.take(one, fit.change)
    elif not (state.backports and batch.place_on_older_pin(one)):
        result.landed.append(one.where)
