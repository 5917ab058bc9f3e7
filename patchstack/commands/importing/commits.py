"""Patches from git: upstream's commits and pull requests, or a branch of someone's fork."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from patchstack.commands.importing.incoming import Incoming
from patchstack.errors import PatchstackError
from patchstack.git import history
from patchstack.git.objects import Commit, Objects
from patchstack.git.repo import GitError
from patchstack.progress import log
from patchstack.stack import mail, upstreaming
from patchstack.stack.guards import check_argument, redact
from patchstack.upstream.mirror import absolute
from patchstack.upstream.sources import Sources

# Git wants 7 digits of a commit's id, so a shorter number is a pull request's.
_PULL = re.compile(r"(?i)(?:https?://\S+/pull/|(?:refs/)?pull/|pr[ /#-]?|#|(?=\d{1,6}$))(\d+)(?:[/.#?]\S*)?")
_COMMIT_PAGE = re.compile(r"(?i)https?://\S+/commits?/([0-9a-f]{7,64})(?:[/.#?]\S*)?")


def _as_patches(objects: Objects, commits: Sequence[Commit], trailers: Sequence[str] = ()) -> list[Incoming]:
    """Each commit's change against its first parent."""
    if root := next((commit for commit in commits if not commit.parents), None):
        raise PatchstackError(
            f"{root.id[:12]} ({root.meta.subject}) is the first commit of its history, not a change to upstream",
            "Give a range that starts at upstream's code, such as v1.0..BRANCH.",
        )
    diffs = objects.diffs([f"{commit.id} {commit.parents[0]}" for commit in commits]) if commits else []
    found = []
    for commit, diff in zip(commits, diffs, strict=True):
        meta = replace(upstreaming.with_trailers(commit.meta, trailers), commit=commit.id)
        where = f"{commit.id[:12]} ({meta.subject})"
        found.append(Incoming(meta.subject.lower(), where, mail.render(meta, diff), from_git=True))
    return found


def _without_merges(objects: Objects, *revisions: str) -> list[Commit]:
    commits = objects.log(*revisions)
    for merge in (commit for commit in commits if len(commit.parents) > 1):
        if history.has_own_changes(objects, merge.id):
            log.warning(
                "warning: the merge %s has changes of its own, which are not imported. See them: git show %s",
                merge.id[:12],
                merge.id[:12],
            )
    return [commit for commit in commits if len(commit.parents) < 2]


def _pull_request(sources: Sources, number: int) -> list[Incoming]:
    """What upstream's branch took of it, which review may have changed. Else its commits as they are now."""
    objects, url = sources.objects, sources.mirror.url
    branch = sources.mirror.resolve(sources.upstream.branch)
    for commit in objects.mentioning(f"#{number}", branch):
        if re.search(rf"\(#{number}\)$|^Merge pull request #{number}\b", commit.meta.subject):
            inner = objects.log(f"{commit.id}^..{commit.id}")[:-1]
            return _as_patches(objects, inner if inner and all(len(one.parents) == 1 for one in inner) else [commit])
    ref = f"refs/pull/{number}/head"
    try:
        objects.fetch(url, f"+{ref}:{ref}")
    except GitError as error:
        raise PatchstackError(
            f"cannot fetch pull request {number} from {url}: {error.detail}", "Check the number, or name its commits."
        ) from None
    if not (commits := _without_merges(objects, f"{branch}..{ref}")):
        raise PatchstackError(
            f"pull request {number} is part of {sources.upstream.branch}, and no merge tells which commits are its own",
            "Name them: --commit FIRST^..LAST",
        )
    page = re.match(r"(https?://[^/]+/[\w.-]+/[\w.-]+?)(?:\.git)?/?$", sources.upstream.git)
    link = f"{page[1]}/pull/{number}" if page else f"#{number}"
    patches = _as_patches(objects, commits, [f"Upstream-PR: {link}"])
    return [msgspec.structs.replace(one, head=objects.resolve(ref)) for one in patches]


def _check_repository(sources: Sources, address: str) -> None:
    """Every repository numbers its pull requests from 1."""
    names = [
        re.search(r"[^/:]+/[^/]+$", url) for url in (address, sources.upstream.git.rstrip("/").removesuffix(".git"))
    ]
    theirs, ours = (name[0].lower() if name else "" for name in names)
    if theirs != ours and re.match(r"[^/]+:", sources.upstream.git):
        raise PatchstackError(
            f"that is a pull request of {theirs}, but upstream is {ours}", "Import its branch with --from REPO RANGE."
        )


def from_upstream(sources: Sources, refs: Sequence[str]) -> list[Incoming]:
    """Each ref is a commit, a range of commits or a pull request, by its name, number or address."""
    objects, resolve = sources.objects, sources.mirror.resolve
    found: list[Incoming] = []
    for ref in (check_argument(ref.strip(), "ref") for ref in refs):
        if (pull := _PULL.fullmatch(ref)) and ref not in sources.mirror.tags():
            if ref.lower().startswith("http"):
                _check_repository(sources, ref.partition("/pull/")[0])
            found += (msgspec.structs.replace(one, pull=int(pull[1])) for one in _pull_request(sources, int(pull[1])))
        elif page := _COMMIT_PAGE.fullmatch(ref):
            found += _as_patches(objects, [objects.show(resolve(page[1].lower()))])
        elif ".." in ref:
            start, end = _ends(ref)
            found += _as_patches(objects, _without_merges(objects, f"{resolve(start)}..{resolve(end)}"))
        else:
            found += _as_patches(objects, [objects.show(resolve(ref))])
    return found


def _ends(given: str) -> tuple[str, str]:
    """Three dots, as in GitHub's comparisons, mean the same as two."""
    start, end = re.split(r"\.{2,3}", given, maxsplit=1)
    return start or "HEAD", end or "HEAD"


def from_fork(sources: Sources, repository: str, given: str) -> list[Incoming]:
    """The commits of the range START..END in a repository, or those of one branch that upstream lacks."""
    objects, url = sources.objects, absolute(repository, Path.cwd())
    check_argument(given, "range")
    log.info("fetching %s", url)
    try:
        objects.fetch(url, *(f"+refs/{kind}/*:refs/{kind}/*" for kind in ("heads", "tags", "remotes")))
    except GitError as error:
        raise PatchstackError(f"cannot fetch {redact(url)}: {error.detail}", "Check the address.") from None
    with suppress(GitError):  # A repository need not have a HEAD.
        objects.fetch(url, "+HEAD:refs/fork-head")
        objects.set_refs({"HEAD": "refs/fork-head"})

    def in_fork(name: str) -> str:
        if not (commit := objects.resolve(name)):
            raise PatchstackError(f"{url} has no tag, branch or commit {name!r}", f"List them: git ls-remote {url}")
        return commit

    if ".." in given:
        start, end = _ends(given)
        # A fork often lacks upstream's tags.
        revisions = [in_fork(end), f"^{objects.resolve(start) or sources.mirror.resolve(start)}"]
    else:
        head, branch = in_fork(given), sources.mirror.resolve(sources.upstream.branch)
        revisions = [head, *(f"^{commit}" for commit in {branch, *sources.mirror.tags().values()})]
    return _as_patches(objects, _without_merges(objects, *revisions))
