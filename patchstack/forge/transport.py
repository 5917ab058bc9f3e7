"""Requests to GitHub's REST API, with every wait bounded and no creation ever repeated blindly.

PyGithub's own retries are off: they send a POST again after a 502, and sleep without limit on a rate limit.
"""

import time
from collections.abc import Callable
from typing import TypeVar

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

T = TypeVar("T")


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


def _failure(what: str, error: GithubException) -> PatchstackError:
    if error.status >= 500:
        return Unanswered(f"GitHub failed to {what}, with {error.status}", "Run the command again in a while.")
    hint = TOKEN_HINT if error.status in (401, 403, 404) else "Mend what it names, then run the command again."
    return Refused(error.status, f"GitHub refused to {what}, with {error.status}: {_reason(error)}", hint)


class Transport:
    """PyGithub's `client` asks GitHub only when an answer is first used. So use it inside `retried` or `once`.

    Both take `what`, the words that complete "GitHub refused to ...".
    """

    def __init__(self, url: str, token: str | None) -> None:
        self.url = url
        self._waited = 0.0
        self.client = Github(
            auth=Auth.Token(token) if token else None,
            base_url=url,
            api_version=API_VERSION,
            lazy=True,
            per_page=PAGE_SIZE,
            timeout=TIMEOUT,
            user_agent="patchstack",
            retry=0,
            seconds_between_requests=None,
            seconds_between_writes=WRITE_PAUSE,
        )

    def retried(self, what: str, call: Callable[[], T]) -> T:
        """For a read or an update, which does no harm when it is sent twice."""
        for pause in RETRY_PAUSES:
            try:
                return self.once(what, call)
            except Unanswered:
                time.sleep(pause)
        return self.once(what, call)

    def once(self, what: str, call: Callable[[], T]) -> T:
        """For a creation. After `Unanswered`, the caller has to look whether it went through."""
        while True:
            try:
                return call()
            except (requests.RequestException, ValueError) as error:
                raise Unanswered(
                    f"{self.url} gave no answer when asked to {what} ({type(error).__name__})",
                    "Check the network and GITHUB_API_URL, then run the command again.",
                ) from None
            except (RuntimeError, AssertionError) as error:  # a redirect or a next page on another host
                raise PatchstackError(
                    f"{self.url} points to another server: {error}", "Set GITHUB_API_URL to the server's own address."
                ) from None
            except GithubException as error:
                if (pause := _rate_limit_pause(error)) is None:
                    raise _failure(what, error) from None
                self._wait(pause)

    def _wait(self, pause: float) -> None:
        self._waited += pause
        if self._waited > RATE_LIMIT_WAIT:
            until = time.strftime("%H:%M UTC", time.gmtime(time.time() + pause + 59))
            raise PatchstackError(
                "GitHub's rate limit is spent", f"Run the command again after {until}; it goes on where it stopped."
            )
        log.warning("waiting %.0f s for GitHub's rate limit", pause)
        time.sleep(pause)
