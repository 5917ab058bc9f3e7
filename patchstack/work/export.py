"""`export`: commits edited in a checkout go back into the stack."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from patchstack.errors import Conflict, PatchstackError
from patchstack.git.checkout import Checkout
from patchstack.git.merge import Merger
from patchstack.git.objects import Change, Commit
from patchstack.stack import diff, mail, store
from patchstack.stack.guards import check_series_name
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, file_name
from patchstack.upstream.sources import Choice
from patchstack.work import receipt
from patchstack.work.receipt import Line, Receipt
from patchstack.work.refresh import refresh
from patchstack.work.replay import Replay, replaying


@dataclass
class Result:
    version: str
    added: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


@dataclass
class _Found:
    """A commit of the checkout, and the patch that it is."""

    commit: Commit
    change: Change
    diff: bytes
    line: Line | None = None
    name: str = ""


def export(folder: Path | None, series: str | None = None) -> Result:
    """New commits join `series`, by default that of the commit before them."""
    folder = (folder or _default_checkout()).resolve()
    if not (made := receipt.read(folder)):
        raise PatchstackError(
            f"{folder} is not a checkout that patchstack made", "Make one: patchstack apply --dest DIR"
        )
    stack = (
        store.load(writable=True)
        if store.nearest() or made.stack == str(store.bundled())
        else store.load(Path(made.stack))
    )
    pin = stack.manifest.pin(made.version)
    result = Result(pin.version)
    with replaying(stack, Choice(made.source, made.git)) as replay:
        found = _commits(replay, Checkout(folder), made)
        _match(found, made.patches)
        if series:
            check_series_name(series)
        edited = _edited(replay, pin, made, found, series, result)
        if edited.files != stack.files:
            fresh = [path for path, data in edited.files.items() if data != stack.files.get(path)]
            edited = refresh(replay, edited, fresh)
            result.files = store.save(stack, edited)
    lines = []
    for one in found:
        patch = edited.by_name.get(one.name)
        edition = patch and patch.edition(pin)
        if one.line and (not edition or one.name not in result.edited):
            # Keep the old digest unless the file is the one that this commit came from.
            same = edition and _digest(stack.by_name.get(one.name), pin) == one.line.digest
            kept = receipt.line(one.name, edition, None) if edition and same else one.line
            lines.append(msgspec.structs.replace(kept, commit=one.commit.id))
        elif edition:
            lines.append(receipt.line(one.name, edition, one.commit.id))
    receipt.write(
        folder, msgspec.structs.replace(made, head=found[-1].commit.id if found else made.base, patches=lines)
    )
    return result


def _default_checkout() -> Path:
    here = Path.cwd()
    around = [folder for folder in (here, *here.parents) if (folder / receipt.FILE).exists()]
    found = around[:1] or [path.parents[1] for path in sorted(here.glob(f"build/*/{receipt.FILE}"))]
    if len(found) != 1:
        problem = f"there are several checkouts: {', '.join(map(str, found))}" if found else "there is no checkout here"
        raise PatchstackError(problem, "Name one: patchstack export --from DIR")
    return found[0]


def _commits(replay: Replay, checkout: Checkout, made: Receipt) -> list[_Found]:
    if operation := checkout.operation():
        raise PatchstackError(
            f"{checkout.folder} is in the middle of a git {operation}", f"Finish it there: git {operation} --continue"
        )
    if modified := checkout.modified():
        raise PatchstackError(
            f"{checkout.folder} has uncommitted changes, to {modified[0]} for one", "Commit or stash them first."
        )
    head = checkout.resolve("HEAD")
    if not head or not checkout.is_ancestor(made.base, head):
        raise PatchstackError(
            f"{checkout.folder} no longer stands on upstream's commit {made.base[:12]}",
            "Put the commits back on it with git rebase. To move the stack, run: patchstack rebase",
        )
    replay.objects.borrow(checkout)
    commits = replay.objects.log(f"{made.base}..{head}")
    for commit in commits:
        if len(commit.parents) != 1 or commit.meta.subject.startswith(("fixup! ", "squash! ", "amend! ")):
            raise PatchstackError(
                f"commit {commit.id[:12]} ({commit.meta.subject}) is a merge or waits to be squashed",
                f"In {checkout.folder}, run: git rebase -i --autosquash upstream",
            )
    ids = [commit.id for commit in commits]
    return [_Found(*row) for row in zip(commits, replay.objects.changes(ids), replay.objects.diffs(ids), strict=True)]


def _match(found: Sequence[_Found], lines: Sequence[Line]) -> None:
    """Pair commits with patches. An amended commit keeps at least its subject, or its author's date and its files."""
    keys: list[Callable[[Line], Hashable]] = [
        lambda line: line.commit,
        lambda line: (line.subject, line.date, *line.paths),
        lambda line: (line.subject, line.date),
        lambda line: (line.date, *line.paths),
        lambda line: line.subject,
        lambda line: line.date,
    ]
    seen = [
        Line(
            "",
            "",
            receipt.printable(one.commit.meta.subject),
            one.commit.meta.date,
            sorted(map(receipt.printable, one.change)),
            one.commit.id,
        )
        for one in found
    ]
    free = {line.name: line for line in lines}
    for key in keys:
        waiting: dict[Hashable, list[Line]] = {}
        for line in reversed(free.values()):
            waiting.setdefault(key(line), []).append(line)
        for one, facts in zip(found, seen, strict=True):
            if not one.line and waiting.get(key(facts)):
                one.line = free.pop(waiting[key(facts)].pop().name)
                one.name = one.line.name


def _digest(patch: Patch | None, pin: Pin) -> str | None:
    edition = patch and patch.edition(pin)
    return receipt.digest(edition.meta, edition.diff.fingerprint) if edition else None


def _both_changed(name: str) -> Conflict:
    return Conflict(
        f"{name} has changed both in the checkout and, since the checkout was made, in the stack",
        "Nothing was stored. Apply the stack to a new --dest, and cherry-pick your change there.",
    )


def _is_edited(replay: Replay, merger: Merger, pin: Pin, one: _Found) -> bool:
    assert one.line
    patch = replay.stack.by_name.get(one.name)
    if one.commit.id == one.line.commit:
        return False
    if patch and (edition := patch.edition(pin)) and _digest(patch, pin) == one.line.digest:
        with suppress(Conflict):
            merged = merger.merge(replay.pick(edition))
            return bool(merged.conflicts) or merged.change != one.change or edition.meta != one.commit.meta
        return True
    # The stack has moved on. That is fine as long as the commit was only carried along.
    if one.line.commit and (before := replay.objects.resolve(one.line.commit)):
        old = diff.parse(replay.objects.diffs([before])[0], one.name).fingerprint
        if (replay.objects.log("-1", before)[0].meta, old) == (
            one.commit.meta,
            diff.parse(one.diff, one.name).fingerprint,
        ):
            return False
    raise _both_changed(one.name)


def _edited(
    replay: Replay, pin: Pin, made: Receipt, found: Sequence[_Found], series: str | None, result: Result
) -> Stack:
    stack = replay.stack
    at_base = pin == stack.manifest.base_pin
    changes: dict[str, bytes | None] = {}
    taken = {patch.file for patch in stack.patches} | {path.partition("/")[2] for path in stack.files}
    merger = Merger(replay.objects, replay.objects.tree(made.base))
    neighbour = next((one.name.partition("/")[0] for one in found if one.line), None)
    for one in found:
        text = mail.render(one.commit.meta, one.diff)
        if not one.line:
            home = series or neighbour or next(reversed(stack.manifest.series), None)
            if not home:
                raise PatchstackError("the stack has no series for the new commits", "Name one: --series NAME")
            stack = stack.with_series(home)
            taken.add(file := file_name(one.commit.meta.subject.lower(), taken))
            one.name = f"{home}/{file}"
            changes[one.name] = text
            result.added.append(one.name)
        elif _is_edited(replay, merger, pin, one):
            patch = stack.by_name[one.name]
            changes[one.name if at_base and not patch.retired else f"{patch.series}/{pin.version}/{patch.file}"] = text
            result.edited.append(one.name)
        neighbour = one.name.partition("/")[0]
        merger.take(one.change)
    kept = {one.name for one in found}
    for line in made.patches:
        if line.name not in kept and (dropped := stack.by_name.get(line.name)):
            if _digest(dropped, pin) != line.digest:
                raise _both_changed(line.name)
            if not at_base:
                raise PatchstackError(
                    f"the checkout of {pin.version} lacks {line.name}, which other pins may need",
                    f"Drop it in a checkout of {stack.manifest.base}, or limit it there with an Applies-To: trailer.",
                )
            changes |= dict.fromkeys(edition.path for edition in dropped.editions)
            result.removed.append(line.name)
    for name in stack.manifest.series:
        changes |= _listing(stack, name, made, [one.name for one in found], result)
    return stack.edited(changes)


def _listing(stack: Stack, series: str, made: Receipt, names: Sequence[str], result: Result) -> dict[str, bytes]:
    """The series in the checkout's order. A patch that the checkout never had stays behind the one before it."""
    patches = stack.in_series(series)
    mine = [name for name in names if name.startswith(f"{series}/")]
    edited = set(result.edited)
    unstripped = {p.listed: p.listed for p in patches if p.name in edited and p.main.diff.strip != 1}
    if mine == [line.name for line in made.patches if line.name.startswith(f"{series}/")]:
        return stack.listing(series, [patch.listed for patch in patches], unstripped) if unstripped else {}
    added, removed = set(result.added), set(result.removed)
    following: dict[str, list[str]] = {"": []}
    for name in mine:
        if name in added or name in stack.by_name:
            following[name] = [name.partition("/")[2] if name in added else stack.by_name[name].listed]
    last = ""
    for patch in patches:
        if patch.name in following:
            last = patch.name
        elif patch.name not in removed:
            following[last].append(patch.listed)
    return stack.listing(series, [path for paths in following.values() for path in paths], unstripped)
