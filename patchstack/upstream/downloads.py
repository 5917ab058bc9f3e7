"""Getting sdists and release tarballs into the cache, where each is named by its SHA-256.

Pip does the finding and the fetching, so whatever pip is set up to use works here: see pip_fetch.py.
"""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from packaging.version import InvalidVersion, Version

from patchstack import limits, storage
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack.guards import redact
from patchstack.stack.manifest import Pin
from patchstack.upstream.archives import SUFFIXES

SCRIPT = Path(__file__).with_name("pip_fetch.py")

_CHECK_PIP = "See `pip config list`. With no network, put the sdist in a folder and name it in PIP_FIND_LINKS."


class NoSdist(PatchstackError):
    """Every place that pip knows has answered, and none has the sdist."""


class _Answer(msgspec.Struct):
    versions: list[str]
    failed_pages: list[str]
    failed_files: list[str]
    searched: list[str] = []
    sha256: str | None = None


def _place(sha256: str | None) -> Path:
    return storage.cache_dir("sdists") / f"{sha256}.tar.gz"


def digest_of(download: Path) -> str:
    return download.name.partition(".")[0]


def cached(pin: Pin) -> Path | None:
    """The cache's copy of the pin's archive, if it still has the pin's checksum."""
    path = _place(pin.sha256)
    return path if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == pin.sha256 else None


def _ask_pip(
    *, project: str = "", version: str = "", url: str = "", sha256: str | None = None, python: Path | str | None = None
) -> _Answer:
    """Run one job of pip_fetch.py. A file that it downloads and accepts goes into the cache."""
    prefix = python and (Path(python) if Path(python).is_dir() else Path(python).absolute().parent.parent)
    part = storage.cache_dir("sdists") / f"{storage.key_of(f'{project} {version} {url}')}.part"
    with storage.locked(part), tempfile.TemporaryDirectory(prefix="patchstack-") as folder:
        reply = Path(folder, "answer")
        job = {"project": project, "version": version, "url": url, "sha256": sha256, "suffixes": SUFFIXES}
        places = {"answer": reply, "dest": part, "prefix": prefix if prefix and (prefix / "pip.conf").exists() else ""}
        try:
            done = subprocess.run(
                [sys.executable, SCRIPT],
                input=json.dumps({**job, **places, "limit": limits.DOWNLOAD_BYTES}, default=str),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            if not reply.exists():
                said = done.stdout.strip().rpartition("\n")[2]
                raise PatchstackError(redact(f"pip cannot fetch {project or url}: {said}"), _CHECK_PIP)
            answer = msgspec.json.decode(reply.read_bytes(), type=_Answer)
            if answer.sha256:
                part.replace(_place(answer.sha256))
            return answer
        finally:
            part.unlink(missing_ok=True)


def _check_reached(project: str, answer: _Answer) -> None:
    """Raise if an index could not be read. One that merely lacks the project has been read."""
    if unread := [reason for reason in answer.failed_pages if not re.search(r"\b404 Client Error", reason)]:
        url, _, reason = unread[0].removeprefix("Could not fetch URL ").partition(": ")
        if re.match("connection error", reason):
            reason = "there is no connection"
        raise PatchstackError(redact(f"cannot look up {project} at {url}: {reason}"), _CHECK_PIP)


def _downloaded(answer: _Answer) -> Path:
    if not answer.sha256:
        raise PatchstackError(
            redact(answer.failed_files[-1]),
            "Nothing was kept. Check the network, the pin in stack.toml and `pip config list`, then run it again.",
        )
    return _place(answer.sha256)


def sdists(project: str) -> set[Version]:
    """The versions of the project that have an sdist."""
    answer, found = _ask_pip(project=project), set()
    if not answer.versions:
        _check_reached(project, answer)
    for version in answer.versions:
        try:
            found.add(Version(version))
        except InvalidVersion:
            continue
    return found


def sdist(project: str, version: Version, sha256: str | None, python: Path | str | None = None) -> Path:
    """Download a release's sdist. It must have `sha256` if that is given, else the checksum that its index lists."""
    log.info("downloading the sdist of %s %s", project, version)
    answer = _ask_pip(project=project, version=str(version), sha256=sha256, python=python)
    if not answer.sha256 and not answer.failed_files:
        _check_reached(project, answer)
        searched = ", ".join(answer.searched) or "any place, since pip has no index and no find-links"
        raise NoSdist(redact(f"there is no sdist of {project} {version} in {searched}"), _CHECK_PIP)
    return _downloaded(answer)


def tarball(address: str, sha256: str | None) -> Path:
    """Download or copy a release tarball, given by its URL or its absolute path."""
    log.info("downloading %s", address)
    if address.startswith("/"):
        if not Path(address).is_file():
            raise PatchstackError(f"there is no tarball {address}", "Check the path, or the pin's `url` in stack.toml.")
        address = Path(address).as_uri()
    return _downloaded(_ask_pip(url=address, sha256=sha256))
