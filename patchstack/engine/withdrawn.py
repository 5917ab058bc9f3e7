"""Taking something out of a patch must not take it out of a release that has it by itself.

                          checkout's pin     a pin that has X
under the patch           -                  X
with the patch as it was  X, Y               X, Y
after X is withdrawn      Y                  X, Y
"""

from collections import Counter

from patchstack.engine.landed import Classifier
from patchstack.git.blobs import is_file
from patchstack.git.edits import Edit, between, with_edits
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, Entry, Tree


def _only_undoes(edit: Edit, made: list[Edit]) -> bool:
    """Whether the edit removes no line but what the others add, and adds no line but what they remove."""
    added = Counter(line for one in made for line in one.added)
    removed = Counter(line for one in made for line in one.removed)
    return Counter(edit.removed) <= added and Counter(edit.added) <= removed


def without_undoing_upstream(edit: Pick, before: Tree, pin: Classifier) -> Pick:
    """An edit of a patch, without the withdrawals of what `pin` has even under that patch.

    `before` has the files under the patch in the checkout where the edit was made.
    """
    objects = pin.objects
    # A line that the checkout has under the patch is not the patch's, though the patch may add its like elsewhere.
    only_on_pin = pin.lacking(edit) - Classifier(objects, before).lacking(edit)
    change: Change = {}
    for path, (old, new) in edit.change.items():
        under = before.get(path)
        if new == under and old == pin.merger.tree.get(path):
            continue
        if old and new and is_file(old) and is_file(new) and (not under or is_file(under)):
            made = between(objects, under.blob if under else objects.write(b""), old.blob)
            edits = between(objects, old.blob, new.blob)
            kept = [one for one in edits if (path, one.start) not in only_on_pin or not _only_undoes(one, made)]
            if kept != edits:
                new = Entry(new.mode, with_edits(objects, old.blob, kept))
        if old != new:
            change[path] = (old, new)
    return Pick(change, edit.origin)
