"""Which server to ask, with which token, and about which repository."""

import os
import re
import shutil
import subprocess
from urllib.parse import urlsplit

from patchstack.errors import PatchstackError
from patchstack.stack.guards import redact

PUBLIC_API = "https://api.github.com"
TOKEN_HINT = "Set GH_TOKEN to a classic token with the scopes public_repo and workflow, or run: gh auth login"
_NAME = r"[\w-][\w.-]*/(?!\.+$)[\w.-]+"


def api_url() -> str:
    url = (os.environ.get("GITHUB_API_URL", "").strip() or PUBLIC_API).rstrip("/")
    if not re.fullmatch(r"(https://[\w.-]+|http://(127\.0\.0\.1|localhost))(:\d{1,5})?(/[\w./-]*)?", url):
        raise PatchstackError(
            f"GITHUB_API_URL is {redact(url)!r}, which is no address to send a token to",
            "Give https://HOST/api/v3, without credentials. Plain http is for loopback only.",
        )
    return url


def find_token() -> str | None:
    found = os.environ.get("GH_TOKEN", "").strip() or os.environ.get("GITHUB_TOKEN", "").strip() or _from_gh()
    if found and not re.fullmatch("[!-~]+", found):
        raise PatchstackError("the GitHub token holds spaces or characters that no token has", TOKEN_HINT)
    return found or None


def _from_gh() -> str:
    if not shutil.which("gh"):
        return ""
    host = urlsplit(api_url()).netloc.removeprefix("api.")
    asked = subprocess.run(["gh", "auth", "token", "--hostname", host], capture_output=True, text=True, input="")
    return "" if asked.returncode else asked.stdout.strip()


def repository_name(text: str) -> str:
    """OWNER/REPO, from itself or from the end of a clone address."""
    if not (found := re.search(rf"(?:^|[:/])({_NAME})$", text.strip().rstrip("/").removesuffix(".git"), re.ASCII)):
        raise PatchstackError(f"{redact(text)!r} does not name a GitHub repository", "Write it as OWNER/REPO.")
    return found[1]


def upstream_name(url: str) -> str:
    """The repository that a stack's upstream is on the server in use."""
    if not re.match(r"(?i)(\w+://)?(\w+@)?(www\.)?github\.com[:/]", url) and api_url() == PUBLIC_API:
        raise PatchstackError(
            f"the upstream, {url}, is not on github.com", "If it is on another GitHub server, set GITHUB_API_URL."
        )
    return repository_name(url)
