"""A patch file: an author, a message and a diff, in the mail format that `git am` takes."""

import email
import email.errors
import email.header
import email.utils
import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from email.message import Message

from patchstack.errors import PatchstackError
from patchstack.stack import diff
from patchstack.stack.diff import Diff

_FROM_LINE = re.compile(rb"^From \S+ +\w{3} \w{3} +\d+ [\d:]+ .*\d{4}\r?\n(?=[\w-]+:)", re.MULTILINE)
_HEADERS = re.compile(rb"(?:[\w-]+:.*\n(?:[ \t].*\n)*)+")
_IN_BODY = re.compile(rb"(?:(?:From|Date|Subject): .*\n)+\n")
_STAT_END = re.compile(rb"^ \d+ files? changed.*\n(?: \w.*\n)*\n+(?=diff -|Index: |--- )", re.MULTILINE)
_RULE = re.compile(rb"^--- *\n", re.MULTILINE)
_TAG = re.compile(r"\[(?:(?:RFC|RESEND) )*PATCH\b[^\]]*\] *", re.IGNORECASE)
# Lines of a message that git would take for the start of the diff, of the next mail, or for a header.
_SPECIAL = r"(?:---|-- ?$|diff -|Index: |From[: ]|Subject:|Date:|\[PATCH)"
_ESCAPED = "X-Patchstack-Escaped"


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


def split_mbox(data: bytes) -> list[bytes]:
    starts = [match.start() for match in _FROM_LINE.finditer(data)][1:]
    return [data[start:end] for start, end in zip([0, *starts], [*starts, len(data)], strict=True)]


def _decoded(value: str) -> str:
    value = re.sub(r"\n(?=[ \t])", "", value).strip()
    if "=?" not in value:
        return value
    return "".join(
        part if isinstance(part, str) else part.decode(charset or "utf-8", "surrogateescape")
        for part, charset in email.header.decode_header(value)
    )


def _headers(block: bytes) -> dict[str, str]:
    fields = re.findall(r"(?m)^([\w-]+):(.*(?:\n[ \t].*)*)", _text(block))
    return {name.lower(): value for name, value in fields}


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


def _identity(headers: dict[str, str]) -> dict[str, str]:
    found = {}
    if author := headers.get("from", headers.get("author", "")).strip():
        match = re.fullmatch(r"(?s)(.*?)\s*<([^<>]*)>.*", author)
        name, address = match.groups() if match else (author, author if "@" in author else "")
        name = _decoded(email.utils.unquote(name))
        found = {"name": re.sub(r"[<>\n\0]", "", name), "email": re.sub(r"[\n\0]", "", address)}
    if date := headers.get("date"):
        when = email.utils.parsedate_to_datetime(date.strip())
        when = when if when.tzinfo else when.replace(tzinfo=timezone.utc)
        found["date"] = f"{max(0, int(when.timestamp()))} {when:%z}"
    return found


def commit_named_by(data: bytes) -> str:
    """The commit id on a mail's first line, if it has one."""
    match = re.match(rb"From ([0-9a-f]{40}|[0-9a-f]{64}) ", data)
    return match[1].decode() if match and match[1].strip(b"0") else ""


def parse(data: bytes, where: str, strip: int | None = None) -> Mail:
    """Read `git format-patch` output, or a bare diff with an optional description as quilt keeps it."""
    try:
        return _parse(data, where, strip)
    except (ValueError, LookupError, email.errors.MessageError) as error:
        raise PatchstackError(f"{where}: cannot read its mail headers: {error}", "Mend them.") from None


def _parse(data: bytes, where: str, strip: int | None) -> Mail:
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip(b"\r\n")
    if data.split(b"\n", 1)[0].endswith(b"\r"):  # An editor's CRLF: git never ends its own first line so.
        data = data.replace(b"\r\n", b"\n")
    if len(split_mbox(data)) > 1:
        raise PatchstackError(f"{where} holds several patches", "Take it apart with: patchstack import SERIES FILE")
    envelope = re.match(rb"From[^:\n].*\n(?=[\w-]+:)", data)
    body = data[envelope.end() :] if envelope else data
    block = _HEADERS.match(body)
    headers = _headers(block[0]) if block else {}
    if block and "subject" in headers:
        mime = headers.get("content-transfer-encoding", "") + headers.get("content-type", "")
        encoded = re.search("(?i)base64|quoted-printable|multipart", mime)
        body = (_payload(email.message_from_bytes(body)) if encoded else body[block.end() :]).lstrip(b"\n")
        if (more := _IN_BODY.match(body)) and _ESCAPED.lower() not in headers:
            headers |= _headers(more[0])
            body = body[more.end() :]
    raw_message, raw_diff = _split(body)
    charset = re.search(r'charset="?([\w-]+)', headers.get("content-type", ""))
    message = raw_message.decode(charset[1] if charset else "utf-8", "surrogateescape")
    if _ESCAPED.lower() in headers:
        message = re.sub(rf"(?m)^>(?=>*{_SPECIAL})", "", message)
    if "subject" in headers:
        subject = _decoded(headers["subject"])
        message = f"{subject[tag.end() :] if (tag := _TAG.match(subject)) else subject}\n\n{message}"
    elif not raw_diff:
        raise PatchstackError(f"{where} is not a patch: it holds no diff", "Write one with git format-patch.")
    elif not (message := message.removeprefix("Description:")).strip():
        message = re.sub(r"\.(patch|diff)$", "", where.rpartition("/")[2])
    if not raw_diff and re.search(r"(?m)^(@@ -\d| \S.* \| +(\d+|Bin)\b)", message) and _ESCAPED.lower() not in headers:
        raise PatchstackError(
            f"{where} is cut off, or its diff lacks file names", "Write it again with git format-patch."
        )
    first_line = data.count(b"\n") - raw_diff.count(b"\n") + 1
    meta = Meta(tidy(message), **_identity(headers), commit=commit_named_by(data))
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
