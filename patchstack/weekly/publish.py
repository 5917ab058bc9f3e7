"""Tell GitHub how the week went. Runs no code of upstream's, and writes only what differs."""

import time
from dataclasses import dataclass, field
from http import HTTPStatus

from patchstack.engine.replay import Replay
from patchstack.errors import PatchstackError
from patchstack.forge.github import GitHub
from patchstack.forge.model import Repository
from patchstack.forge.transport import Refused
from patchstack.git.branches import Remote, Tip
from patchstack.git.objects import Change, Entry, Objects, difference, scratch
from patchstack.stack.mail import Meta
from patchstack.upstream.sources import Choice, Sources
from patchstack.weekly import needs, report
from patchstack.weekly.folder import Folder, Outcome, WeekPlan, described, sha256

PULL_BRANCH = "patchstack/weekly"
BOT = "github-actions[bot]", "41898282+github-actions[bot]@users.noreply.github.com"


@dataclass
class Week:
    """How one stack's week went. `done` is what was done about it on GitHub."""

    folder: Folder
    plan: WeekPlan = field(default_factory=WeekPlan)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    error: str = ""
    done: list[str] = field(default_factory=list)

    @property
    def green(self) -> bool:
        return not self.error and all(outcome.ok for outcome in self.outcomes.values())

    @property
    def text(self) -> str:
        return report.whole(self.plan, self.outcomes, self.error, self.folder.name)

    @property
    def of_stack(self) -> str:
        return f" of {self.folder.name}" if self.folder.name else ""

    @property
    def summary(self) -> str:
        heading = f"## Weekly rebase{self.of_stack}: {'green' if self.green else 'red'}"
        return "\n\n".join(filter(None, [heading, *self.done, self.text, self.plan.status]))


@dataclass(frozen=True)
class _Push:
    remote: Remote
    repository: str
    branch: str
    old: Tip
    commit: str

    def check(self) -> None:
        if self.old.foreign and self.old.head != self.commit:
            raise PatchstackError(
                f"the branch {self.branch} of {self.repository} has a commit that this job did not push",
                "Nothing was published. Bring that work into patches/ or move it to another branch, "
                f"then delete {self.branch}.",
            )

    def run(self) -> list[str]:
        if self.old.head == self.commit:
            return []
        self.remote.push(self.branch, self.old, Tip(self.commit, self.commit))
        return [f"Pushed {self.branch} of {self.repository}."]


def gather(folder: Folder, digest: str | None = None) -> Week:
    """The plan and its outcomes. Whatever is missing counts as failed."""
    try:
        plan = folder.plan()
        if digest is not None and folder.digest() != digest:
            raise PatchstackError("the plan is not the one that was made: its digest differs", "Run the job again.")
    except PatchstackError as error:
        return Week(folder, error=described(error))
    return Week(folder, plan, {name: folder.outcome(name) for name in plan.checks + plan.gpu_checks}, plan.error)


def publish(week: Week, repository: str, fork: str | None, branch: str, run_url: str) -> None:
    """Never raises for what GitHub does: the week turns red instead, so that its report is still written."""
    try:
        github = GitHub.signed_in()
        if week.green:
            try:
                _publish(week, github, repository, fork, branch)
            except PatchstackError as error:
                week.error = described(error)
        _track(week, github, repository, run_url)
    except PatchstackError as error:
        week.error = "\n\n".join(filter(None, [week.error, described(error)]))


def _track(week: Week, github: GitHub, repository: str, run_url: str) -> None:
    """Keep one issue open for as long as the stack's weeks are red."""
    marker = f"<!-- {week.folder.suffixed('patchstack-weekly')} -->"
    try:
        if not week.green:
            body = "\n\n".join(filter(None, [run_url and f"[The latest run]({run_url})", week.text]))
            issue = github.ensure_issue(repository, marker, f"The weekly rebase{week.of_stack} needs attention", body)
            week.done.append(f"Tracked in {issue.html_url}")
        elif old := github.find_issue(repository, marker):
            github.close(repository, old)
            week.done.append(f"Closed {old.html_url}")
    except Refused as error:
        if error.status != HTTPStatus.GONE:
            raise
        if not week.green:
            week.done.append(f"Issues are off in {repository}, so this report is only here and in the run's artifacts.")


def _publish(week: Week, github: GitHub, repository: str, fork: str | None, branch: str) -> None:
    folder, pull_branch = week.folder, week.folder.suffixed(PULL_BRANCH)
    home = _repository(github, repository)
    with scratch() as ours, scratch() as theirs:
        remote = Remote(ours, home.clone_url, github.git_env(home.clone_url))
        tip = remote.fetch(pull_branch).get(pull_branch, Tip())
        commit = _proposal(folder, week.plan, remote, home, tip)
        pushes = [_patched(folder, week.plan, theirs, fork, branch)] if fork else []
        pushes += [_Push(remote, repository, pull_branch, tip, commit)] if commit else []
        for push in pushes:
            push.check()
        for push in pushes:
            week.done += push.run()
    last = next(iter(github.pulls_from(repository, repository, pull_branch)), None)
    if not commit:
        if last and last.state == "open" and not tip.foreign:
            github.close(repository, last)
            week.done.append(f"Closed {last.html_url}: the stack is up to date.")
    elif not (last and last.state != "open" and last.head.sha == commit):  # One that a person closed stays closed.
        title = _subject(folder, week.plan)
        pull = github.ensure_pull(repository, home, pull_branch, home.default_branch, title, week.text)
        github.update_pull(repository, pull, title, week.text)
        week.done.append(f"Proposed in {pull.html_url}")


def _repository(github: GitHub, name: str) -> Repository:
    if not (found := github.repository(name)):
        raise PatchstackError(f"GitHub has no repository {name} that this token can see", "Check the name.")
    return found


def _subject(folder: Folder, plan: WeekPlan) -> str:
    if plan.extends and plan.rebase and plan.rebase.files:
        subject = f"Update from {plan.extends}"
    elif plan.rebase and plan.rebase.onto != plan.rebase.old_base:
        subject = f"Rebase the patches onto {plan.rebase.onto}"
    else:
        subject = f"Pin {', '.join(plan.pinned)}" if plan.pinned else "Record what upstream has merged"
    return f"{folder.name}: {subject}" if folder.name else subject


def _patched(folder: Folder, plan: WeekPlan, objects: Objects, fork: str, branch: str) -> _Push:
    """The patches as commits on upstream's own history."""
    github, repository = needs.fork_access(fork)
    url = repository.clone_url
    stack = folder.stack()
    head = Replay(stack, Sources(objects, stack, Choice("git", plan.git))).apply(stack.manifest.base_pin).head
    remote = Remote(objects, url, github.git_env(url))
    return _Push(remote, fork, branch, remote.fetch(branch).get(branch, Tip()), head)


def _proposal(folder: Folder, plan: WeekPlan, remote: Remote, home: Repository, tip: Tip) -> str | None:
    """The commit to propose, if the stack has changed. Where the branch has this very change, that is its commit."""
    if not plan.before:
        return None
    objects, stack = remote.objects, folder.stack()
    files = stack.stored
    parent = remote.fetch(home.default_branch).get(home.default_branch, Tip()).head
    tree = objects.tree(parent) if parent else {}
    change: Change = {}
    for name, before in plan.before.items():
        old = tree.get(path := (stack.root / name).relative_to(stack.project).as_posix())
        if not parent or sha256(objects.read(old.blob) if old else None) != before:
            raise PatchstackError(
                f"{path} on {home.default_branch} of {home.full_name} is not the file that the plan started from",
                "Nothing was published. Run the job again, from that branch.",
            )
        change[path] = (
            old,
            Entry(old.mode if old else "100644", objects.write(files[name])) if name in files else None,
        )
    if tip.mark and tip.head and difference(objects.tree(f"{tip.mark}^"), objects.tree(tip.mark)) == change:
        return tip.head
    message = f"{_subject(folder, plan)}\n\nThe weekly job has proven every pin with these patches.\n"
    return objects.commit(parent, [(Meta(message, *BOT, f"{int(time.time())} +0000"), change)])[0]
