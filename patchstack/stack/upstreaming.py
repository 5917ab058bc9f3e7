"""What a patch's trailers say about its way upstream."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from patchstack.errors import PatchstackError
from patchstack.stack import mail
from patchstack.stack.mail import Meta
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Patch, Stack

_TRACKING = "Upstream-Status|Upstream-PR"
_DECISIONS = "Depends-On|Applies-To|Test-Exempt|Keep-Together|Own-Branch|Test-Helper|Superseded-By|Forwarded"
_OWN = f"{_TRACKING}|{_DECISIONS}|Imported-From"
_PULL_URL = r"https?://[\w.:-]+/[\w.-]+/[\w.-]+/pull/\d+"
_LINK = re.compile(
    r"(?:(?P<url>https?://[\w.:-]+/(?P<repo>[\w.-]+/[\w.-]+)/pull/)|(?P<short>[\w.-]+/[\w.-]+)#|#?)(?P<number>\d+)"
    r"(?:[/#?]\S*)?(?:\s+[\[(](?P<state>open|merged|closed)[\])])?",
    re.IGNORECASE | re.ASCII,
)
# A commit's id: in the address of its page on GitHub, GitLab, cgit or gitweb, after "commit:", or as the first word.
_COMMIT = re.compile(
    r"(?:/commits?/|/\+/|[?&;](?:id|h)=|\bcommit[: ] *|^(?:(?:upstream|backport)\b\W*)?)([0-9a-f]{7,64})(?![\w-])",
    re.IGNORECASE,
)
# The line that `git cherry-pick -x` adds, or a subject that says the same. A mention inside a sentence is no origin.
_CHERRY_PICK = re.compile(
    r"(?:^\(?(?:cherry[- ]picked|backported) from|\A(?:cherry-pick|backport)(?: of)?)"
    r" (?:upstream )?commit\s+([0-9a-f]{7,64})\b",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class Link:
    """A pull request. Without `repo` it is upstream's. `state` is the one that was last recorded, if any.

    `ours`: GitHub has just shown that it comes from one of patchstack's branches.
    """

    number: int
    repo: str | None = None
    url: str | None = None
    state: str | None = None
    ours: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return (self.url or f"{self.repo or ''}#{self.number}") + (f" [{self.state}]" if self.state else "")


def parse_link(text: str, where: str) -> Link:
    if not (match := _LINK.fullmatch(text.strip())):
        raise PatchstackError(f"{where}: {text!r} does not name a pull request", "Give its number or its address.")
    url = match["url"] and match["url"] + match["number"]
    return Link(int(match["number"]), match["repo"] or match["short"], url, match["state"] and match["state"].lower())


def links(patch: Patch) -> list[Link]:
    """The pull requests in `Upstream-PR:`, Yocto's `Upstream-Status: Submitted [URL]` and Debian's `Forwarded:`."""
    meta = patch.main.meta
    texts = [text for value in meta.trailers("Upstream-PR") for text in re.split(r"\s*,\s*", value) if text]
    texts += re.findall(r"(?i)submitted\W+(https?://\S+/pull/\d+)", " ".join(meta.trailers("Upstream-Status")))
    texts += re.findall(_PULL_URL, " ".join(meta.trailers("Forwarded")))
    found = [parse_link(text, f"{patch.main.path}: Upstream-PR") for text in texts]
    return [link for at, link in enumerate(found) if not link.url or link.url not in {one.url for one in found[:at]}]


def fork_only(patch: Patch, pin: Pin | None = None) -> str | None:
    """The patch's status, if that keeps it from being sent."""
    statuses = [
        status for status in patch.trailers("Upstream-Status", pin) if re.match("(?i)inappropriate|denied", status)
    ]
    statuses += [
        f"Forwarded: {value}" for value in patch.trailers("Forwarded", pin) if re.match("(?i)not.?needed", value)
    ]
    return next(iter(statuses), None)


def is_submitted(patch: Patch) -> bool:
    """Whether we have sent it ourselves. Beside someone else's pull request, a patch stays `Pending`."""
    return any(re.match("(?i)submitted", status) for status in patch.main.meta.trailers("Upstream-Status"))


def go_together(one: Patch, other: Patch) -> bool:
    """Whether one pull request can stand for both patches.

    A patch that has none yet may join an open one of ours. In any other it would seem sent, and never be.
    """
    first, second = sorted((links(one), links(other)), key=len)
    if first:
        return not {link.number for link in first}.isdisjoint(link.number for link in second)
    is_open = any(link.state in ("open", None) for link in second)
    return not second or (is_open and is_submitted(one if links(one) else other))


def forwarded(patch: Patch) -> str | None:
    """Debian's `Forwarded:`, if it says that upstream was sent the patch by another way than a pull request."""
    values = patch.main.meta.trailers("Forwarded")
    return next((value for value in values if not re.match(rf"(?i)$|no\b|not\b|.*{_PULL_URL}", value)), None)


def is_test_helper(patch: Patch) -> bool:
    """Whether the patch adds files that the tests of other patches share."""
    return bool(patch.main.meta.trailers("Test-Helper"))


def _commits(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(commit.lower() for value in values for commit in _COMMIT.findall(value)))


def origins(meta: Meta) -> list[str]:
    """The ids, perhaps shortened, of the commits that the patch was taken from. Together they make up its change.

    What a person wrote comes first: the file's first line may name a commit of the packager's own repository.
    """
    return _written_origins(meta) or ([meta.commit] if meta.commit else [])


@cache  # This and the next are asked on every pin.
def _written_origins(meta: Meta) -> list[str]:
    backports = [status for status in meta.trailers("Upstream-Status") if re.match("(?i)backport", status)]
    picked = [commit.lower() for commit in _CHERRY_PICK.findall(meta.message)]
    named = _commits([*meta.trailers("Origin"), *meta.trailers("Applied-Upstream"), *backports])
    return list(dict.fromkeys([*named, *picked]))


@cache
def superseded_by(meta: Meta) -> list[str]:
    """The ids, perhaps shortened, of upstream's commits of which any one makes the patch needless."""
    return _commits(meta.trailers("Superseded-By"))


def _without(meta: Meta, keys: str) -> Meta:
    subject, _, body = meta.message.partition("\n")
    kept = re.sub(rf"(?im)^(?:{keys}) *:.*\n", "", body)
    return meta if kept == body else replace(meta, message=mail.tidy(f"{subject}\n{kept}"))


def public(meta: Meta) -> Meta:
    """The commit as upstream gets it: without the trailers that only the stack has a use for."""
    return _without(meta, _OWN)


def untracked(meta: Meta) -> Meta:
    """The commit without the trailers that `with_links` writes."""
    return _without(meta, _TRACKING)


def decisions(meta: Meta) -> list[str]:
    """The trailers, as whole lines, in which the stack's keeper has said how the patch is to be handled."""
    return re.findall(rf"(?im)^(?:{_DECISIONS}|Upstream-Status) *:.*", meta.message.partition("\n")[2])


def with_trailers(meta: Meta, trailers: Sequence[str]) -> Meta:
    if not trailers:
        return meta
    last = meta.message.rstrip("\n").partition("\n\n")[2].rpartition("\n\n")[2]
    gap = "" if re.fullmatch(r"([\w-]+: .*\n?)+", last) else "\n"
    return replace(meta, message=meta.message + gap + "".join(f"{trailer}\n" for trailer in trailers))


def tracking(meta: Meta) -> list[str]:
    """The trailers that `with_links` writes, as whole lines."""
    return re.findall(rf"(?im)^(?:{_TRACKING}) *:.*", meta.message.partition("\n")[2])


def tracked_as(meta: Meta, other: Meta) -> Meta:
    """The commit with the other's `tracking` trailers in place of its own."""
    if tracking(meta) == tracking(other):
        return meta
    if untracked(meta) == untracked(other):
        return other
    return with_trailers(untracked(meta), tracking(other)) if tracking(other) else untracked(meta)


def with_links(stack: Stack, found: Mapping[Patch, Sequence[Link]]) -> Stack:
    """The stack with these as the patches' pull requests, and with each `Upstream-Status:` to match."""
    texts = {}
    for patch, new in found.items():
        if list(new) == links(patch):
            continue
        meta, states = patch.main.meta, {link.state or "open" for link in new}
        sent = is_submitted(patch) or any(link.ours and link.state == "open" for link in new)
        status = (
            ("Submitted" if sent else "Pending")
            if "open" in states
            else "Accepted"
            if "merged" in states
            else "Pending"
        )
        said = meta.trailers("Upstream-Status")
        if said and not re.match("(?i)pending|submitted|accepted", said[0]):
            status = said[0]  # a person's decision
        trailers = [f"Upstream-Status: {status}", *(f"Upstream-PR: {link}" for link in new)]
        texts[patch.main.path] = mail.render(with_trailers(untracked(meta), trailers), patch.main.diff.text)
    return stack.edited(texts) if texts else stack
