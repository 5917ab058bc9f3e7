"""Carrying an edit of a patch, or a squash of several, from the checkout's pin to the variants for other pins.

                      checkout's pin       another pin
    as it was         A, B                 A', B'          the variants
    as it is now      A + B + edit         A' + B' + edit

The edit is whatever the new commit has beyond the patches that went into it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from patchstack.engine.edits import Found
from patchstack.engine.landed import Classifier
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


def _cannot_reach(name: str, pin: Pin, why: str) -> Conflict:
    return Conflict(
        f"the change to {name} cannot reach {pin.version}: {why}; nothing was stored",
        f"Make it for that pin too, in a checkout from `patchstack apply --upstream {pin.version} --dest DIR`, and"
        f" export that.\nThen export this checkout with: --skip-pin {pin.version}",
    )


class Spreader:
    """`old` replays the stack as it was, and `pin` is the checkout's."""

    def __init__(self, old: Replay, pin: Pin, skipped: Collection[Pin]) -> None:
        self.old, self.objects, self.pin = old, old.objects, pin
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
        if not gone and not any(self._home(patch, pin) for patch in edited for pin in self.pins):
            return new
        rewritten, tree = {}, dict(upstream)
        for one in found:
            # A commit that the receipt lacks resolves a conflict on this pin, which says nothing about the others.
            if one.name in changed and (not one.line or one.line.commit):
                rewritten[one.name] = self._rewritten(one, tree, upstream, gone)
                gone = [patch for patch in gone if patch not in rewritten[one.name].parts]
            advance(tree, one.change)
        for pin in self.pins:
            for name, commit in rewritten.items():
                lost = [part for part in commit.parts if part.name != name and part.variant(pin)]
                if lost and not new.by_name[name].variant(pin):
                    raise _cannot_reach(name, pin, f"it has taken in {lost[0].name}, but is not meant for that pin")
            if due := {name: one for name, one in rewritten.items() if any(self._home(p, pin) for p in one.parts)}:
                new = new.edited(self._variants(new, pin, due))
        return new

    def _home(self, patch: Patch, pin: Pin) -> Variant | None:
        """The patch's variant that is written against `pin`, if it serves that pin."""
        return variant if (variant := patch.variant(pin)) and variant.base == pin else None

    def _rewritten(self, one: Found, before: Tree, upstream: Tree, gone: Collection[Patch]) -> _Rewritten:
        after = advance(dict(before), one.change)
        was, now = Classifier(self.objects, before), Classifier(self.objects, after)
        parts, known = [], True
        for patch in self.old.stack.patches:
            if (patch.name == one.name or patch in gone) and (variant := patch.variant(self.pin)):
                pick = self.old.pick(variant)
                verdict = was.classify(pick)
                # A patch that was dropped would still apply. One that was squashed would not.
                if patch.name == one.name or (verdict.change and now.classify(pick).state != verdict.state):
                    parts.append(patch)
                    known &= verdict.state != "conflict"
                    was.take(verdict.change)
        return _Rewritten(one, parts, Pick(difference(was.merger.tree, after), upstream) if known else None)

    def _variants(self, new: Stack, pin: Pin, due: dict[str, _Rewritten]) -> dict[str, bytes]:
        list(self.old.walk(pin))  # This leaves the blobs that the unedited files name.
        replay, classifier = Replay(new, self.old.sources), Classifier(self.objects, self.old.sources.base(pin).tree)
        texts = {}
        for patch in new.patches:
            if not (variant := patch.variant(pin)):
                continue
            if patch.name not in due:
                classifier.take(classifier.classify(replay.pick(variant)).change)
                continue
            change = self._change(classifier, due[patch.name], pin)
            own = self._home(self.old.stack.by_name[patch.name], pin) if patch.name in self.old.stack.by_name else None
            meta = self._meta(due[patch.name].found, own) if own else due[patch.name].found.commit.meta
            path = own.path if own else f"{patch.series}/{pin.version}/{patch.file}"
            if not own or change != self.old.pick(own).change:
                (texts[path],) = render(self.objects, [(replace(meta, commit=""), change)])
            elif meta != own.meta:
                texts[path] = mail.render(meta, own.diff.text)
        return texts

    def _change(self, classifier: Classifier, commit: _Rewritten, pin: Pin) -> Change:
        """Take the commit's parts and its edit, and return what they changed together."""
        name, before = commit.found.name, dict(classifier.merger.tree)
        if not commit.edit:
            raise _cannot_reach(name, pin, "it cannot be told apart from the changes to the patches before it")
        variants = [variant for part in commit.parts if (variant := part.variant(pin))]
        for pick in (*self.old.picks(variants), commit.edit):
            verdict = classifier.classify(pick)
            if verdict.state == "conflict":
                raise _cannot_reach(name, pin, f"its variant conflicts in {', '.join(map(str, verdict.conflicts))}")
            classifier.take(verdict.change)
        return difference(before, classifier.merger.tree)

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
