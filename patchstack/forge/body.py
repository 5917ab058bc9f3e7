"""The part of a pull request's body that patchstack writes, between two hidden comments. The rest is people's."""

import hashlib
import re
from dataclasses import dataclass

import msgspec

from patchstack.forge.markdown import BODY_LIMIT, TITLE_LIMIT, clipped
from patchstack.forge.model import Pull

FORMAT = 1
_SECTION = re.compile(r"(?s)<!-- patchstack (\{[^\n]*\}) -->(.*)<!-- /patchstack -->")


class Note(msgspec.Struct):
    """What the first comment holds. `title` and `text` are digests of those last written, which show people's edits."""

    format: int
    by: str
    keys: list[str]
    source: str
    title: str
    text: str


@dataclass(frozen=True)
class Proposal:
    """`keys` stand for the files of each patch, and `source` for their content. `measured`: the text has figures."""

    title: str
    text: str
    by: str
    keys: list[str]
    source: str
    measured: bool


@dataclass(frozen=True)
class Wording:
    """`kept` says that the text would have changed, had nobody edited it."""

    title: str
    body: str
    kept: bool = False


def digest(text: str) -> str:
    """The same after GitHub's editor has saved the text with CRLF."""
    return hashlib.sha256(" ".join(text.split()).encode(errors="replace")).hexdigest()[:10]


def note_of(pull: Pull) -> Note | None:
    if not (match := _SECTION.search(pull.body or "")):
        return None
    try:
        note = msgspec.json.decode(match[1], type=Note)
    except msgspec.DecodeError:
        return None
    return note if note.format == FORMAT else None


def _section(note: Note, text: str) -> str:
    return f"<!-- patchstack {msgspec.json.encode(note).decode()} -->{text}<!-- /patchstack -->"


def _written(proposal: Proposal, room: int) -> tuple[Note, str]:
    title = digest(clipped(proposal.title, TITLE_LIMIT))
    note = Note(FORMAT, proposal.by, proposal.keys, proposal.source, title, digest(""))
    text = f"\n\n{clipped(proposal.text, max(1, room - len(_section(note, '')) - 4))}\n\n"
    note.text = digest(text)
    return note, text


def first(proposal: Proposal) -> Wording:
    return Wording(clipped(proposal.title, TITLE_LIMIT), _section(*_written(proposal, BODY_LIMIT)))


def revised(pull: Pull, proposal: Proposal) -> Wording:
    """The pull request brought up to date wherever nobody else has written."""
    body = pull.body or ""
    if not ((old := note_of(pull)) and (match := _SECTION.search(body))):
        return Wording(pull.title, body)
    before, old_text, after = body[: match.start()], match[2], body[match.end() :]
    note, text = _written(proposal, BODY_LIMIT - len(before) - len(after))
    title = clipped(proposal.title, TITLE_LIMIT)
    if digest(pull.title) != old.title:
        title, note.title = pull.title, old.title
    edited, outdated = digest(old_text) != old.text, note.source != old.source
    # Figures are recorded on one machine. Another one, which has none, must not wipe them.
    if edited or note.text == old.text or not (outdated or proposal.measured):
        text, note.text, note.source = old_text, old.text, old.source if edited else note.source
    new = before + _section(note, text) + after
    return Wording(title, new if len(new) <= BODY_LIMIT else body, kept=edited and outdated)
