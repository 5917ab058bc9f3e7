"""The parts of GitHub's replies that patchstack reads."""

import msgspec


class Account(msgspec.Struct):
    login: str
    type: str = "User"


class Repository(msgspec.Struct):
    full_name: str
    owner: Account
    clone_url: str
    default_branch: str
    permissions: dict[str, bool] = {}
    source: "Repository | None" = None

    @property
    def network(self) -> str:
        """The repository that this one and all its fellow forks stem from."""
        return (self.source or self).full_name


class Head(msgspec.Struct):
    """`repo` is None once the fork is deleted."""

    ref: str
    sha: str
    repo: Repository | None


class Issue(msgspec.Struct, kw_only=True):
    number: int
    url: str = msgspec.field(name="html_url")
    title: str
    body: str | None = None
    state: str
    user: Account | None = None


class Pull(Issue, kw_only=True):
    """Lists leave out `mergeable`, and GitHub leaves it None until it has tried the merge."""

    head: Head
    merged_at: str | None
    mergeable: bool | None = None

    @property
    def outcome(self) -> str:
        """open, merged or closed."""
        return "merged" if self.merged_at else self.state

    def is_from(self, fork: str) -> bool:
        return self.head.repo is not None and self.head.repo.full_name.lower() == fork.lower()


class Review(msgspec.Struct):
    user: Account | None
    state: str
