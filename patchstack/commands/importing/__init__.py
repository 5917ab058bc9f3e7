"""`import`: patch files, upstream's commits or a fork's branch become patches at the end of a series."""

from collections.abc import Hashable, Sequence
from pathlib import Path

import msgspec

from patchstack import limits
from patchstack.commands.importing import commits, files, waiting
from patchstack.commands.importing.incoming import Incoming
from patchstack.commands.importing.placing import Placer, Stuck
from patchstack.commands.importing.waiting import State, WaitingImport
from patchstack.engine.refresh import refresh
from patchstack.engine.replay import Replay, replaying
from patchstack.errors import Conflict, PatchstackError
from patchstack.progress import log
from patchstack.stack import mail, series, store
from patchstack.stack.diff import Diff
from patchstack.stack.guards import check_series_name
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack, file_name
from patchstack.state.waiting import FORMAT
from patchstack.upstream.sources import Choice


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
    session = WaitingImport(stack)
    state = session.read()
    if stack.manifest.base_pin.version != state.base:
        raise PatchstackError(
            f"the stack's base is no longer {state.base}, as it was when the import began",
            session.how_to_give_up,
        )
    with replaying(stack, Choice(git=state.git)) as replay:
        session.record(replay.objects, state, skip)
        result = _run(replay, state, session)
    session.end(state)
    return result


def abort(stack: Stack) -> tuple[Path, Path | None]:
    """Give up the import. Returns the checkout's path and, if it held any work, where that is kept."""
    session = WaitingImport(stack)
    session.require()
    return session.folder, session.end(None)


def _start(
    replay: Replay, name: str, patches: list[Incoming], closing: Sequence[str] = (), backports: bool = False
) -> ImportResult:
    stack, session = replay.stack, WaitingImport(replay.stack)
    if len(patches) + len(stack.patches) > limits.PATCHES:
        raise PatchstackError(f"the stack would pass the limit of {limits.PATCHES:,} patches", "Squash some.")
    base, git = stack.manifest.base_pin.version, replay.sources.choice.git
    session.make_way()
    return _run(replay, State(FORMAT, name, base, git, patches, list(closing), backports), session)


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
        placed: dict[int, tuple[str, bytes]] = {}
        for placer in self._placers.values():
            diffs = self.replay.objects.diffs(placer.commits()) if placer.placed else []
            folder = "" if placer is self.base else f"{placer.pin.version}/"
            placed |= {id(one): (folder, diff) for (one, _), diff in zip(placer.placed, diffs, strict=True)}
        taken = {path.rpartition("/")[2] for path in self.stack.files if path.startswith(f"{name}/")}
        texts, names, lines = {}, [], []
        comments: list[str] = []
        for one in self.state.patches:
            comments += one.above  # Those of a patch that is passed over may be the whole series' heading.
            if id(one) in placed:
                folder, diff = placed[id(one)]
                taken.add(file := file_name(one.name, taken))
                texts[f"{name}/{folder}{file}"] = text = mail.render(one.mail.meta, diff)
                if len(text) > limits.PATCH_BYTES:
                    raise PatchstackError(
                        f"{one.where} passes the limit for a patch, {limits.PATCH_BYTES // limits.MIB} MiB",
                        "Nothing was imported. Keep large files out of the stack.",
                    )
                names.append(f"{name}/{file}")
                lines += [*comments, f"{folder}{file}{one.beside}"]
                comments = []
        listing = series.extended(self.stack.files[f"{name}/series"], [*lines, *comments, *self.state.closing_comments])
        return self.stack.edited({**texts, f"{name}/series": listing}), names


def _essence(diff: Diff) -> Hashable:
    """What tells two diffs apart. Git may pair the same lines in another order than the tool that wrote the patch."""
    has_only_lines = all(file.hunks for file in diff.files)
    return tuple(sorted(diff.changed_lines, key=repr)) if has_only_lines else diff.fingerprint


def _run(replay: Replay, state: State, session: WaitingImport) -> ImportResult:
    run, result = _Run(replay, state), ImportResult([], [])
    resolved = waiting.resolutions(replay.objects, state)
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
            raise session.stop(run.base, state, position, fit)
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
