"""Carrying an edit of a patch, or a squash of several, from the checkout's pin to the variants for other pins.

                      checkout's pin       another pin
    as it was         A, B                 A', B'          the variants
    as it is now      A + B + edit         A' + B' + edit

The edit is whatever the new commit has beyond the patches that went into it. A variant also serves the pins before its
own, which may lack lines that its own has. So each pin is worked out, and gets a variant if it needs one.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from patchstack.engine import withdrawn
from patchstack.engine.edits import Found
from patchstack.engine.landed import Classifier, Verdict
from patchstack.engine.refresh import render
from patchstack.engine.replay import Replay
from patchstack.errors import Conflict
from patchstack.git import blobs
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, Tree, advance, difference
from patchstack.progress import log
from patchstack.stack import mail
from patchstack.stack.mail import Meta
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack, Variant


@dataclass(frozen=True)
class _Rewritten:
    """A commit that stands for `parts`: its own patch and those squashed into it. `edit` is None if it is unknown."""

    found: Found
    parts: list[Patch]
    edit: Pick | None
    before: Tree  # the checkout's files under the commit

    @property
    def is_resolution(self) -> bool:
        """Whether it resolves a conflict on the checkout's pin, which says nothing about pins without that conflict."""
        return bool(self.found.line and not self.found.line.commit)


def _cannot_reach(name: str, pin: Pin, why: str) -> Conflict:
    return Conflict(
        f"the change to {name} cannot reach {pin.version}: {why}; nothing was stored",
        f"Make it for that pin too, in a checkout from `patchstack apply --upstream {pin.version} --mend --dest DIR`,"
        f" and export that.\nThen export this checkout with: --skip-pin {pin.version}",
    )


def _was_squashed(pick: Pick, before: Verdict, was: Classifier, now: Classifier) -> bool:
    """Whether a patch that is gone went into the commit that leads from `was` to `now`.

    One that was dropped would still apply, or conflict with a commit that only changes the lines beside its own.
    """
    if (state := now.classify(pick).state) == "conflict" and (lacked := was.lacking(pick)):
        return not lacked <= now.lacking(pick)
    if before.state == "conflict":
        return state in ("landed", "partial")
    return bool(before.change) and state != before.state


def _in_turn(start: Classifier, picks: Sequence[Pick]) -> Verdict:
    """What the picks change together in the classifier's tree, or the first conflict."""
    trial = Classifier(start.objects, start.merger.tree)
    for pick in picks:
        verdict = trial.classify(pick)
        if verdict.state == "conflict":
            return verdict
        trial.take(verdict.change)
    return Verdict("clean", difference(start.merger.tree, trial.merger.tree))


class Spreader:
    """`old` replays the stack as it was, and `pin` is the checkout's."""

    def __init__(self, old: Replay, pin: Pin, skipped: Collection[Pin]) -> None:
        self.old, self.objects, self.pin = old, old.objects, pin
        self.skipped = skipped
        manifest = old.stack.manifest
        base, others = manifest.base_pin, [one for one in reversed(manifest.pins) if one != pin and one not in skipped]
        # An edit on another pin than the base is meant for that pin and the older ones, on its side of the base.
        older = [one for one in others if one.order < pin.order and not one.order <= base.order < pin.order]
        self.pins = others if pin == base else older

    def spread(
        self, new: Stack, upstream: Tree, found: Sequence[Found], changed: Collection[str], removed: Collection[str]
    ) -> Stack:
        """`new`, in which the variants follow the commits of these `changed` patches. `upstream` is under `found`."""
        gone = [self.old.stack.by_name[name] for name in removed]
        edited = (self.old.stack.by_name[name] for name in changed if name in self.old.stack.by_name)
        if not gone and not any(self._differs(patch, pin) for patch in edited for pin in self.pins):
            return new
        rewritten, tree = {}, dict(upstream)
        for one in found:
            if one.name in changed:
                rewritten[one.name] = self._rewritten(one, tree, upstream, gone)
                gone = [patch for patch in gone if patch not in rewritten[one.name].parts]
            advance(tree, one.change)
        for pin in self.pins:
            due = {}
            for name, commit in rewritten.items():
                variant = new.by_name[name].variant(pin)
                if not variant and (lost := [p for p in commit.parts if p.name != name and p.variant(pin)]):
                    raise _cannot_reach(name, pin, f"it has taken in {lost[0].name}, but is not meant for that pin")
                if variant and variant.base not in self.skipped and any(self._differs(p, pin) for p in commit.parts):
                    due[name] = commit
            if due:
                new = new.with_variants(pin, self._variants(new, pin, due))
        return new

    def _differs(self, patch: Patch, pin: Pin) -> bool:
        """Whether the pin had more, or other, of the patch than the checkout's commit shows."""
        variant = patch.variant(pin)
        return variant is not None and variant.base != self.pin

    def _rewritten(self, one: Found, before: Tree, upstream: Tree, gone: Collection[Patch]) -> _Rewritten:
        after = advance(dict(before), one.change)
        was, now = Classifier(self.objects, before), Classifier(self.objects, after)
        parts, known = [], True
        for patch in self.old.stack.patches:
            if (patch.name == one.name or patch in gone) and (variant := patch.variant(self.pin)):
                pick = self.old.pick(variant)
                verdict = was.classify(pick)
                if patch.name == one.name or _was_squashed(pick, verdict, was, now):
                    parts.append(patch)
                    known &= verdict.state != "conflict"
                    was.take(verdict.change)
        edit = Pick(difference(was.merger.tree, after), upstream) if known else None
        commit = _Rewritten(one, parts, edit, dict(before))
        return replace(commit, edit=Pick({}, upstream)) if commit.is_resolution else commit

    def _variants(self, new: Stack, pin: Pin, due: dict[str, _Rewritten]) -> dict[str, bytes]:
        self.old.walk(pin)  # This leaves the blobs that the unedited files name.
        replay, classifier = Replay(new, self.old.sources), Classifier(self.objects, self.old.sources.base(pin).tree)
        texts: dict[str, bytes] = {}
        for patch in new.patches:
            if not (variant := patch.variant(pin)):
                continue
            verdict = classifier.classify(replay.pick(variant))
            change = verdict.change
            if commit := due.get(patch.name):
                wanted = self._wanted(classifier, commit, pin)
                if wanted.state != "conflict":
                    change = wanted.change
                    if variant.base == pin or verdict.state == "conflict" or change != verdict.change:
                        texts |= self._file(patch, pin, commit, change)
                elif not self._may_wait(classifier, commit, pin, variant, verdict):
                    raise _cannot_reach(patch.name, pin, f"it {wanted.problem()}")
            classifier.take(change)
        return texts

    def _wanted(self, classifier: Classifier, commit: _Rewritten, pin: Pin) -> Verdict:
        """What the commit's parts and its edit change together on the pin, or why that cannot be worked out."""
        if not commit.edit:
            return Verdict("conflict", doubts=["it cannot be told apart from the changes to the patches before it"])
        variants = [variant for part in commit.parts if (variant := part.variant(pin))]
        edit = withdrawn.without_undoing_upstream(commit.edit, commit.before, classifier)
        wanted = _in_turn(classifier, [*self.old.picks(variants), edit])
        if wanted.state == "conflict" and commit.is_resolution and self._had_the_same(commit, pin):
            # The pin has the conflict too, so the resolution may serve it, with the hunks that it had no need of.
            return _in_turn(classifier, [*self._held_under(commit), Pick(commit.found.change, commit.before)])
        return wanted

    def _had_the_same(self, commit: _Rewritten, pin: Pin) -> bool:
        """Whether the pin was served by the same variants of the commit's parts as the checkout's pin."""
        return all(part.variant(pin) is part.variant(self.pin) for part in commit.parts)

    def _held_under(self, commit: _Rewritten) -> list[Pick]:
        """What the checkout's pin has of the commit's parts by itself, and the commit therefore does not show."""
        under = Classifier(self.objects, commit.before)
        return [under.part_held(self.old.pick(one)) for part in commit.parts if (one := part.variant(self.pin))]

    def _may_wait(
        self, classifier: Classifier, commit: _Rewritten, pin: Pin, serving: Variant, stored: Verdict
    ) -> bool:
        """Whether a conflict can be left to `apply --mend`: the variant that now serves the pin must lack nothing."""
        if serving.base != self.pin:  # A resolution leaves another pin's variant as it is. An edit must reach it.
            old = [variant for part in commit.parts if (variant := part.variant(pin))]
            return commit.is_resolution and all(variant.base == serving.base for variant in old)
        lacks_nothing = self._had_the_same(commit, pin) and _in_turn(classifier, self._held_under(commit)) == Verdict(
            "clean"
        )
        return lacks_nothing and (commit.is_resolution or stored.state == "conflict")

    def _file(self, patch: Patch, pin: Pin, commit: _Rewritten, change: Change) -> dict[str, bytes]:
        """The pin's own variant. One that makes this change already keeps its diff."""
        was = self.old.stack.by_name.get(patch.name)
        own = was.variant(pin) if was else None
        meta = self._meta(commit.found, own) if own else commit.found.commit.meta
        if not own or own.base != pin or change != self.old.pick(own).change:
            return {patch.name: render(self.objects, [(replace(meta, commit=""), change)])[0]}
        return {} if meta == own.meta else {patch.name: mail.render(meta, own.diff.text)}

    def _meta(self, one: Found, variant: Variant) -> Meta:
        """The variant's message and author, with the changes that the commit's have had."""
        edited = self.old.stack.by_name[one.name].variant(self.pin)
        assert edited
        was, own, now = edited.meta, variant.meta, one.commit.meta
        messages = (self.objects.write(meta.message.encode(errors="surrogateescape")) for meta in (was, own, now))
        if not (merged := blobs.merge(self.objects, *messages)):
            log.warning("warning: %s keeps its own message, which differs where you changed it", variant.path)
        message = self.objects.read(merged).decode(errors="surrogateescape") if merged else own.message
        author = own if (was.name, was.email, was.date) == (now.name, now.email, now.date) else now
        return replace(own, message=message, name=author.name, email=author.email, date=author.date)
