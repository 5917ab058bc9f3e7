"""Finding and downloading sdists on a package index. No code of theirs is run."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests
from packaging.version import InvalidVersion, Version
from pypi_simple import PYPI_SIMPLE_ENDPOINT, DistributionPackage, NoSuchProjectError, PyPISimple

from patchstack import limits, storage
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack.guards import redact

TIMEOUT = 30


@contextmanager
def _client(doing: str) -> Iterator[PyPISimple]:
    endpoint = os.environ.get("PIP_INDEX_URL") or PYPI_SIMPLE_ENDPOINT
    try:
        with PyPISimple(endpoint) as client:
            yield client
    except (requests.RequestException, NoSuchProjectError, ValueError) as error:
        reason = "there is no connection" if isinstance(error, requests.ConnectionError) else error
        raise PatchstackError(
            redact(f"cannot {doing} at {endpoint}: {reason}"),
            "Check the network and PIP_INDEX_URL, then run the command again; or take upstream from git: --git URL",
        ) from None


def sdists(project: str) -> dict[Version, DistributionPackage]:
    """The project's .tar.gz sdists, by version."""
    with _client(f"look up {project}") as client:
        packages = client.get_project_page(project, timeout=TIMEOUT).packages
    found = {}
    for package in packages:
        if package.filename.endswith(".tar.gz"):
            try:
                found[Version(package.version or "")] = package
            except InvalidVersion:
                continue
    return found


def download(package: DistributionPackage, sha256: str | None) -> Path:
    """Put the sdist into the cache, named by its SHA-256, which must be `sha256` if that is given."""
    log.info("downloading %s", package.filename)
    folder = storage.cache_dir("sdists")
    part, digest = folder / f"{storage.key_of(package.filename)}.part", hashlib.sha256()
    with storage.locked(part), _client(f"download {package.filename}") as client:
        try:
            headers = {"Accept-Encoding": "identity"}
            with client.s.get(package.url, stream=True, timeout=TIMEOUT, headers=headers) as reply:
                reply.raise_for_status()
                with part.open("wb") as file:
                    for block in reply.iter_content(limits.MIB):
                        digest.update(block)
                        file.write(block)
                        if max(file.tell(), int(reply.headers.get("Content-Length", 0))) > limits.DOWNLOAD_BYTES:
                            raise ValueError(f"it passes the limit of {limits.DOWNLOAD_BYTES // limits.MIB:,} MiB")
            if sha256 and digest.hexdigest() != sha256:
                raise PatchstackError(
                    f"{package.filename} has the wrong checksum: its SHA-256 is {digest.hexdigest()}, not {sha256}",
                    "Nothing was kept. Check the pin in stack.toml and the index in PIP_INDEX_URL.",
                )
            return part.replace(folder / f"{digest.hexdigest()}.tar.gz")
        finally:
            part.unlink(missing_ok=True)
