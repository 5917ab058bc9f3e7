"""The calls that patchstack makes to GitHub. Repositories are named OWNER/REPO."""

import base64
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from patchstack.errors import PatchstackError
from patchstack.forge import access, transport
from patchstack.forge.model import Account, Issue, Pull, Repository, Review
from patchstack.forge.transport import Refused, Transport, Unanswered

BODY_LIMIT = 65_536
TITLE_LIMIT = 256

T = TypeVar("T")
Item = TypeVar("Item", bound=Issue)


def _read(data: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise PatchstackError(f"the server's reply is not GitHub's: {error}", "Check GITHUB_API_URL.") from None


def clipped(text: str, limit: int) -> str:
    """Text that GitHub takes: valid Unicode, and no longer than `limit`."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _texts(title: str, body: str) -> dict[str, str]:
    return {"title": clipped(title, TITLE_LIMIT), "body": clipped(body, BODY_LIMIT)}


class GitHub:
    def __init__(self, token: str | None) -> None:
        self._token = token
        self._api = Transport(access.api_url(), token)

    @classmethod
    def signed_in(cls) -> "GitHub":
        if not (token := access.find_token()):
            raise PatchstackError("there is no GitHub token in GH_TOKEN, GITHUB_TOKEN or gh", access.TOKEN_HINT)
        return cls(token)

    def _list(self, path: str, kind: type[T], **query: str) -> list[T]:
        return [_read(item, kind) for page in self._api.pages(path, **query) for item in _read(page, list)]

    def _find(self, path: str, kind: type[T]) -> T | None:
        try:
            return _read(self._api.get(path), kind)
        except Refused as error:
            if error.status != 404:
                raise
            return None

    def login(self) -> str:
        """Whose token this is. The token of an Actions job is nobody's, and is refused."""
        return _read(self._api.get("/user"), Account).login

    def repository(self, name: str) -> Repository | None:
        return self._find(f"/repos/{name}", Repository)

    def check_scopes(self) -> None:
        """Refuse a token that, by the replies so far, cannot write to repositories."""
        if self._api.scopes is not None and not {"repo", "public_repo"} & set(self._api.scopes):
            raise PatchstackError(
                "the GitHub token lacks the scope public_repo", "Add it: gh auth refresh --scopes public_repo,workflow"
            )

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
        return self._find(f"/repos/{repo}/pulls/{number}", Pull)

    def open_pulls(self, repo: str) -> list[Pull]:
        # Oldest first, so that one which is opened meanwhile does not shift the pages.
        return self._list(f"/repos/{repo}/pulls", Pull, state="open", sort="created", direction="asc")

    def pulls_from(self, repo: str, fork: str, branch: str) -> list[Pull]:
        """Every pull request, open or not, from this branch of `fork`, which may be `repo` itself. Newest first."""
        head = f"{fork.partition('/')[0]}:{branch}"  # GitHub ignores a bare branch name.
        pulls = self._list(f"/repos/{repo}/pulls", Pull, state="all", head=head)
        return [pull for pull in pulls if pull.head.ref == branch and (pull.is_from(fork) or not pull.head.repo)]

    def ensure_pull(self, repo: str, fork: Repository, branch: str, base: str, title: str, body: str) -> Pull:
        """The open pull request from this branch, which is created if there is none."""
        before = self.pulls_from(repo, fork.full_name, branch)
        if found := [pull for pull in before if pull.state == "open"]:
            return found[0]
        elsewhere = fork.full_name.lower() != repo.lower()
        fields: dict[str, object] = {
            **_texts(title, body),
            "head": f"{fork.owner.login}:{branch}",
            "base": base,
            "maintainer_can_modify": elsewhere and fork.owner.type == "User",
        }
        if elsewhere:
            fields["head_repo"] = fork.full_name
        old = {pull.number for pull in before}

        def look() -> Pull | None:
            return next((p for p in self.pulls_from(repo, fork.full_name, branch) if p.number not in old), None)

        return self._create(f"/repos/{repo}/pulls", fields, Pull, look)

    def update_pull(self, repo: str, pull: Pull, title: str, body: str) -> Pull:
        """Sends nothing where nothing differs."""
        return self._update(f"/repos/{repo}/pulls/{pull.number}", pull, _texts(title, body))

    def review_state(self, repo: str, pull: Pull) -> str:
        """changes-requested, approved, commented or none, by each reviewer's last verdict."""
        reviews = self._list(f"/repos/{repo}/pulls/{pull.number}/reviews", Review)
        verdicts = {r.user and r.user.login: r.state for r in reviews if r.state not in ("COMMENTED", "PENDING")}
        for state in ("CHANGES_REQUESTED", "APPROVED"):
            if state in verdicts.values():
                return state.lower().replace("_", "-")
        return "commented" if any(review.state == "COMMENTED" for review in reviews) else "none"

    def check_state(self, repo: str, pull: Pull) -> str:
        """failing, pending, passing or none, over both check runs and the older commit statuses."""
        commit = f"/repos/{repo}/commits/{pull.head.sha}"
        pages = self._api.pages(f"{commit}/check-runs")
        states = {run["conclusion"] or "pending" for page in pages for run in page["check_runs"]}
        if (combined := self._api.get(f"{commit}/status"))["total_count"]:  # Without any, it says "pending".
            states.add(combined["state"])
        waiting = {"pending", "action_required"}
        if states - waiting - {"success", "neutral", "skipped"}:
            return "failing"
        return "pending" if states & waiting else "passing" if states else "none"

    def find_issue(self, repo: str, marker: str) -> Issue | None:
        """The oldest open issue whose body holds `marker`. GitHub's search lags, so this reads the list."""
        pages = self._api.pages(f"/repos/{repo}/issues", state="open", sort="created", direction="asc")
        issues = (_read(item, Issue) for page in pages for item in page if "pull_request" not in item)
        return next((issue for issue in issues if marker in (issue.body or "")), None)

    def ensure_issue(self, repo: str, marker: str, title: str, body: str) -> Issue:
        """The open issue that holds `marker`, created or brought up to date. The marker is put before `body`."""
        texts = _texts(title, f"{marker}\n{body}")
        if issue := self.find_issue(repo, marker):
            return self._update(f"/repos/{repo}/issues/{issue.number}", issue, texts)
        return self._create(f"/repos/{repo}/issues", texts, Issue, lambda: self.find_issue(repo, marker))

    def close_issue(self, repo: str, issue: Issue) -> Issue:
        return self._update(f"/repos/{repo}/issues/{issue.number}", issue, {"state": "closed"})

    def _update(self, path: str, item: Item, fields: Mapping[str, str]) -> Item:
        changed = {name: value for name, value in fields.items() if (getattr(item, name) or "") != value}
        return _read(self._api.patch(path, changed), type(item)) if changed else item

    def _create(self, path: str, fields: Mapping[str, object], kind: type[T], look: Callable[[], T | None]) -> T:
        """Create once. If the answer is lost, or says that it exists, `look` for it instead of sending again."""
        try:
            return _read(self._api.post(path, fields), kind)
        except (Unanswered, Refused) as error:
            if isinstance(error, Refused) and "already exists" not in error.problem:
                raise
            for pause in (0, *transport.RETRY_PAUSES):
                time.sleep(pause)
                if found := look():
                    return found
            raise
