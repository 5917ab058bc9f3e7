"""`open-prs`: a plan of what to push, open and update, and carrying it out.

Nothing but GitHub and the fork is needed to know where the last run stopped, so any run can be cut off.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from patchstack.engine.replay import Replay
from patchstack.errors import PatchstackError
from patchstack.forge import access, body
from patchstack.forge.body import Wording
from patchstack.forge.model import Pull, outcome
from patchstack.git.branches import Tip
from patchstack.progress import log
from patchstack.pulls import overlap, proposal, pulls, pushing, split
from patchstack.pulls.fork import Fork
from patchstack.pulls.overlap import Overlap
from patchstack.pulls.parts import PREFIX, Branch, By, Part
from patchstack.pulls.pushing import Push
from patchstack.pulls.split import Split
from patchstack.stack import store, upstreaming
from patchstack.stack.model import Patch, Stack
from patchstack.stack.upstreaming import Link
from patchstack.upstream.sources import Sources, at_hand

Action = Literal["open", "update", "unchanged", "queued", "waiting", "blocked", "tracked", "merged", "closed", "empty"]
_QUEUED = "waits for room under --max-open"
_LEFT: dict[str, tuple[Action, str]] = {
    "open": ("tracked", "a pull request from elsewhere holds it"),
    "merged": ("merged", "merged, but upstream does not hold all of it now"),
    "closed": ("closed", "closed, and left alone"),
}


@dataclass
class Step:
    branch: Branch
    action: Action
    wording: Wording
    link: Link | None = None
    note: str = ""
    pull: Pull | None = None
    push: Push | None = None
    overlaps: list[Overlap] = field(default_factory=list)

    @property
    def head(self) -> str:
        """The branch in the fork. A pull request stays on the one that it was opened from."""
        return self.pull.head.ref if self.pull else self.branch.name


@dataclass
class PullPlan:
    """Without a `fork`, it rests on the patches' trailers alone. `chosen` is None where all patches are sent."""

    stack: Stack
    made: Split
    fork: Fork | None
    chosen: Collection[Patch] | None = None
    steps: list[Step] = field(default_factory=list)

    @property
    def todo(self) -> list[Step]:
        return [step for step in self.steps if step.action in ("open", "update")]


@contextmanager
def planning(
    stack: Stack,
    fork_name: str | None,
    by: By,
    max_open: int,
    git: str | None,
    dry_run: bool,
    chosen: Collection[Patch] | None = None,
) -> Iterator[PullPlan]:
    fork_name = None if fork_name is None else access.repository_name(fork_name)
    with at_hand(stack, git) as sources:
        try:
            fork = Fork(sources.objects, stack.manifest.upstream.git, fork_name)
        except PatchstackError as error:
            if not dry_run:
                raise
            log.warning("note: %s, so this plan knows only the pull requests that are recorded", error.problem)
            fork = None
        onto = _onto(stack, sources, dry_run and not fork and not git)
        plan = PullPlan(stack, split.make(Replay(stack, sources), onto, by, chosen=chosen), fork, chosen)
        if fork:
            _plan_on_github(plan, fork, by, max_open)
        else:
            _plan_from_trailers(plan, by, max_open)
        yield plan


def _onto(stack: Stack, sources: Sources, pin_will_do: bool) -> str:
    try:
        return sources.mirror.resolve(stack.manifest.upstream.branch)
    except PatchstackError as error:
        if not pin_will_do:
            raise
        log.warning("note: %s\nSo these are the branches for %s.", error.problem, stack.manifest.base)
        return sources.base(stack.manifest.base_pin).commit


def _next(branch: Branch, wording: Wording, room: int) -> Step:
    if not branch.files:
        return Step(branch, "empty", wording, note="it changes no file")
    if room <= 0:
        return Step(branch, "queued", wording, note=_QUEUED)
    return Step(branch, "open", wording)


def _plan_from_trailers(plan: PullPlan, by: By, max_open: int) -> None:
    recorded = {patch: upstreaming.links(patch) for patch in plan.stack.own}
    ours = (link for patch, links in recorded.items() if upstreaming.is_submitted(patch) for link in links)
    room = max_open - len({link.number for link in ours if link.state in ("open", None)})
    for branch in plan.made.heads:
        wording = body.first(proposal.propose(plan.stack, branch, by))
        if links := [link for patch in branch.own_patches for link in recorded[patch]]:
            links.sort(key=lambda link: link.state in ("open", None))
            step = Step(branch, _LEFT[links[-1].state or "open"][0], wording, links[-1], "as recorded")
        else:
            step = _next(branch, wording, room)
        room -= step.action == "open"
        plan.steps.append(step)


def _plan_on_github(plan: PullPlan, fork: Fork, by: By, max_open: int) -> None:
    made, finder = plan.made, fork.finder
    log.info("reading the pull requests of %s", fork.upstream)
    room, tips = max_open - len(finder.open), fork.tips()
    base = made.objects.resolve(plan.stack.manifest.base_pin.commit or "")
    floor = base if base and made.objects.is_ancestor(base, made.onto) else None
    names = {branch.name for branch in made.heads}
    taken: set[str] = set()
    for branch in made.heads:
        proposed = proposal.propose(plan.stack, branch, by)
        found = finder.from_branch(branch.name)[:]
        if not any(pull.state == "open" for pull in found):
            for part in branch.own:
                found += finder.holding(plan.stack, part.patch, part.change)
        step = _existing(branch, proposed, fork, found, (names | taken) - {branch.name})
        step = step or _next(branch, body.first(proposed), room=1)
        if step.pull and (why := _why_not_update(plan, fork, step.pull, branch)):
            step.action, step.note = "waiting", why
        taken.add(step.head)
        plan.steps.append(step)
    overlaps = overlap.find(made, fork, [step.branch for step in plan.steps if step.action == "open" and room > 0])
    for step in plan.steps:
        step.overlaps = overlaps.get(step.branch, [])
        if same := next((other for other in step.overlaps if other.same_change), None):
            step.action, step.note = "tracked", "a pull request from elsewhere makes the same change"
            step.link = Link(same.number, fork.upstream, same.url, "open")
        elif step.action == "open" and room <= 0:
            step.action, step.note = "queued", _QUEUED
        elif step.action in ("open", "unchanged"):
            _add_push(step, pushing.plan(made, step.branch, tips.get(step.head, Tip()), floor))
        room -= step.action == "open"
    used = {step.link.number for step in plan.steps if step.link}
    for pull in finder.open if plan.chosen is None else []:
        if pull.number not in used:
            log.warning("note: %s is open, but no branch of the stack is for it now; it is left alone", pull.html_url)


def _why_not_update(plan: PullPlan, fork: Fork, pull: Pull, branch: Branch) -> str:
    """An update must not take out a patch that is only held up, nor bring in one that is offered elsewhere."""
    offered = note.keys if (note := body.note_of(pull)) else []
    held_up = {held.patch for held in plan.made.layout.in_state("conflict", "waiting")}
    for patch in plan.stack.patches:
        left_out = patch.name in held_up or (plan.chosen is not None and patch not in plan.chosen)
        still_open = patch not in plan.made.layout.landed and patch not in branch.patches
        if left_out and still_open and any(key.startswith(proposal.patch_key(patch)) for key in offered):
            return f"it also holds {patch.name}, which is not sent now"
    for part in branch.own:
        if not set(proposal.keys(part.patch, part.change)) & set(offered):
            for other in fork.finder.holding(plan.stack, part.patch, part.change):
                if other.state == "open" and other.html_url != pull.html_url:
                    return f"{part.patch.name} would join it, but is offered in {other.html_url}"
    return ""


def _existing(
    branch: Branch, proposed: body.Proposal, fork: Fork, found: Sequence[Pull], claimed: set[str]
) -> Step | None:
    """The step for a branch that one of these pull requests stands for. Those from `claimed` branches are others'."""
    for pull in sorted(found, key=lambda pull: (pull.state != "open", not fork.finder.is_ours(pull))):
        note, link, ours = body.note_of(pull), pulls.link_to(pull), fork.finder.is_ours(pull)
        if pull.state == "open" and ours:
            if note and note.by != proposed.by:
                return Step(branch, "tracked", body.first(proposed), link, f"opened with --by {note.by}")
            if pull.head.ref not in claimed:
                return Step(branch, "unchanged", body.revised(pull, proposed), link, pull=pull)
        # Someone else's attempt that came to nothing is no reason to hold ours back.
        elif outcome(pull) != "closed" or note or pull.head.ref.startswith(PREFIX):
            action, why = _LEFT[outcome(pull)]
            if lacking := [part.patch.name for part in branch.own if not _holds(pull, part)]:
                why += f"; it lacks {', '.join(lacking)}, to be sent apart after `patchstack status --record`"
            return Step(branch, action, body.first(proposed), link, why)
    return None


def _holds(pull: Pull, part: Part) -> bool:
    if note := body.note_of(pull):
        return not set(note.keys).isdisjoint(proposal.keys(part.patch, part.change))
    return pull.head.ref.startswith(PREFIX) or pull.number in {link.number for link in upstreaming.links(part.patch)}


def _add_push(step: Step, push: Push) -> None:
    step.push = push
    notes = []
    if push.new is None:
        step.action = "blocked"
        notes.append(f"someone else's commits on {step.head} are in the way: take their change into the patch")
    elif push.new.foreign:
        notes.append("someone else's commits stay on the branch")
    if step.wording.kept:
        notes.append("its text was edited on GitHub, so it is not rewritten")
    reworded = step.pull and (step.pull.title, step.pull.body or "") != (step.wording.title, step.wording.body)
    if step.action == "unchanged" and (push.needed or reworded):
        step.action = "update"
    step.note = "; ".join(notes)


def carry_out(plan: PullPlan) -> list[str]:
    """Returns the patch files in which a pull request was recorded."""
    fork = plan.fork
    assert fork
    for step in plan.todo:
        log.info("%s %s", "opening" if step.action == "open" else "updating", step.head)
        if step.push and step.push.new and step.push.needed:
            fork.push(step.head, step.push.old, step.push.new)
        title, text = step.wording.title, step.wording.body
        if step.pull:
            fork.github.update_pull(fork.upstream, step.pull, title, text)
        else:
            base = plan.stack.manifest.upstream.branch
            step.link = pulls.link_to(
                fork.github.ensure_pull(fork.upstream, fork.repository, step.head, base, title, text)
            )
    if store.nearest(plan.stack.name) != plan.stack.root:  # The bundled stack is read-only.
        return []
    found: dict[Patch, list[Link]] = {}
    for step in plan.steps:
        for patch in step.branch.own_patches if step.link and step.action in ("open", "update", "unchanged") else []:
            found.setdefault(patch, []).extend(filter(None, [step.link]))
    return pulls.record(plan.stack, fork.upstream, found)
