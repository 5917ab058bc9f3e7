"""Requests to GitHub's REST API, with every wait bounded and no creation ever repeated blindly.

PyGithub's own retries are off: they send a POST again after a 502, and sleep without limit on a rate limit.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import requests
from github import Auth, Github, GithubException

from patchstack.errors import PatchstackError
from patchstack.forge.access import TOKEN_HINT
from patchstack.progress import log

API_VERSION = "2022-11-28"
TIMEOUT = 20
WRITE_PAUSE = 1.0  # GitHub allows 80 creations a minute.
RETRY_PAUSES = (1.0, 4.0)
RATE_LIMIT_WAIT = 120  # seconds, for a whole run
PAGE_SIZE = 100


class Unanswered(PatchstackError):
    """No reply, or a server error. A write may have gone through all the same."""


class Refused(PatchstackError):
    def __init__(self, status: int, problem: str, hint: str) -> None:
        super().__init__(problem, hint)
        self.status = status


def _reason(error: GithubException) -> str:
    data = error.data if isinstance(error.data, dict) else {}
    details = [
        item.get("message") or f"{item.get('field')} is {item.get('code')}" if isinstance(item, dict) else str(item)
        for item in data.get("errors", [])
    ]
    return "; ".join([str(data.get("message", "no reason given")), *details])


def _rate_limit_pause(error: GithubException) -> float | None:
    """The seconds to wait, if the error is a rate limit."""
    headers = error.headers or {}
    if error.status not in (403, 429):
        return None
    if headers.get("retry-after", "").isdigit():
        return max(1, int(headers["retry-after"]))
    if headers.get("x-ratelimit-remaining") == "0" and "x-ratelimit-reset" in headers:
        return max(1, float(headers["x-ratelimit-reset"]) - time.time() + 1)
    return 60 if error.status == 429 or "rate limit" in _reason(error).lower() else None


class Transport:
    def __init__(self, url: str, token: str | None) -> None:
        self.url = url
        self.scopes: list[str] | None = None  # Only classic tokens tell theirs.
        self._waited = 0.0
        self._requester = Github(
            auth=Auth.Token(token) if token else None,
            base_url=url,
            timeout=TIMEOUT,
            user_agent="patchstack",
            retry=0,
            seconds_between_requests=None,
            seconds_between_writes=WRITE_PAUSE,
        ).requester

    def get(self, path: str, **query: str) -> Any:
        return self._retried("GET", path, query, None)[1]

    def pages(self, path: str, **query: str) -> Iterator[Any]:
        page, more = 1, True
        while more:
            headers, data = self._retried("GET", path, {**query, "per_page": PAGE_SIZE, "page": page}, None)
            yield data
            page, more = page + 1, 'rel="next"' in headers.get("link", "")

    def patch(self, path: str, fields: Mapping[str, object]) -> Any:
        return self._retried("PATCH", path, {}, fields)[1]

    def post(self, path: str, fields: Mapping[str, object]) -> Any:
        """Sent once. After `Unanswered`, the caller has to look whether it went through."""
        return self._send("POST", path, {}, fields)[1]

    def _retried(self, verb: str, path: str, query: Mapping[str, object], fields: object) -> tuple[dict[str, Any], Any]:
        for pause in RETRY_PAUSES:
            try:
                return self._send(verb, path, query, fields)
            except Unanswered:
                time.sleep(pause)
        return self._send(verb, path, query, fields)

    def _send(self, verb: str, path: str, query: Mapping[str, object], fields: object) -> tuple[dict[str, Any], Any]:
        while True:
            try:
                version = {"X-GitHub-Api-Version": API_VERSION}
                headers, data = self._requester.requestJsonAndCheck(verb, path, dict(query), version, fields)
            except (requests.RequestException, ValueError) as error:
                raise Unanswered(
                    f"{self.url} gave no answer to {verb} {path} ({type(error).__name__})",
                    "Check the network and GITHUB_API_URL, then run the command again.",
                ) from None
            except RuntimeError as error:  # a redirect to another host
                raise PatchstackError(str(error), "Set GITHUB_API_URL to the server's own address.") from None
            except GithubException as error:
                if (pause := _rate_limit_pause(error)) is None:
                    raise self._failure(f"{verb} {path}", error) from None
                self._wait(pause)
            else:
                if "x-oauth-scopes" in headers:
                    self.scopes = headers["x-oauth-scopes"].replace(",", " ").split()
                return headers, data

    def _wait(self, pause: float) -> None:
        self._waited += pause
        if self._waited > RATE_LIMIT_WAIT:
            until = time.strftime("%H:%M UTC", time.gmtime(time.time() + pause + 59))
            raise PatchstackError(
                "GitHub's rate limit is spent", f"Run the command again after {until}; it goes on where it stopped."
            )
        log.warning("waiting %.0f s for GitHub's rate limit", pause)
        time.sleep(pause)

    def _failure(self, request: str, error: GithubException) -> PatchstackError:
        if error.status >= 500:
            return Unanswered(f"GitHub answered {request} with {error.status}", "Run the command again in a while.")
        hint = TOKEN_HINT if error.status in (401, 403, 404) else "Mend what it names, then run the command again."
        return Refused(error.status, f"GitHub refused {request} with {error.status}: {_reason(error)}", hint)
