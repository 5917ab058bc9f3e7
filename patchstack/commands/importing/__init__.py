"""`import`: patch files, upstream's commits or a fork's branch become patches at the end of a series."""

from collections.abc import Hashable, Sequence
from pathlib import Path

import msgspec

from patchstack import limits
from patchstack.commands.importing import commits, files
from patchstack.commands.importing.incoming import Incoming
from patchstack.commands.importing.placing import Placer, Stuck
from patchstack.engine.refresh import refresh
from patchstack.engine.replay import Replay, replaying
from patchstack.errors import Conflict, PatchstackError
from patchstack.progress import log
from patchstack.stack import mail, series, store
from patchstack.stack.diff import Diff
from patchstack.stack.guards import check_series_name
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack, file_name, variant_path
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
    """`skipped` are in the series already. `landed` are in the base pin, and `left_out` were given up with --skip."""

    added: list[str]
    skipped: list[str]
    landed: list[str] = []
    left_out: list[str] = []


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


def abort(stack: Stack) -> tuple[Path, Path | None]:
    """Give up the import. Returns the checkout's path and, if it held any work, where that is kept."""
    session = Waiting(stack, "import", State)
    return session.folder, session.end()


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


def _stop(session: Waiting[State], state: State, placer: Placer, position: int, stuck: Stuck) -> Conflict:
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


class _Run:
    """Places each patch on the base pin. A backport that the base holds goes to the newest pin that lacks it."""

    def __init__(self, replay: Replay, state: State) -> None:
        self.replay, self.state = replay, state
        self.stack = replay.stack.with_series(state.series)
        order = self.stack.manifest.series
        self._before = [p for p in replay.stack.patches if order.index(p.series) <= order.index(state.series)]
        self._placers: dict[str, Placer] = {}
        self.base = self.placer(self.stack.manifest.base_pin)

    def placer(self, pin: Pin) -> Placer:
        if pin.version not in self._placers:
            self._placers[pin.version] = Placer(self.replay, pin, self._before)
        return self._placers[pin.version]

    def place_on_older_pin(self, one: Incoming) -> bool:
        older = [pin for pin in reversed(self.stack.manifest.pins) if pin.order < self.base.pin.order]
        for pin in older if self.state.backports else []:
            fit = self.placer(pin).fit(one)
            if isinstance(fit, Stuck):
                log.warning("warning: %s lacks this too, but does not get it: %s", pin.version, fit.problem)
                return False
            if fit is not None:
                self.placer(pin).take(one, fit)
                return True
        return False

    def grown(self) -> tuple[Stack, list[str]]:
        """The stack with the patches that were placed, and their names."""
        name = self.state.series
        placed: dict[Incoming, tuple[Pin | None, bytes]] = {}
        for placer in self._placers.values():
            diffs = self.replay.objects.diffs(placer.commits()) if placer.placed else []
            home = None if placer is self.base else placer.pin
            placed |= {one: (home, diff) for (one, _), diff in zip(placer.placed, diffs, strict=True)}
        taken = {path.rpartition("/")[2] for path in self.stack.files if path.startswith(f"{name}/")}
        texts, names, lines = {}, [], []
        comments: list[str] = []
        for one in self.state.patches:
            comments += one.above  # Those of a patch that is passed over may be the whole series' heading.
            if one in placed:
                home, diff = placed[one]
                taken.add(file := file_name(one.name, taken))
                path = variant_path(name, file, home)
                texts[path] = text = mail.render(one.mail.meta, diff)
                if len(text) > limits.PATCH_BYTES:
                    raise PatchstackError(
                        f"{one.where} passes the limit for a patch, {limits.PATCH_BYTES // limits.MIB} MiB",
                        "Nothing was imported. Keep large files out of the stack.",
                    )
                names.append(f"{name}/{file}")
                lines += [*comments, path.partition("/")[2] + one.beside]
                comments = []
        listing = series.extended(self.stack.files[f"{name}/series"], [*lines, *comments, *self.state.closing_comments])
        return self.stack.edited({**texts, f"{name}/series": listing}), names


def _essence(diff: Diff) -> Hashable:
    """What tells two diffs apart. Git may pair the same lines in another order than the tool that wrote the patch."""
    has_only_lines = all(file.hunks for file in diff.files)
    return tuple(sorted(diff.changed_lines, key=repr)) if has_only_lines else diff.fingerprint


def _run(replay: Replay, state: State, session: Waiting[State]) -> ImportResult:
    run, result = _Run(replay, state), ImportResult([], [])
    resolved = {stop.position: None if stop.skipped else stop.change(replay.objects) for stop in state.answered}
    present = {(v.meta, _essence(v.diff)): p.name for p in run.stack.in_series(state.series) for v in p.variants}
    by_message = {meta: name for (meta, _), name in present.items()}
    by_commit = {meta.commit: name for (meta, _), name in present.items() if meta.commit}
    for position, one in enumerate(state.patches):
        meta = one.mail.meta
        if twin := present.get((meta, _essence(one.mail.diff))):
            result.skipped.append(twin)
            continue
        if position in resolved and resolved[position] is None:
            result.left_out.append(one.where)
            continue
        run.base.read_ahead(state.patches, position)
        fit = run.base.fit(one, resolved.get(position))
        # The stored diff of a patch that was imported before is git's, and may hold a person's resolution.
        if (fit is None or isinstance(fit, Stuck)) and (twin := by_commit.get(meta.commit)):
            result.skipped.append(twin)
        elif isinstance(fit, Stuck):
            raise _stop(session, state, run.base, position, fit)
        elif fit is not None:
            run.base.take(one, fit)
        elif meta in by_message:
            result.skipped.append(by_message[meta])
        elif not run.place_on_older_pin(one):
            result.landed.append(one.where)
    grown, result.added = run.grown()
    if result.added:
        try:
            grown = refresh(replay, grown)
        except Conflict as conflict:
            raise Conflict(
                f"behind the new patches, {conflict.problem}",
                "Nothing was stored. Import into the last series or a new one, where no patch comes after them.",
            ) from None
        store.save(replay.stack, grown, "import")
    return result
