"""`status`: where each patch stands, on the pins, on upstream's branch and on GitHub."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from patchstack.engine.replay import Replay
from patchstack.errors import PatchstackError
from patchstack.forge import access
from patchstack.forge.github import GitHub
from patchstack.forge.model import Pull, author, outcome
from patchstack.forge.transport import Refused
from patchstack.progress import log
from patchstack.pulls import landing, matrix, pulls
from patchstack.pulls.layout import lay_out, pin_for
from patchstack.pulls.matrix import Cell
from patchstack.pulls.parts import Layout
from patchstack.stack import carried, upstreaming
from patchstack.stack.model import Patch, Stack
from patchstack.stack.upstreaming import Link
from patchstack.upstream.sources import Sources, at_hand

_AS_RECORDED = "Offline: pull requests are shown as last recorded"


@dataclass(frozen=True)
class PullStatus:
    """Reviews, checks and mergeability are known only for an open pull request, and only from GitHub itself."""

    number: int
    url: str | None
    state: str
    author: str | None = None
    reviews: str | None = None
    checks: str | None = None
    mergeable: bool | None = None


@dataclass
class PatchStatus:
    """`upstream` is absent, partial, landed, retired, conflict or unknown. `held` says why it is not offered.

    `moved_to` is the new head of the pull request that the patch was imported from, if it has one.
    """

    name: str
    subject: str
    pins: dict[str, Cell]
    upstream: str = "unknown"
    release: str | None = None
    held: str | None = None
    pull_requests: list[PullStatus] = field(default_factory=list)
    moved_to: str | None = None


@dataclass
class StatusReport:
    """`offline`: some of this is what was recorded or cached earlier, and `notes` say which. `head` is upstream's."""

    pins: list[str]
    patches: list[PatchStatus]
    head: str | None = None
    offline: bool = False
    notes: list[str] = field(default_factory=list)
    recorded: list[str] = field(default_factory=list)

    def fall_back(self, what: str, error: PatchstackError | None) -> None:
        self.offline = True
        self.notes.append(f"{what}: {' '.join(error.problem.split())}. {error.hint}" if error else what)


def status(stack: Stack, fork: str | None, git: str | None, offline: bool, record: bool) -> StatusReport:
    fork = None if fork is None else access.repository_name(fork)
    recorded = {patch: upstreaming.links(patch) for patch in stack.patches}
    with at_hand(stack, git, offline) as sources:
        report = StatusReport([pin.version for pin in stack.manifest.pins], [])
        _find_head(report, sources, offline)
        cells, missing = matrix.matrix(stack, sources)
        report.notes += missing
        rows = {patch: PatchStatus(patch.name, patch.main.meta.subject, cells[patch]) for patch in stack.patches}
        report.patches = list(rows.values())
        layout = _add_content(report, rows, Replay(stack, sources), sources.cached_tags())
        if sources.mirror.reached:
            _add_moves(report, rows, stack, sources)
    for patch, row in rows.items():
        row.pull_requests = [PullStatus(link.number, link.url, link.state or "unknown") for link in recorded[patch]]
    found: dict[Patch, list[Link]] = {}
    if offline:
        report.fall_back(_AS_RECORDED, None)
    else:
        try:
            found = _add_pulls(stack, rows, layout, fork)
        except PatchstackError as error:
            report.fall_back(_AS_RECORDED, error)
    if record and found:
        report.recorded = pulls.record(stack, access.upstream_name(stack.manifest.upstream.git), found)
    return report


def _find_head(report: StatusReport, sources: Sources, offline: bool) -> None:
    branch, mirror, failure = sources.upstream.branch, sources.mirror, None
    if not offline:
        try:
            report.head = mirror.resolve(branch)
            return
        except PatchstackError as error:
            failure = error
    report.head = mirror.repo.resolve(f"refs/heads/{branch}")
    report.fall_back(f"Offline: upstream's {branch} is {'as last fetched' if report.head else 'not cached'}", failure)


def _add_content(
    report: StatusReport, rows: Mapping[Patch, PatchStatus], replay: Replay, tags: Mapping[str, str]
) -> Layout | None:
    """What upstream's branch and releases hold. Returns the branches that `split` would make, if that can be told."""
    layout = None
    for patch, row in rows.items():
        row.held = f"fork-only: {status}" if (status := upstreaming.fork_only(patch)) else None
        if not status and upstreaming.is_test_helper(patch):
            row.held = "helper: goes with the patches that need it"
    try:
        if report.head and rows:
            for patch, state in landing.states(replay, replay.objects.tree(report.head), report.head).items():
                # The lines of a retired patch may have changed again: that is no conflict for anyone to mend.
                words = {"clean": "absent", "conflict": "retired" if patch.retired else "conflict"}
                rows[patch].upstream = words.get(state, state)
            layout = lay_out(replay, report.head, pin_for(replay.stack, None, report.head), "file")
            for held in layout.held:
                if held.state in ("waiting", "forwarded"):
                    rows[replay.stack.by_name[held.patch]].held = f"{held.state}: {held.reason}"
        taken = [
            patch for patch, row in rows.items() if patch.retired or "landed" in (row.upstream, *row.pins.values())
        ]
        for patch, release in landing.first_releases(replay, taken, tags).items():
            rows[patch].release = release
    except PatchstackError as error:
        report.notes.append(f"What upstream holds is not fully known: {error.problem}")
    return layout


def _add_moves(report: StatusReport, rows: Mapping[Patch, PatchStatus], stack: Stack, sources: Sources) -> None:
    """Which of the pull requests that the stack carries have changed since they were imported."""
    pulled = carried.pull_requests(stack).values()
    followed = {patch for patch in stack.own if not patch.retired}
    refs = {f"refs/pull/{one.number}/head": one for one in pulled if followed.intersection(one.patches)}
    try:
        heads = sources.mirror.repo.remote_refs(sources.url, refs) if refs else {}
    except PatchstackError as error:
        return report.fall_back("Offline: carried pull requests may have moved", error)
    for ref, one in refs.items():
        if heads.get(ref, one.head) != one.head:
            for patch in one.patches:
                rows[patch].moved_to = heads[ref]
            report.notes.append(
                f"Pull request {one.number} has moved from {one.head[:10]} to {heads[ref][:10]}. Take its new version:"
                f" patchstack import {one.patches[0].series} --commit pull/{one.number}"
            )


def _add_pulls(
    stack: Stack, rows: Mapping[Patch, PatchStatus], layout: Layout | None, fork: str | None
) -> dict[Patch, list[Link]]:
    """Ask GitHub. The rows change only once it has answered everything."""
    upstream, token = access.upstream_name(stack.manifest.upstream.git), access.find_token()
    github = GitHub(token)
    if token:
        try:
            fork = pulls.fork_name(github, upstream, fork)
        except Refused as error:
            if error.status != 403:  # An Actions job's token has no owner.
                raise
    if not fork:
        log.warning("note: without --fork or a token of yours, only recorded pull requests are looked up")
    finder = pulls.Finder(github, upstream, fork)
    found: dict[Patch, list[Pull]] = {patch: [] for patch in rows}
    for branch in layout.branches if layout else []:
        found[branch.own[0].patch] += finder.from_branch(branch.name)
    for patch in rows:
        found[patch] = pulls.unique(
            [*finder.linked(patch), *found[patch], *finder.holding(stack, patch, patch.main.diff.paths)]
        )
    described = {
        pull.html_url: _describe(github, pull)
        for pull in pulls.unique(pull for some in found.values() for pull in some)
    }
    for patch, some in found.items():
        rows[patch].pull_requests = [described[pull.html_url] for pull in some]
    return {patch: [pulls.link_to(pull) for pull in some] for patch, some in found.items() if some}


def _describe(github: GitHub, pull: Pull) -> PullStatus:
    if pull.state != "open":
        return PullStatus(pull.number, pull.html_url, outcome(pull), author(pull))
    repo = pulls.link_to(pull).repo or ""
    mergeable = whole.mergeable if (whole := github.pull(repo, pull.number)) else None  # Lists leave it out.
    reviews, checks = github.review_state(repo, pull), github.check_state(repo, pull)
    return PullStatus(pull.number, pull.html_url, "open", author(pull), reviews, checks, mergeable)


def track(stack: Stack, pairs: Sequence[str], offline: bool) -> list[str]:
    """Record pull requests given as PATCH=NUMBER or PATCH=URL. Unless `offline`, each must exist."""
    upstream = access.upstream_name(stack.manifest.upstream.git)
    found: dict[Patch, list[Link]] = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        patch = stack.patch(name)
        link = upstreaming.parse_link(text, f"--track {name}")
        if not offline:
            repo = link.repo or upstream
            if not (pull := GitHub(access.find_token()).pull(repo, link.number)):
                raise PatchstackError(f"{repo} has no pull request {link.number}", "Check the number.")
            link = pulls.link_to(pull)
        found.setdefault(patch, []).append(link)
    return pulls.record(stack, upstream, found)
