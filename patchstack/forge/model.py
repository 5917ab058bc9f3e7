"""PyGithub's objects, for the rest of patchstack, and the questions that it asks about them."""

from github.Issue import Issue
from github.PullRequest import PullRequest as Pull
from github.Repository import Repository

__all__ = ["Issue", "Pull", "Repository", "author", "is_from", "network", "outcome", "scopes"]


def outcome(pull: Pull) -> str:
    """open, merged or closed."""
    return "merged" if pull.merged_at else pull.state


def author(pull: Pull) -> str | None:
    """None once the account is deleted."""
    return pull.user.login if pull.user else None


def is_from(pull: Pull, fork: str) -> bool:
    """False for every fork once the pull request's own is deleted."""
    return pull.head.repo is not None and pull.head.repo.full_name.lower() == fork.lower()


def network(repository: Repository) -> str:
    """The repository that this one and all its fellow forks stem from."""
    return (repository.source or repository).full_name


def scopes(repository: Repository) -> set[str] | None:
    """The scopes of the token that the repository was read with. Only classic tokens tell theirs."""
    told = repository.raw_headers.get("x-oauth-scopes")
    return None if told is None else set(str(told).replace(",", " ").split())
