"""Reading mail with git's own tools, which know mbox files and what mail programs do to a patch."""

import tempfile
from pathlib import Path

from patchstack.git.repo import Repo


def split(repo: Repo, data: bytes) -> list[bytes]:
    """The mails of an mbox. Any other text is one piece."""
    if not data.lstrip().startswith(b"From ") or b"\nFrom " not in data:
        return [data]
    with tempfile.TemporaryDirectory(dir=repo.git_dir) as folder:
        repo.run("mailsplit", "-b", "--keep-cr", "-d9", f"-o{folder}", stdin=data)
        return [path.read_bytes() for path in sorted(Path(folder).iterdir())]


def decode(repo: Repo, mail: bytes) -> tuple[dict[str, str], bytes]:
    """A mail's `author`, `email`, `subject` and `date`, as far as it has them, and its body as plain UTF-8."""
    message, patch = repo.git_dir / "mail-message", repo.git_dir / "mail-patch"
    told = repo.run("mailinfo", "-k", "--quoted-cr=nowarn", "--encoding=UTF-8", str(message), str(patch), stdin=mail)
    rows = (row.partition(": ") for row in told.decode("utf-8", "surrogateescape").split("\n") if row)
    facts: dict[str, str] = {}
    for name, _, value in rows:  # A subject of several lines comes as several rows.
        facts[name.lower()] = f"{facts[name.lower()]} {value}" if name.lower() in facts else value
    return facts, message.read_bytes() + patch.read_bytes()
