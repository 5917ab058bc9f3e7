"""A patch file: an author, a message and a diff, in the mail format that `git am` takes."""

import email
import email.errors
import email.header
import email.utils
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from email.message import Message

from patchstack.errors import PatchstackError
from patchstack.stack import dep3, diff
from patchstack.stack.diff import Diff

_FROM_LINE = re.compile(rb"^From \S+ +\w{3} \w{3} +\d+ [\d:]+ .*\d{4}\r?\n(?=[\w-]+:)", re.MULTILINE)
_HEADERS = re.compile(rb"(?:[\w-]+:.*\n(?:[ \t].*\n)*)+")
_SHOWN = re.compile(rb"(?m)^commit ([0-9a-f]{40}|[0-9a-f]{64})\b.*\n(?=(?:Merge|Author): )")  # by git show or git log
_CONTEXT_DIFF = re.compile(rb"(?m)^\*\*\* .*\n--- .*\n\*{15}")
_COMMENTED_HEADER = re.compile(rb"(?:#.*\n)*?# *(?:Description|Subject|Origin|Author|From):")
_IN_BODY = re.compile(rb"(?:(?:From|Date|Subject): .*\n)+\n")
_STAT_END = re.compile(rb"^ \d+ files? changed.*\n(?: \w.*\n)*\n+(?=diff -|Index: |--- )", re.MULTILINE)
_RULE = re.compile(rb"^--- *\n", re.MULTILINE)
_TAG = re.compile(r"\[(?:(?:RFC|RESEND) )*PATCH\b[^\]]*\] *", re.IGNORECASE)
# Lines of a message that git would take for the start of the diff, of the next mail, or for a header.
_SPECIAL = r"(?:---|-- ?$|diff -|Index: |From[: ]|Subject:|Date:|\[PATCH)"
_FORMAT_PATCH_DATE = b" Mon Sep 17 00:00:00 2001"
_ESCAPED = "X-Patchstack-Escaped"
_COLOURED = re.compile(rb"(?m)^(?:\x1b\[[0-9;]*m)+(?:diff -|--- |@@ -|From[ :]|Subject:|commit )")

Decoder = Callable[[bytes], tuple[dict[str, str], bytes]]
"""From a whole mail to its `author`, `email`, `subject` and `date`, and its body in UTF-8."""


@dataclass(frozen=True)
class Meta:
    """What a commit has besides its tree. `date` is git's raw form: seconds and zone.

    `commit` is the id of the commit that a patch file was made from, which git writes on the file's first line.
    """

    message: str
    name: str = "patchstack"
    email: str = "patchstack@invalid"
    date: str = "946684800 +0000"
    commit: str = field(default="", compare=False)

    @property
    def subject(self) -> str:
        return self.message.split("\n", 1)[0]

    def trailers(self, key: str) -> list[str]:
        """Every value of a trailer, in any letter case and any paragraph after the subject."""
        pattern = rf"(?im)^{re.escape(key)} *:[ \t]*(.*?)\s*$"
        return re.findall(pattern, self.message.partition("\n")[2])


@dataclass(frozen=True)
class Mail:
    meta: Meta
    diff: Diff


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def tidy(message: str) -> str:
    """A message as a patch file can hold it: one blank line after the subject and none around."""
    subject, _, body = message.replace("\r\n", "\n").strip().partition("\n\n")
    body = body.lstrip("\n")
    return f"{subject}\n\n{body}\n" if body else f"{subject}\n"


def _decoded(value: str) -> str:
    value = re.sub(r"\n(?=[ \t])", "", value).strip()
    if "=?" not in value:
        return value
    return "".join(
        part if isinstance(part, str) else part.decode(charset or "utf-8", "surrogateescape")
        for part, charset in email.header.decode_header(value)
    )


def _fields(block: bytes) -> list[dep3.Field]:
    return re.findall(r"(?m)^([\w-]+):(.*(?:\n[ \t].*)*)", _text(block))


def _headers(block: bytes) -> dict[str, str]:
    return {name.lower(): value for name, value in _fields(block)}


def _payload(message: Message) -> bytes:
    parts = (part.get_payload(decode=True) for part in message.walk())
    return b"".join(part for part in parts if isinstance(part, bytes))


def _split(body: bytes) -> tuple[bytes, bytes]:
    """The message and the diff. A diffstat settles where one ends and the other starts, whatever the message quotes."""
    if stats := list(_STAT_END.finditer(body)):
        head = body[: stats[-1].start()]
        rules = list(_RULE.finditer(head))
        return head[: rules[-1].start()] if rules else head, body[stats[-1].end() :]
    if start := diff.START.search(body):
        return re.sub(rb"(?m)^--- *\n\s*\Z", b"", body[: start.start()]), body[start.start() :]
    return re.sub(rb"(?m)^-- ?\n\d+\.\d+.*\s*\Z", b"", body), b""


def _author(text: str) -> dict[str, str]:
    if not (author := text.strip()):
        return {}
    match = re.fullmatch(r"(?s)(.*?)\s*<([^<>]*)>.*", author)
    name, address = match.groups() if match else (author, author if "@" in author else "")
    return {"author": _decoded(email.utils.unquote(name)), "email": address}


def _identity(facts: dict[str, str]) -> dict[str, str]:
    found = {}
    if "author" in facts:
        found = {"name": re.sub(r"[<>\n\0]", "", facts["author"]), "email": re.sub(r"[\n\0]", "", facts["email"])}
    if date := facts.get("date"):
        when = email.utils.parsedate_to_datetime(date.strip())
        when = when if when.tzinfo else when.replace(tzinfo=timezone.utc)
        found["date"] = f"{max(0, int(when.timestamp()))} {when:%z}"
    return found


def commit_named_by(data: bytes) -> str:
    """The commit id on a mail's first line, if it has one."""
    match = re.match(rb"(?:From|commit) ([0-9a-f]{40}|[0-9a-f]{64})\s", data)
    return match[1].decode() if match and match[1].strip(b"0") else ""


def parse(data: bytes, where: str, strip: int | None = None, decode: Decoder | None = None) -> Mail:
    """Read a mail, a patch with Debian's headers, or a bare diff with an optional description as quilt keeps it.

    `decode` reads the mails that a mail program has handled. Loading a stack goes without, so that it starts no git.
    """
    try:
        return _parse(_plain(data, where), where, strip, decode)
    except (ValueError, LookupError, email.errors.MessageError) as error:
        raise PatchstackError(f"{where}: cannot read its mail headers: {error}", "Mend them.") from None


def _plain(data: bytes, where: str) -> bytes:
    """The file without what an editor has added."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise PatchstackError(
            f"{where} is saved as UTF-16, as PowerShell's > does", "Let git write the file: git diff --output FILE"
        )
    if b"\x1b[" in data and (coloured := _COLOURED.search(data)):
        line = data.count(b"\n", 0, coloured.start()) + 1
        raise PatchstackError(
            f"{where}:{line}: the diff was saved with a terminal's colour codes", "Write it again with --color=never."
        )
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip(b"\r\n")
    if data.split(b"\n", 1)[0].endswith(b"\r"):  # An editor's CRLF: git never ends its own first line so.
        data = data.replace(b"\r\n", b"\n")
    if b"\n" not in data and b"\r@@ -" in data:
        raise PatchstackError(f"{where} ends its lines with CR alone", "Save it with LF or CRLF.")
    if len(_FROM_LINE.findall(data)) > 1:
        raise PatchstackError(f"{where} holds several patches", "Take it apart with: patchstack import SERIES FILE")
    if _SHOWN.match(data) and len(_SHOWN.findall(data)) > 1:
        raise PatchstackError(
            f"{where} is the output of git log, which may list commits in either order",
            "Write them with git format-patch, or take them with --commit or --from.",
        )
    if b"\n***************" in data and _CONTEXT_DIFF.search(data) and b"\n@@ -" not in data:
        raise PatchstackError(f"{where} is a context diff, not a unified one", "Write it again with diff -u.")
    return data


def _from_git_show(text: bytes) -> tuple[dict[str, str], str, bytes]:
    """As `_from_mail`, for what git show prints after its first line."""
    head, raw_diff = _split(text)
    block, _, indented = head.partition(b"\n\n")
    headers = _headers(block)
    subject, _, message = "\n".join(re.findall(r"(?m)^ {4}(.*)|^$", _text(indented))).partition("\n\n")
    date = headers.get("date", headers.get("authordate", ""))
    return (
        {**_author(headers.get("author", "")), "subject": _decoded(subject.replace("\n", " ")), "date": date},
        message,
        raw_diff,
    )


def _from_mail(text: bytes, block: bytes, decode: Decoder | None) -> tuple[dict[str, str], str, bytes]:
    """The facts of a mail's header `block`, then its message without the subject, then its diff."""
    headers = _headers(block)
    escaped = _ESCAPED.lower() in headers
    if decode and not escaped:
        facts, body = decode(text)
        message, raw_diff = _split(body.lstrip(b"\n"))
        return facts, _text(message), raw_diff
    mime = headers.get("content-transfer-encoding", "") + headers.get("content-type", "")
    encoded = re.search("(?i)base64|quoted-printable|multipart", mime)
    body = (_payload(email.message_from_bytes(text)) if encoded else text[len(block) :]).lstrip(b"\n")
    if (more := _IN_BODY.match(body)) and not escaped:
        headers |= _headers(more[0])
        body = body[more.end() :]
    raw_message, raw_diff = _split(body)
    charset = re.search(r'charset="?([\w-]+)', headers.get("content-type", ""))
    said = raw_message.decode(charset[1] if charset else "utf-8", "surrogateescape")
    facts = {
        **_author(headers.get("from", "")),
        "subject": _decoded(headers["subject"]),
        "date": headers.get("date", ""),
    }
    return facts, re.sub(rf"(?m)^>(?=>*{_SPECIAL})", "", said) if escaped else said, raw_diff


def _from_description(text: bytes) -> tuple[dict[str, str], str, bytes]:
    """As `_from_mail`, for a diff under Debian's headers, under free text, or under nothing."""
    head, raw_diff = _split(text)
    if _COMMENTED_HEADER.match(head):
        head = re.sub(rb"(?m)^# ?", b"", head)
    block = match[0] if (match := _HEADERS.match(head)) else b""
    if not (dep3.is_header(fields := _fields(block)) or {"from", "subject"} & _headers(block).keys()):
        return {}, _text(head), raw_diff
    author, subject, message = dep3.read(fields, _text(head[len(block) :]))
    return {**_author(author), "subject": _decoded(subject), "date": _headers(block).get("date", "")}, message, raw_diff


def _parse(data: bytes, where: str, strip: int | None, decode: Decoder | None) -> Mail:
    envelope = re.match(rb"From[^:\n].*\n(?=[\w-]+:)", data)
    text = data[envelope.end() :] if envelope else data
    block = match[0] if (match := _HEADERS.match(text)) else b""
    headers = _headers(block)
    # In Debian's form, the lines under `Subject:` are a description, and no `Date:` is needed.
    described = not envelope and "date" not in headers and "\n" in headers.get("subject", "")
    if shown := _SHOWN.match(data):
        facts, message, raw_diff = _from_git_show(data[shown.end() :])
    elif "subject" in headers and not described and not dep3.is_header(_fields(block)):
        as_git_wrote_it = envelope and _FORMAT_PATCH_DATE in envelope[0] and b"multipart" not in block
        facts, message, raw_diff = _from_mail(text, block, None if as_git_wrote_it else decode)
    else:
        facts, message, raw_diff = _from_description(text)
    if subject := facts.get("subject"):
        message = f"{subject[tag.end() :] if (tag := _TAG.match(subject)) else subject}\n\n{message}"
    elif not raw_diff and "subject" not in headers:
        raise PatchstackError(f"{where} is not a patch: it holds no diff", "Write one with git format-patch.")
    elif (facts or not message.strip()) and not envelope:
        message = re.sub(r"\.(patch|diff)$", "", where.rpartition("/")[2]) + f"\n\n{message}"
    if not raw_diff and re.search(r"(?m)^(@@ -\d| \S.* \| +(\d+|Bin)\b)", message) and _ESCAPED.lower() not in headers:
        raise PatchstackError(
            f"{where} is cut off, or its diff lacks file names", "Write it again with git format-patch."
        )
    first_line = data.count(b"\n") - raw_diff.count(b"\n") + 1
    meta = Meta(tidy(message), **_identity(facts), commit=commit_named_by(data))
    return Mail(meta, diff.parse(raw_diff, where, first_line, strip))


def _encoded(text: str) -> str:
    if text.isascii() and text.isprintable() and "=?" not in text and text == text.strip():
        return text
    raw = text.encode("utf-8", "surrogateescape")
    return "=?UTF-8?q?" + "".join(chr(b) if bytes([b]).isalnum() else f"={b:02X}" for b in raw) + "?="


def render(meta: Meta, diff_text: bytes) -> bytes:
    """The stored form: no diffstat, no signature, the subject as it is."""
    subject, _, body = tidy(meta.message).removesuffix("\n").partition("\n\n")
    name = _encoded(meta.name)
    if name == meta.name and re.search(r'[][()<>@,:;".\\]', name):
        name = f'"{email.utils.quote(name)}"'
    seconds, zone = meta.date.split()
    when = datetime.fromtimestamp(int(seconds), datetime.strptime(zone, "%z").tzinfo)
    lines = [
        f"From {meta.commit or '0' * 40} Mon Sep 17 00:00:00 2001",
        f"From: {name} <{meta.email}>",
        f"Date: {email.utils.format_datetime(when)}",
        f"Subject: {'[PATCH] ' if _TAG.match(subject) else ''}{_encoded(subject)}",
    ]
    if not meta.message.isascii():
        lines += ["MIME-Version: 1.0", "Content-Type: text/plain; charset=UTF-8", "Content-Transfer-Encoding: 8bit"]
    if re.search(rf"(?m)^{_SPECIAL}", body) or (body and not diff_text):
        lines.append(f"{_ESCAPED}: yes")
        body = re.sub(rf"(?m)^(?=>*{_SPECIAL})", ">", body)
    lines += ["", *([body] if body else []), "---", ""] if diff_text else ["", body, ""]
    return "\n".join(lines).encode("utf-8", "surrogateescape") + diff_text
