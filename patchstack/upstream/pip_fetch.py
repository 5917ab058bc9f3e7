"""Finds and downloads files with pip's own settings and network code, without running any of their code.

`pip download` would run an sdist's setup.py, and pip has no public interface below its commands. So this script stands
in for the body of `pip install`, in a process of its own. It reads a job as JSON on stdin, and writes its answer as
JSON to the file that the job names:

    project     list this project's sdists, by version
    version     also download that one, from the first place where it has the right checksum
    url         download this file instead
"""

import hashlib
import json
import logging
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    del sys.path[0]  # this file's folder, whose names would shadow others


class FailedPages(logging.Handler):
    """Pip passes over an index that it cannot read, and says why only in its debug log."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__()
        self.reasons = reasons

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith("Could not fetch URL"):
            self.reasons.append(message.removesuffix(" - skipping"))


def download(session: Any, url: str, job: dict[str, Any]) -> str:
    """Save the file, and return its SHA-256."""
    digest = hashlib.sha256()
    with session.get(url, stream=True, headers={"Accept-Encoding": "identity"}) as reply:
        reply.raise_for_status()
        announced = int(reply.headers.get("Content-Length", 0))
        with Path(job["dest"]).open("wb") as file:
            # The raw stream, since some servers declare a .tar.gz as an encoding that would be undone.
            while block := reply.raw.read(2**20):
                digest.update(block)
                file.write(block)
                if max(file.tell(), announced) > job["limit"]:
                    raise ValueError(f"it passes the limit of {job['limit'] >> 20:,} MiB")
            if file.tell() < announced:
                raise ValueError(f"it ended after {file.tell():,} of {announced:,} bytes")
    return digest.hexdigest()


def work(command: Any, options: Any, job: dict[str, Any], answer: dict[str, Any]) -> None:
    from pip._internal.models.format_control import FormatControl
    from pip._vendor.packaging.version import Version

    session = command.get_default_session(options)
    if options.keyring_provider == "auto":  # which would pass the keyring by, since nobody can be prompted here
        session.auth.keyring_provider = "import" if find_spec("keyring") else "subprocess"
    places = [(job["url"], job["sha256"])] if job["url"] else []
    if job["project"]:
        options.format_control = FormatControl({":all:"}, set())  # sdists alone
        finder = command._build_package_finder(options, session, ignore_requires_python=True)
        answer["searched"] = [*finder.index_urls, *finder.find_links]
        for found in finder.find_all_candidates(job["project"]):
            if found.link.filename.endswith(tuple(job["suffixes"])):
                answer["versions"].append(str(found.version))
                if job["version"] and Version(str(found.version)) == Version(job["version"]):
                    listed = found.link.hash if found.link.hash_name == "sha256" else None
                    places.append((found.link.url_without_fragment, job["sha256"] or listed))
    for url, wanted in places:
        try:
            digest = download(session, url, job)
        except Exception as error:  # pip's copies of requests and urllib3 have no common class of errors
            answer["failed_files"].append(f"cannot download {url}: {error}")
            continue
        if wanted in (None, digest):
            answer["sha256"] = digest
            return
        answer["failed_files"].append(f"{url} has the wrong checksum: its SHA-256 is {digest}, not {wanted}")


def main() -> None:
    job = json.load(sys.stdin)
    from pip._internal.commands import create_command

    answer: dict[str, Any] = {"versions": [], "failed_pages": [], "failed_files": []}
    command: Any = create_command("install")
    command.ignore_require_venv = True

    def run(options: Any, _args: list[str]) -> int:
        collector = logging.getLogger("pip._internal.index.collector")
        collector.setLevel(logging.DEBUG)
        collector.addHandler(FailedPages(answer["failed_pages"]))
        work(command, options, job, answer)
        Path(job["answer"]).write_text(json.dumps(answer))
        return 0

    command.run = run
    if job["prefix"]:
        sys.prefix = job["prefix"]  # where pip looks for an environment's own pip.conf
    sys.exit(command.main(["--no-input", "--no-cache-dir", "--disable-pip-version-check"]))


if __name__ == "__main__":
    main()
