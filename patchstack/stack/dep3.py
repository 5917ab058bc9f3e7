"""Debian's patch headers (DEP-3), as a commit message: the description first, and the other fields as trailers."""

import re
from collections.abc import Sequence

Field = tuple[str, str]

_OWN = re.compile(
    r"(?i)description|origin|bug(-[\w-]+)?|forwarded|author|(reviewed|acked)-by|last-update|applied-upstream"
    r"|upstream-status"
)
_OF_A_MAIL = re.compile(r"(?i)date|to|cc|message-id|in-reply-to|references|mime-version|content-[\w-]+|x-[\w-]+")


def is_header(fields: Sequence[Field]) -> bool:
    """Whether these fields say more than a mail's headers would. A line of one dot parts a description's paragraphs."""
    return any(_OWN.fullmatch(name) or re.search(r"(?m)^ \.$", value) for name, value in fields)


def _first(fields: Sequence[Field], *names: str) -> int | None:
    return next((at for name in names for at, field in enumerate(fields) if field[0].lower() == name), None)


def read(fields: Sequence[Field], text: str) -> tuple[str, str, str]:
    """The author, the subject and the rest of the message. `text` is what follows the fields. Each may be empty."""
    by, about = _first(fields, "from", "author"), _first(fields, "subject", "description")
    subject, _, more = fields[about][1].strip().partition("\n") if about is not None else ("", "", "")
    more = re.sub(r"(?m)^[ \t](?:\.$)?", "", more)
    if _first(fields, "date") is not None and "\n\n" not in more:  # A mail program has folded one long subject.
        subject, more = " ".join([subject, *more.split()]), ""
    kept = [field for at, field in enumerate(fields) if at not in (by, about) and not _OF_A_MAIL.fullmatch(field[0])]
    trailers = "\n".join(f"{name}: {value.strip()}".rstrip() for name, value in kept)
    if not subject:
        subject, _, text = text.strip().partition("\n")
    body = "\n\n".join(filter(None, [more, text.strip("\n"), trailers]))
    return "" if by is None else fields[by][1], subject, body
