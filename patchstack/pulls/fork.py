"""The fork that pull requests come from: checking that it can be used, and pushing to it."""

from patchstack.errors import PatchstackError
from patchstack.forge import access, model
from patchstack.forge.github import GitHub
from patchstack.git.branches import Remote, Tip
from patchstack.git.objects import Objects
from patchstack.git.repo import GitError
from patchstack.pulls import parts, pulls
from patchstack.stack.guards import check_url


class Fork:
    def __init__(self, objects: Objects, upstream_url: str, given: str | None) -> None:
        self.github = github = GitHub.signed_in()
        wanted = access.upstream_name(upstream_url)
        if not (upstream := github.repository(wanted)):
            raise PatchstackError(
                f"{access.api_url()} has no repository {wanted}", "Check upstream.git in stack.toml, and the token."
            )
        if (scopes := model.scopes(upstream)) is not None and not scopes & {"repo", "public_repo"}:
            raise PatchstackError(
                "the GitHub token lacks the scope public_repo", "Add it: gh auth refresh --scopes public_repo,workflow"
            )
        name = pulls.fork_name(github, upstream.full_name, given)
        if not (fork := github.repository(name)) or model.network(fork) != model.network(upstream):
            raise PatchstackError(
                f"{name} is not a fork of {wanted}" if fork else f"the fork {name} does not exist",
                f"Make one with `gh repo fork {wanted} --clone=false`, or name yours with --fork OWNER/REPO.",
            )
        if fork.permissions and not fork.permissions.push:
            raise PatchstackError(f"the token may not push to {name}", "Name a fork of yours with --fork OWNER/REPO.")
        self.upstream, self.repository = upstream.full_name, fork
        self.finder = pulls.Finder(github, self.upstream, fork.full_name)
        self.remote = Remote(objects, check_url(fork.clone_url), github.git_env(fork.clone_url))

    def tips(self) -> dict[str, Tip]:
        return self.remote.fetch(parts.PREFIX)

    def push(self, name: str, old: Tip, new: Tip) -> None:
        try:
            self.remote.push(name, old, new)
        except GitError as error:
            hint = "Run the command again: it starts from what the fork holds by then."
            if "`workflow` scope" in error.detail:
                hint = "Upstream's commits change its workflows. Add the scope: gh auth refresh --scopes workflow"
            raise PatchstackError(f"cannot push {name} to {self.repository.full_name}: {error.detail}", hint) from None
