"""Finding the pull requests that belong to a stack's patches, and recording them in the patches' trailers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from patchstack.errors import PatchstackError
from patchstack.forge import access, body
from patchstack.forge.github import GitHub
from patchstack.forge.model import Pull, is_from, outcome
from patchstack.pulls import parts, proposal
from patchstack.stack import store, upstreaming
from patchstack.stack.model import Patch, Stack
from patchstack.stack.upstreaming import Link


def fork_name(github: GitHub, upstream: str, given: str | None) -> str:
    """The fork that was asked for, else the one that GitHub would have made for the token's owner."""
    return f"{github.login()}/{upstream.partition('/')[2]}" if given is None else access.repository_name(given)


def link_to(pull: Pull) -> Link:
    link = upstreaming.parse_link(f"{pull.html_url} [{outcome(pull)}]", "GitHub's reply")
    return replace(link, ours=pull.head.ref.startswith(parts.PREFIX))


class Finder:
    """Each pull request is asked for once. Without a `fork`, only those that the trailers name are found."""

    def __init__(self, github: GitHub, upstream: str, fork: str | None) -> None:
        self.github, self.upstream, self.fork = github, upstream, fork
        self._by_number: dict[tuple[str, int], Pull] = {}
        self._by_head: dict[str, list[Pull]] = {}
        self._by_key: dict[str, list[Pull]] = {}
        everyones = github.open_pulls(upstream) if fork else []
        self.open = [pull for pull in everyones if self.is_ours(pull)]
        self.others = [pull for pull in everyones if not self.is_ours(pull)]
        for pull in self.open:
            self._by_head[pull.head.ref] = [pull]
            self._learn(pull)

    def is_ours(self, pull: Pull) -> bool:
        """Whether it comes from one of patchstack's branches in the fork."""
        return bool(self.fork and is_from(pull, self.fork)) and pull.head.ref.startswith(parts.PREFIX)

    def _learn(self, pull: Pull) -> None:
        self._by_number.setdefault((self.upstream.lower(), pull.number), pull)
        for key in note.keys if (note := body.note_of(pull)) else []:
            self._by_key.setdefault(key, []).append(pull)

    def linked(self, patch: Patch) -> Iterator[Pull]:
        """The pull requests that the patch's trailers name."""
        for link in upstreaming.links(patch):
            key = (link.repo or self.upstream).lower(), link.number
            if not (pull := self._by_number.get(key) or self.github.pull(*key)):
                raise PatchstackError(
                    f"{patch.main.path}: {key[0]} has no pull request {link.number}", "Mend its Upstream-PR: trailer."
                )
            yield self._by_number.setdefault(key, pull)

    def from_branch(self, name: str) -> list[Pull]:
        if self.fork and name not in self._by_head:
            self._by_head[name] = self.github.pulls_from(self.upstream, self.fork, name)
            for pull in self._by_head[name]:
                self._learn(pull)
        return self._by_head.get(name, [])

    def holding(self, stack: Stack, patch: Patch, paths: Iterable[str]) -> list[Pull]:
        """The pull requests with any of these files of a patch, under whatever branch name."""
        keys = proposal.keys(patch, paths)
        named = [*self.from_branch(parts.branch_name(stack, patch, "file")), *self.linked(patch)]
        for first in () if named else (parts.first_of_series(stack, patch), patch):
            self.from_branch(parts.branch_name(stack, first, "series"))
        found = [pull for pull in named if not _for_another_part(pull, keys)]
        return unique([*found, *(pull for key in keys for pull in self._by_key.get(key, []))])


def _for_another_part(pull: Pull, keys: Sequence[str]) -> bool:
    """Whether a patch's pull request is for other files of it. Its body tells that or, failing that, its branch."""
    if note := body.note_of(pull):
        return not {key.partition(".")[2] for key in keys} & {key.partition(".")[2] for key in note.keys}
    return pull.head.ref.startswith(parts.PREFIX) and "--" in pull.head.ref


def unique(pulls: Iterable[Pull]) -> list[Pull]:
    return list({pull.html_url: pull for pull in pulls}.values())


def record(stack: Stack, upstream: str, found: Mapping[Patch, Sequence[Link]]) -> list[str]:
    """Add these to the patches' trailers, or bring those up to date. Returns the files that changed."""
    merged = {}
    for patch, new in found.items():
        links = [*upstreaming.links(patch), *new]
        merged[patch] = list({((link.repo or upstream).lower(), link.number): link for link in links}.values())
    return store.save(stack, upstreaming.with_links(stack, merged))
