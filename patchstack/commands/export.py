"""`export`: commits edited in a checkout go back into the stack.

Only what was changed in the checkout is stored, so what has changed in the stack since `apply` is not undone.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from patchstack.engine import edits
from patchstack.engine.edits import Found
from patchstack.engine.landed import Classifier
from patchstack.engine.refresh import refresh
from patchstack.engine.replay import Replay, replaying
from patchstack.engine.spread import Spreader
from patchstack.errors import Conflict, PatchstackError
from patchstack.git.checkout import BRANCH, Checkout
from patchstack.progress import log
from patchstack.stack import diff, mail, store, upstreaming
from patchstack.stack.guards import check_series_name
from patchstack.stack.mail import Meta
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack, Variant, file_name, stack_name
from patchstack.state import receipt
from patchstack.state.receipt import Line, Receipt
from patchstack.upstream import pins
from patchstack.upstream.sources import Choice


@dataclass
class ExportResult:
    version: str
    added: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


class Unconfirmed(PatchstackError):
    """Something that is stored only once a person has answered `question` with yes."""

    question: str


class DoubtedMerge(Unconfirmed):
    """After `apply --mend`, git cherry-picks the remaining patches, and does not stop where patchstack has doubts."""

    question = "Store it as it is?"

    def __init__(self, one: Found, doubts: Sequence[str]) -> None:
        super().__init__(
            "; ".join([f"git merged {one.name} by itself, and may have done so wrongly", *doubts]),
            f"Nothing was stored. Check the commit {one.commit.id[:12]}, and amend it. If it is right, pass --yes.",
        )


class WouldDrop(Unconfirmed):
    """HEAD lacks patches that the checkout's own branch still holds, so dropping them may not be meant."""

    question = "Drop them from the stack?"

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        super().__init__(
            f"HEAD in {folder} lacks {', '.join(names)}, which its branch `{BRANCH}` holds",
            f"Nothing was stored. Go back with `git switch {BRANCH}` there. To drop what HEAD lacks, pass --yes.",
        )


def export(
    chosen: str,
    folder: Path | None,
    series: str | None = None,
    skipped_pins: Sequence[str] = (),
    confirms: Callable[[Unconfirmed], bool] = lambda _: False,
) -> ExportResult:
    """`chosen` is the user's --stack. New commits join `series`, by default that of the commit before them."""
    if series:
        check_series_name(series)
    folder = (folder or _default_checkout()).resolve()
    if not (made := receipt.read(folder)):
        raise PatchstackError(f"{folder} is not a checkout that patchstack made", "Make one: patchstack apply")
    with store.editing(_root(chosen, folder, made)) as stack, replaying(stack, Choice(made.source, made.git)) as replay:
        if not stack.manifest.find(made.version):
            raise PatchstackError(
                f"{folder} is a checkout of {made.version}, which is not one of the stack's pins",
                f"Pin it first: patchstack pin {made.base if '+git.' in made.version else made.version}",
            )
        found = edits.read(replay.objects, Checkout(folder), made)
        _check_order(stack, made, found)
        draft = _Draft(replay, made, series)
        edited, result = draft.take(found), draft.result
        held = edits.on_own_branch(replay.objects, Checkout(folder), made, result.removed)
        for unconfirmed in (*draft.doubted, *([WouldDrop(folder, held)] if held else [])):
            if not confirms(unconfirmed):
                raise unconfirmed
        spreader = Spreader(replay, draft.pin, [pins.select(stack, replay.sources, spec) for spec in skipped_pins])
        changed = {*result.edited, *result.added}
        edited = spreader.spread(edited, draft.classifier.merger.upstream, found, changed, result.removed)
        if fresh := {path for path in {*edited.files, *stack.files} if edited.files.get(path) != stack.files.get(path)}:
            edited = refresh(replay, edited, fresh)
            edited = edited.with_variants(draft.pin, draft.variants_for_new_commits(edited, found))
        result.files = store.save(stack, edited, "export")
        _name_pins_left_out(stack, edited, draft.pin, result.edited, spreader.pins)
        lines = [draft.line(edited, one) for one in found]
        head = found[-1].commit.id if found else made.base
        receipt.write(folder, msgspec.structs.replace(made, head=head, patches=lines))
    return draft.result


def _root(chosen: str, folder: Path, made: Receipt) -> Path:
    """The stack that the checkout came from: the nearest of that name, else the one that it names."""
    name = stack_name(Path(made.stack))
    root = store.nearest(name) or Path(made.stack)
    if chosen and stack_name(store.find(chosen)) != name:
        raise PatchstackError(f"{folder} is a checkout of the stack in {root}", "Leave out --stack.")
    return store.find(name, writable=True) if root == store.bundled(name) else root


def _check_order(stack: Stack, made: Receipt, found: Sequence[Found]) -> None:
    """Series apply one after the other, so a commit that was moved among another series' cannot be stored there."""
    rank = {name: at for at, name in enumerate(stack.manifest.series)}
    was = {line.name: at for at, line in enumerate(made.patches)}
    latest: dict[str, str] = {}  # of each series, the commit so far that used to come last
    for name in (one.name for one in found if one.name in stack.by_name):
        own = stack.by_name[name].series
        for series, other in latest.items():
            if rank[series] > rank[own] and was[other] > was[name]:
                raise PatchstackError(
                    f"{name} now comes after {other}, but the series {own} is applied before {series}",
                    f"Put it back with git rebase -i. To change its series: patchstack move {name} --after {other}",
                )
        latest[own] = max(name, latest.get(own, name), key=was.__getitem__)


def _name_pins_left_out(old: Stack, new: Stack, pin: Pin, edited: Sequence[str], reached: Sequence[Pin]) -> None:
    for name in edited:
        own, others = _variant(new, name, pin), [one for one in old.manifest.pins if one not in reached]
        if left := [one.version for one in others if _variant(new, name, one) not in (own, None)]:
            log.warning("%s is as it was for %s", name, ", ".join(left))


def _default_checkout() -> Path:
    here = Path.cwd()
    around = [folder for folder in (here, *here.parents) if (folder / receipt.FILE).exists()]
    found = around[:1] or [path.parents[1] for path in sorted(here.glob(f"build/*/{receipt.FILE}"))]
    if len(found) != 1:
        problem = f"there are several checkouts: {', '.join(map(str, found))}" if found else "there is no checkout here"
        raise PatchstackError(problem, "Name one: patchstack export --from DIR")
    return found[0]


def _variant(stack: Stack, name: str, pin: Pin) -> Variant | None:
    return stack.by_name[name].variant(pin) if name in stack.by_name else None


def _both_changed(name: str) -> Conflict:
    return Conflict(
        f"{name} has changed both in the checkout and, since the checkout was made, in the stack",
        "Nothing was stored. Apply the stack to a new --dest, and cherry-pick your change there.",
    )


class _Draft:
    """The changes to the stack's files that a checkout's commits call for."""

    def __init__(self, replay: Replay, made: Receipt, series: str | None) -> None:
        self.replay, self.made, self.series = replay, made, series
        self.stack = replay.stack
        self.pin = self.stack.manifest.pin(made.version)
        self.at_base = self.pin == self.stack.manifest.base_pin
        self.result = ExportResult(self.pin.version)
        self.changes: dict[str, bytes | None] = {}
        self.variants: dict[str, bytes] = {}  # the edited patches' texts for this pin
        self.taken = {patch.file for patch in self.stack.patches} | {p.partition("/")[2] for p in self.stack.files}
        self.classifier = Classifier(replay.objects, replay.objects.tree(made.base))
        self.stale: set[str] = set()
        self.doubted: list[DoubtedMerge] = []

    def take(self, found: Sequence[Found]) -> Stack:
        listed = {line.name for line in self.made.patches}
        # An export that was killed before it wrote the receipt has stored its new commits already.
        unlisted = {patch.main.meta: patch.name for patch in self.stack.patches if patch.name not in listed}
        neighbour = next((one.name for one in found if one.line), "")
        for one in found:
            if one.line:
                self._update(one, one.line)
            elif (name := unlisted.pop(one.commit.meta, "")) and self._same(one, name, one.commit.meta):
                one.name = name
            else:
                self._add(one, neighbour.partition("/")[0])
            neighbour = one.name
            self.classifier.take(one.change)
        kept = {one.name for one in found}
        for line in self.made.patches:
            if line.name not in kept and line.name in self.stack.by_name:
                self._remove(line)
        for series in self.stack.manifest.series:
            self.changes |= self._listing(series, [one.name for one in found])
        return self.stack.edited(self.changes).with_variants(self.pin, self.variants)

    def variants_for_new_commits(self, stored: Stack, found: Sequence[Found]) -> dict[str, bytes]:
        """A variant for each new commit of which the base has a part, so that this pin still gets all of it."""
        texts = {}
        for one in found if not self.at_base else ():
            if one.name in self.result.added:
                patch, lines = stored.by_name[one.name], diff.parse(one.diff, one.name).changed_lines
                if patch.main.diff.changed_lines != lines:
                    texts[one.name] = mail.render(one.commit.meta, one.diff)
        return texts

    def line(self, stored: Stack, one: Found) -> Line:
        """The new receipt's line. A commit that the stack has moved on from stays marked as older."""
        variant = _variant(stored, one.name, self.pin)
        digest = receipt.digest(variant) if variant and one.name not in self.stale else ""
        return receipt.line(one.name, digest, one.commit.meta, one.change, one.commit.id)

    def _moved_on(self, line: Line) -> bool:
        variant = _variant(self.stack, line.name, self.pin)
        return not variant or receipt.digest(variant) != line.digest

    def _same(self, one: Found, name: str, meta: Meta) -> bool:
        """Whether the stack's patch gives this very commit."""
        if (variant := _variant(self.stack, name, self.pin)) and variant.meta == meta:
            verdict = self.classifier.classify(self.replay.pick(variant))
            return verdict.state != "conflict" and verdict.change == one.change
        return False

    def _only_carried(self, one: Found, line: Line) -> bool:
        """Whether the commit is the receipt's, at most rebased."""
        objects = self.replay.objects
        if not (before := line.commit and objects.resolve(line.commit)):
            return False
        old, new = (diff.parse(text, one.name).fingerprint for text in (objects.diffs([before])[0], one.diff))
        return old == new and objects.show(before).meta == one.commit.meta

    def _update(self, one: Found, line: Line) -> None:
        meta, variant = one.commit.meta, _variant(self.stack, one.name, self.pin)
        if variant and upstreaming.tracking(meta) == line.tracking:
            meta = upstreaming.tracked_as(meta, variant.meta)  # `open-prs` and `status` may have written there since.
        if one.commit.id != line.commit and self._same(one, one.name, meta):
            return
        if self._moved_on(line):
            if not self._only_carried(one, line):
                raise _both_changed(one.name)
            self.stale.add(one.name)
        elif one.commit.id != line.commit:
            if variant and not line.commit:
                self._check_merge(one, variant)
            if variant and diff.parse(one.diff, one.name).fingerprint == variant.diff.fingerprint:
                meta = replace(meta, commit=variant.meta.commit)  # It is still the change that was imported.
            self.variants[one.name] = mail.render(meta, one.diff)
            self.result.edited.append(one.name)

    def _check_merge(self, one: Found, variant: Variant) -> None:
        """Note a commit that is just what git's cherry-pick makes of the patch, where patchstack makes another."""
        pick, merger = self.replay.pick(variant), self.classifier.merger
        verdict, merged = self.classifier.classify(pick), merger.merge(pick)
        with suppress(PatchstackError):  # Cherry-pick matches lines as this merge does, which an old git lacks.
            merged = merger.merge_trees(pick)
        differs = verdict.state == "conflict" or verdict.change != one.change
        if differs and not merged.conflicts and merged.change == one.change:
            self.doubted.append(DoubtedMerge(one, verdict.doubts))

    def _add(self, one: Found, neighbour: str) -> None:
        if not (series := self.series or neighbour or next(reversed(self.stack.manifest.series), None)):
            raise PatchstackError("the stack has no series for the new commits", "Name one: --series NAME")
        self.stack = self.stack.with_series(series)
        self.taken.add(file := file_name(one.commit.meta.subject.lower(), self.taken))
        one.name = f"{series}/{file}"
        self.changes[one.name] = mail.render(one.commit.meta, one.diff)
        self.result.added.append(one.name)

    def _remove(self, line: Line) -> None:
        if self._moved_on(line):
            raise _both_changed(line.name)
        if not self.at_base:
            raise PatchstackError(
                f"the checkout of {self.pin.version} lacks {line.name}, which other pins may need",
                f"Drop it in a checkout of {self.stack.manifest.base}, or limit it there with an Applies-To: trailer.",
            )
        self.changes |= dict.fromkeys(variant.path for variant in self.stack.by_name[line.name].variants)
        self.result.removed.append(line.name)

    def _listing(self, series: str, names: Sequence[str]) -> dict[str, bytes]:
        """The series in the checkout's order. A patch that the checkout never had stays behind the one before it."""
        stack, patches = self.stack, self.stack.in_series(series)
        mine = [name for name in names if name.startswith(f"{series}/")]
        if mine == [line.name for line in self.made.patches if line.name.startswith(f"{series}/")]:
            return {}
        following: dict[str, list[str]] = {"": []}
        for name in mine:
            if name in stack.by_name or name in self.changes:
                following[name] = [stack.by_name[name].listed if name in stack.by_name else name.partition("/")[2]]
        last, removed = "", set(self.result.removed)
        for patch in patches:
            if patch.name in following:
                last = patch.name
            elif patch.name not in removed:
                following[last].append(patch.listed)
        return stack.listing(series, [path for paths in following.values() for path in paths])
