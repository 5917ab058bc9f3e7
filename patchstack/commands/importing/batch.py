"""Incoming patches that go to one place: the end of a series, or where an earlier version of their pull request is."""

from collections.abc import Hashable, Sequence

from patchstack import limits
from patchstack.commands.importing.incoming import Incoming
from patchstack.commands.importing.placing import Fit, Placer
from patchstack.engine.carry import meant_for
from patchstack.engine.replay import Replay
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack import carried, diff, mail, ordering, series, upstreaming
from patchstack.stack.diff import Diff
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant, file_name, variant_path


def _essence(of: Diff) -> Hashable:
    """What tells two diffs apart. Git may pair the same lines in another order than the tool that wrote the patch."""
    return tuple(sorted(of.changed_lines, key=repr)) if all(file.hunks for file in of.files) else of.fingerprint


class Batch:
    """The patches go to the end of the series `name` or, if they replace some, where the first of those is."""

    def __init__(self, replay: Replay, name: str, replaced: Sequence[Patch]) -> None:
        self.replay, self.replaced = replay, replaced
        self.series = replaced[0].series if replaced else name
        self.stack, patches = replay.stack.with_series(self.series), replay.stack.patches
        order = self.stack.manifest.series
        self._before = [patch for patch in patches if order.index(patch.series) <= order.index(self.series)]
        self._before = patches[: patches.index(replaced[0])] if replaced else self._before
        self._placers: dict[str, Placer] = {}
        self.base = self._placer(self.stack.manifest.base_pin)
        there = [(one, patch) for patch in self._before if patch.series == self.series for one in patch.variants]
        self._same = {(one.meta, _essence(one.diff)): patch for one, patch in there}
        self._by_message = {one.meta: patch for one, patch in there}
        self._by_commit = {one.meta.commit: (one, patch) for one, patch in there if one.meta.commit}

    def _placer(self, pin: Pin) -> Placer:
        if pin.version not in self._placers:
            self._placers[pin.version] = Placer(self.replay, pin, self._before)
        return self._placers[pin.version]

    def copy_of(self, one: Incoming) -> Patch | None:
        return self._same.get((one.mail.meta, _essence(one.mail.diff)))

    def holder_of(self, one: Incoming, fit: Fit) -> Patch | None:
        """The stack's patch that stands for this one already. Its diff is git's, and may hold a person's resolution."""
        if (fit.held or fit.problem) and one.mail.meta.commit in self._by_commit:
            variant, patch = self._by_commit[one.mail.meta.commit]
            # A file's first line names that commit even after somebody has added to it.
            added = {line for line in one.mail.diff.changed_lines if line[1].startswith(b"+")}
            if fit.held or one.from_git or added.issubset(variant.diff.changed_lines):
                return patch
        if fit.twins:
            self._check_serves_every_pin(one, fit.twins[0])
        return self._by_message.get(one.mail.meta) or next(iter(fit.twins), None) if fit.held else None

    def _check_serves_every_pin(self, one: Incoming, twin: Patch) -> None:
        wanted = Variant(one.where, self.base.pin, one.mail.meta, one.mail.diff)
        pins = (pin for pin in self.stack.manifest.pins if wanted.applies_to(pin))
        if left_out := [pin.version for pin in pins if not meant_for(twin, pin)]:
            raise PatchstackError(
                f"{twin.name} has lines of {one.where} already, but not for {', '.join(left_out)}",
                "Nothing was imported. Take that patch's Applies-To: out, or give this one the same.",
            )

    def place_on_older_pin(self, one: Incoming) -> bool:
        """A backport that the base holds goes to the newest pin that lacks it."""
        for pin in (pin for pin in reversed(self.stack.manifest.pins) if pin.order < self.base.pin.order):
            if (fit := self._placer(pin).fit(one)).problem:
                log.warning("warning: %s lacks this too, but does not get it: %s", pin.version, fit.problem)
                return False
            if not fit.held:
                self._placer(pin).take(one, fit.change)
                return True
        return False

    def _text(self, one: Incoming, text: bytes, was: Patch | None) -> bytes:
        """The stored form. What the keeper had decided for the patch that this one replaces stays so."""
        trailers = (
            [line for line in upstreaming.decisions(was.main.meta) if line not in one.mail.meta.message] if was else []
        )
        if one.pull and one.head:
            trailers.append(carried.trailer(one.pull, one.head, diff.parse(text, one.where)))
        stored = mail.render(upstreaming.with_trailers(one.mail.meta, trailers), text)
        if len(stored) > limits.PATCH_BYTES:
            raise PatchstackError(
                f"{one.where} passes the limit for a patch, {limits.PATCH_BYTES // limits.MIB} MiB",
                "Nothing was imported. Keep large files out of the stack.",
            )
        return stored

    def grown(self, patches: Sequence[Incoming], closing_comments: Sequence[str]) -> tuple[Stack, list[str]]:
        """The stack with those of the patches that were placed, and their names."""
        placed: dict[Incoming, tuple[Pin | None, bytes]] = {}
        for placer in self._placers.values():
            diffs = self.replay.objects.diffs(placer.commits()) if placer.placed else []
            home = None if placer is self.base else placer.pin
            placed |= {one: (home, text) for one, text in zip(placer.placed, diffs, strict=True)}
        earlier = {patch.main.meta.subject: patch for patch in self.replaced if patch.series == self.series}
        taken = {path.rpartition("/")[2] for path in self.stack.files if path.startswith(f"{self.series}/")}
        texts, names, lines, successors = {}, [], [], {}
        for one in patches:
            lines += one.above  # Those of a patch that is passed over may be the whole series' heading.
            if one in placed:
                was, (home, text) = earlier.pop(one.mail.meta.subject, None), placed[one]
                taken.add(file := was.file if was else file_name(one.name, taken))
                path = variant_path(self.series, file, home)
                texts[path] = self._text(one, text, was or next(iter(self.replaced), None))
                names.append(f"{self.series}/{file}")
                lines.append(path.partition("/")[2] + one.beside)
                successors[was] = names[-1]
        listing = f"{self.series}/series"
        if not self.replaced:
            extended = series.extended(self.stack.files[listing], [*lines, *closing_comments])
            return self.stack.edited({**texts, listing: extended}), names
        last = names[-1] if names else ""
        stack = ordering.without(self.stack, {patch: successors.get(patch, last) for patch in self.replaced})
        position = sum(patch.series == self.series for patch in self._before)
        return stack.edited({**texts, listing: series.inserted(stack.files[listing], position, lines)}), names
