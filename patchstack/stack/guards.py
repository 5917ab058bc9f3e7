"""Checks on names that come from users, patches and archives."""

import posixpath
import re
from urllib.parse import urlsplit

from patchstack.errors import PatchstackError

# NTFS and HFS+ also open .git under these spellings.
_GIT_FOLDER = re.compile(r"(\.git|git~1)[. ]*(:.*)?", re.IGNORECASE)
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


def inside(path: str) -> bool:
    """Whether a relative path stays in its tree and out of .git."""
    parts = re.split(r"[/\\]", _INVISIBLE.sub("", path))
    return parts[0] != "" and "\0" not in path and not any(p == ".." or _GIT_FOLDER.fullmatch(p) for p in parts)


def check_path(path: str, where: str) -> None:
    if not inside(path):
        raise PatchstackError(
            f"{where}: {path!r} points outside the tree or into .git", "Use a path relative to the tree's top."
        )


def check_link(path: str, target: str, where: str) -> None:
    if not inside(posixpath.normpath(posixpath.join(posixpath.dirname(path), target))):
        raise PatchstackError(
            f"{where}: the link {path!r} -> {target!r} points outside the tree or into .git",
            "Point it at a file of the tree.",
        )


def check_argument(value: str, what: str) -> str:
    """Refuse a ref or URL that git would read as an option."""
    if not value or value.startswith("-") or re.search(r"[\x00-\x1f]", value):
        raise PatchstackError(
            f"{redact(value)!r} is not a usable {what}",
            "It must not be empty, start with '-' or hold control characters. Write a path as ./NAME.",
        )
    return value


def check_url(url: str) -> str:
    check_argument(url, "git URL")
    if re.match(r"[\w+.-]+::", url):
        raise PatchstackError(f"{redact(url)!r} names a git remote helper", "Give an https, ssh or file address.")
    if re.match(r"https?://", url, re.IGNORECASE) and "@" in urlsplit(url).netloc:
        raise PatchstackError(
            f"{redact(url)} holds credentials", "Leave them out of the URL; git's credential helper supplies them."
        )
    return url


def check_series_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.+-]*", name) or ".." in name or name == "stack.toml":
        raise PatchstackError(
            f"{name!r} cannot name a series", "Use letters, digits, '.', '_' and '-': it is a folder under patches/."
        )


def redact(text: str) -> str:
    return re.sub(r"(?i)(https?://)[^/\s]*@", r"\1***@", text)
