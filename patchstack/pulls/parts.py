"""The parts of patches, the branches that hold them, and the names of those branches."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from patchstack.git.objects import Change, Tree
from patchstack.stack import upstreaming
from patchstack.stack.model import Patch, Stack, Variant

PREFIX = "patchstack/"

By = Literal["file", "series"]
Why = Literal["landed", "fork-only", "forwarded", "waiting", "conflict", "helper"]


@dataclass(frozen=True, eq=False)
class Part:
    """A patch or, if `divided`, some of its files. `change` is what it changes in the whole stack's tree."""

    patch: Patch
    variant: Variant
    change: Change
    sources: tuple[str, ...]
    divided: bool


@dataclass(eq=False)
class Branch:
    """`changes` are the parts' as they fall on upstream alone. Copies of test helpers are among the parts."""

    name: str
    parts: list[Part] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return sorted({path for change in self.changes for path in change})

    @property
    def patches(self) -> list[Patch]:
        return list(dict.fromkeys(part.patch for part in self.parts))

    @property
    def own(self) -> list[Part]:
        """The parts that the branch is there for: all but the test helpers, which other branches hold too."""
        return [part for part in self.parts if not upstreaming.is_test_helper(part.patch)]

    @property
    def own_patches(self) -> list[Patch]:
        return list(dict.fromkeys(part.patch for part in self.own))


@dataclass(frozen=True)
class Held:
    patch: str
    state: Why
    reason: str
    files: list[str]


@dataclass
class Layout:
    """`parts` holds every part in the stack's order, also those that are held. `whole` is the tree with all of them."""

    onto: Tree
    whole: Tree
    parts: list[Part] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    landed: set[Patch] = field(default_factory=set)

    def in_state(self, *states: Why) -> list[Held]:
        return [held for held in self.held if held.state in states]


def title(parts: Sequence[Part]) -> str:
    """The subject of each change. A patch that only adds a test of another is no change of its own."""
    subjects = []
    for part in [part for part in parts if part.sources] or parts:
        subject = " ".join(part.variant.meta.subject.split()) or part.patch.file
        files = ", ".join(path.rpartition("/")[2] for path in part.sources)
        subjects.append(f"{subject} ({files})" if part.divided else subject)
    return "; ".join(subjects)


def slug(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text, flags=re.ASCII).strip("-")[:80] or "patch"


def first_of_series(stack: Stack, patch: Patch) -> Patch:
    """The first patch of this patch's series that a branch can be named after."""
    return next((one for one in stack.in_series(patch.series) if not upstreaming.is_test_helper(one)), patch)


def branch_name(stack: Stack, patch: Patch, by: By) -> str:
    """The name of a branch that starts with this patch. Once that has landed, what follows it gets a new name."""
    name = slug(re.sub(r"\.(patch|diff)$", "", patch.file))
    if by == "series":
        name = "all" if patch is first_of_series(stack, patch) else f"from-{name}"
    return f"{PREFIX}{slug(patch.series)}/{name}"
