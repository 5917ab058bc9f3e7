"""The calls that patchstack makes to GitHub. Repositories are named OWNER/REPO."""

import base64
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from github.CheckRun import CheckRun
from github.PaginatedList import PaginatedList

from patchstack.errors import PatchstackError
from patchstack.forge import access, model, transport
from patchstack.forge.markdown import BODY_LIMIT, TITLE_LIMIT, clipped
from patchstack.forge.model import Issue, Pull, Repository
from patchstack.forge.transport import Refused, Transport, Unanswered

T = TypeVar("T")


def _texts(title: str, body: str) -> dict[str, Any]:
    return {"title": clipped(title, TITLE_LIMIT), "body": clipped(body, BODY_LIMIT)}


def _differing(item: Issue | Pull, texts: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in texts.items() if (getattr(item, name) or "") != value}


class GitHub:
    def __init__(self, token: str | None) -> None:
        self._token = token
        self._api = Transport(access.api_url(), token)
        self._repo = self._api.client.get_repo

    @classmethod
    def signed_in(cls) -> "GitHub":
        if not (token := access.find_token()):
            raise PatchstackError("there is no GitHub token in GH_TOKEN, GITHUB_TOKEN or gh", access.TOKEN_HINT)
        return cls(token)

    def _find(self, what: str, read: Callable[[], T]) -> T | None:
        try:
            return self._api.retried(what, read)
        except Refused as error:
            if error.status != 404:
                raise
            return None

    def login(self) -> str:
        """Whose token this is. The token of an Actions job is nobody's, and is refused."""
        return self._api.retried("name the token's owner", lambda: self._api.client.get_user().login)

    def repository(self, name: str) -> Repository | None:
        found = self._find(f"show {name}", lambda: self._repo(name).complete())
        if found and not found.clone_url:
            raise PatchstackError(f"the reply of {self._api.url} is not GitHub's", "Check GITHUB_API_URL.")
        return found

    def git_env(self, url: str) -> dict[str, str]:
        """The environment in which git sends the token to `url` alone: it is in no argument, address or file."""
        secret = base64.b64encode(f"x-access-token:{self._token}".encode()).decode()
        settings = {
            f"http.{url}.extraHeader": f"Authorization: Basic {secret}",
            "http.lowSpeedLimit": "1",
            "http.lowSpeedTime": "60",
            "credential.helper": "",
        }
        first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        env = {"GIT_CONFIG_COUNT": str(first + len(settings)), "GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": ""}
        for at, (key, value) in enumerate(settings.items(), first):
            env |= {f"GIT_CONFIG_KEY_{at}": key, f"GIT_CONFIG_VALUE_{at}": value}
        return env

    def pull(self, repo: str, number: int) -> Pull | None:
        return self._find(f"show pull request {number} of {repo}", lambda: self._repo(repo).get_pull(number).complete())

    def _pulls(self, repo: str, **query: str) -> list[Pull]:
        return self._api.retried(f"list the pull requests of {repo}", lambda: list(self._repo(repo).get_pulls(**query)))

    def open_pulls(self, repo: str) -> list[Pull]:
        # Oldest first, so that one which is opened meanwhile does not shift the pages.
        return self._pulls(repo, state="open", sort="created", direction="asc")

    def pulls_from(self, repo: str, fork: str, branch: str) -> list[Pull]:
        """Every pull request, open or not, from this branch of `fork`, which may be `repo` itself. Newest first."""
        head = f"{fork.partition('/')[0]}:{branch}"  # GitHub ignores a bare branch name.
        pulls = self._pulls(repo, state="all", head=head)
        return [pull for pull in pulls if pull.head.ref == branch and (model.is_from(pull, fork) or not pull.head.repo)]

    def changed_files(self, repo: str, pull: Pull) -> dict[str, str | None]:
        """The hunks of each file, by its path before the change. None for a binary file or a very large change."""
        files = self._api.retried(
            f"list the files of pull request {pull.number}",
            lambda: list(self._repo(repo).get_pull(pull.number).get_files()),
        )
        return {file.previous_filename or file.filename: file.patch for file in files}

    def ensure_pull(self, repo: str, fork: Repository, branch: str, base: str, title: str, body: str) -> Pull:
        """The open pull request from this branch, which is created if there is none."""
        before = self.pulls_from(repo, fork.full_name, branch)
        if found := [pull for pull in before if pull.state == "open"]:
            return found[0]
        elsewhere = fork.full_name.lower() != repo.lower()
        fields = _texts(title, body)
        fields["maintainer_can_modify"] = elsewhere and fork.owner.type == "User"
        if elsewhere:
            fields["head_repo"] = fork.full_name
        old = {pull.number for pull in before}
        return self._create(
            f"open a pull request on {repo}",
            lambda: self._repo(repo).create_pull(base, f"{fork.owner.login}:{branch}", **fields),
            lambda: next((p for p in self.pulls_from(repo, fork.full_name, branch) if p.number not in old), None),
        )

    def update_pull(self, repo: str, pull: Pull, title: str, body: str) -> None:
        """Sends nothing where nothing differs."""
        if changed := _differing(pull, _texts(title, body)):
            target = self._repo(repo).get_pull(pull.number)
            self._api.retried(f"update pull request {pull.number} of {repo}", lambda: target.edit(**changed))

    def review_state(self, repo: str, pull: Pull) -> str:
        """changes-requested, approved, commented or none, by each reviewer's last verdict."""
        reviews = self._api.retried(
            f"list the reviews of pull request {pull.number}",
            lambda: list(self._repo(repo).get_pull(pull.number).get_reviews()),
        )
        verdicts = {r.user and r.user.login: r.state for r in reviews if r.state not in ("COMMENTED", "PENDING")}
        for state in ("CHANGES_REQUESTED", "APPROVED"):
            if state in verdicts.values():
                return state.lower().replace("_", "-")
        return "commented" if any(review.state == "COMMENTED" for review in reviews) else "none"

    def check_state(self, repo: str, pull: Pull) -> str:
        """failing, pending, passing or none, over both check runs and the older commit statuses."""
        commit, what = self._repo(repo).get_commit(pull.head.sha), f"list the checks of pull request {pull.number}"
        # Not commit.get_check_runs(): PyGithub cannot read a run without a check suite, which GitHub allows.
        runs = PaginatedList(
            CheckRun,
            commit.requester,
            f"{commit.url}/check-runs",
            None,
            list_item="check_runs",
            attributesTransformer=lambda run: {"conclusion": run["conclusion"]},
        )
        states = self._api.retried(what, lambda: {run.conclusion or "pending" for run in runs})
        if (combined := self._api.retried(what, commit.get_combined_status)).total_count:  # Without any: "pending".
            states.add(combined.state)
        waiting = {"pending", "action_required"}
        if states - waiting - {"success", "neutral", "skipped"}:
            return "failing"
        return "pending" if states & waiting else "passing" if states else "none"

    def find_issue(self, repo: str, marker: str) -> Issue | None:
        """The oldest open issue whose body holds `marker`. GitHub's search lags, so this reads the list."""

        def look() -> Issue | None:
            listed = self._repo(repo).get_issues(state="open", sort="created", direction="asc")
            issues = (issue for issue in listed if not issue.html_url.endswith(f"/pull/{issue.number}"))
            return next((issue for issue in issues if marker in (issue.body or "")), None)

        return self._api.retried(f"list the issues of {repo}", look)

    def ensure_issue(self, repo: str, marker: str, title: str, body: str) -> Issue:
        """The open issue that holds `marker`, created or brought up to date. The marker is put before `body`."""
        texts = _texts(title, f"{marker}\n{body}")
        if not (issue := self.find_issue(repo, marker)):
            return self._create(
                f"open an issue on {repo}",
                lambda: self._repo(repo).create_issue(**texts),
                lambda: self.find_issue(repo, marker),
            )
        if changed := _differing(issue, texts):
            self._api.retried(f"update issue {issue.number} of {repo}", lambda: issue.edit(**changed))
        return issue

    def close(self, repo: str, item: Issue | Pull) -> None:
        target = self._repo(repo).get_issue(item.number)
        self._api.retried(f"close {item.html_url}", lambda: target.edit(state="closed"))

    def _create(self, what: str, create: Callable[[], T], look: Callable[[], T | None]) -> T:
        """Create once. If the answer is lost, or says that it exists, `look` for it instead of sending again."""
        try:
            return self._api.once(what, create)
        except (Unanswered, Refused) as error:
            if isinstance(error, Refused) and "already exists" not in error.problem:
                raise
            for pause in (0, *transport.RETRY_PAUSES):
                time.sleep(pause)
                if found := look():
                    return found
            raise
