"""What to push so that a branch in the fork holds its patches as they are now, and everyone else's commits still."""

from dataclasses import dataclass, replace

from patchstack.git.branches import Tip
from patchstack.git.merge import Merger, Pick
from patchstack.git.objects import Objects, difference
from patchstack.pulls.parts import Branch
from patchstack.pulls.split import Split, commit_branch
from patchstack.stack import upstreaming


@dataclass(frozen=True)
class Push:
    """From `old` to `new`, which is None where others' commits are in the way."""

    old: Tip
    new: Tip | None

    @property
    def needed(self) -> bool:
        return self.new is not None and self.new != self.old


def plan(made: Split, branch: Branch, tip: Tip, floor: str | None) -> Push:
    """A branch is left where it is while upstream moves on, until it lacks `floor`: the stack has been rebased."""
    objects, wanted = made.objects, made.heads[branch]
    if tip.head in (None, wanted):
        return Push(tip, Tip(wanted, wanted))
    base = tip.mark and objects.merge_base(tip.mark, made.onto)
    again = base and _made_on(made, branch, base)
    if not tip.foreign:
        current = base and again == tip.head and (not floor or objects.is_ancestor(floor, base))
        return Push(tip, tip if current else Tip(wanted, wanted))
    if not (tip.head and tip.mark and again):
        return Push(tip, None)
    before = objects.tree(tip.mark)
    # A helper that upstream has taken since stays: the branch still stands on a commit that lacks it.
    helpers = {path for p in made.layout.landed if upstreaming.is_test_helper(p) for path in p.main.diff.paths}
    edits = {
        path: (old, new)
        for path, (old, new) in difference(before, objects.tree(again)).items()
        if path not in helpers and (new or path not in made.layout.onto)  # It may have taken only some of the files.
    }
    if not edits:
        return Push(tip, tip)
    head = _follow_up(objects, branch, tip.head, Pick(edits, before))
    return Push(tip, Tip(head, again) if head else None)


def _made_on(made: Split, branch: Branch, base: str) -> str | None:
    """The branch as it would be on an earlier commit of upstream, unless it conflicts there."""
    if base == made.onto:
        return made.heads[branch]
    merger, changes = Merger(made.objects, made.objects.tree(base)), []
    for change in branch.changes:
        merged = merger.merge(Pick(change, made.layout.onto))
        if merged.conflicts:
            return None
        merger.take(merged.change)
        changes.append(merged.change)
    return commit_branch(made.objects, base, branch, changes)[-1]


def _follow_up(objects: Objects, branch: Branch, head: str, edits: Pick) -> str | None:
    """`head` with one more commit, which holds how the patches have changed. None if that conflicts."""
    merged = Merger(objects, objects.tree(head)).merge(edits)
    if merged.conflicts:
        return None
    if not merged.change:
        return head
    meta = upstreaming.public(branch.own[0].variant.meta)
    date = objects.commit_date(head)
    return objects.commit(head, [(replace(meta, message=f"Revise: {meta.subject}\n", date=date), merged.change)])[0]
