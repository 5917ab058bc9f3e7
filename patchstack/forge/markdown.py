"""Plain text as GitHub's Markdown, such that it stays text: no markup, no mention, no cross-reference."""

import re
from collections.abc import Iterable, Sequence

BODY_LIMIT = 65_536
TITLE_LIMIT = 256

# A code span of the author's, else what would notify someone or link an issue, else one character of markup.
_SPECIAL = re.compile(
    r"(?P<code>(?<!`)(?P<ticks>`+)[^`].*?(?<!`)(?P=ticks)(?!`))"
    r"|(?P<ping>(?:(?<![^\W_])@\w|(?:\b[\w./-]+)?#\d|\bGH-\d|https?://[^\s`]+/(?:issues|pull)/\d)(?:[\w./@#-]*\w)?)"
    r"|(?P<url>https?://[\w./%?=#~+-]+)"
    r"|[\\`*<\[\]&~$]|(?<![^\W_])_|_(?![^\W_])",
    re.IGNORECASE,
)
_BLOCK = re.compile(
    r"(?ms)^(?P<fence>`{3,})\w*\n(?P<code>.*?)^(?P=fence)$|(?P<text>(?:^[^\n]+\n?)(?:^(?!```)[^\n]+\n?)*)"
)
_ITEM = r"(?:[-*]|\d+\.) "


def clipped(text: str, limit: int) -> str:
    """Text that GitHub takes: valid Unicode, and no longer than `limit`."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _plain(match: re.Match[str]) -> str:
    if match["ping"]:
        # Backticks that meet would be read as one run, and close no span.
        before, after = match.string[: match.start()], match.string[match.end() :]
        return f"{' ' * before.endswith('`')}`{match['ping']}`{' ' * after.startswith('`')}"
    return match["code"] or match["url"] or f"\\{match[0]}"


def inline(text: str) -> str:
    """One line. Code spans stay code."""
    return re.sub(r"^(?=[#>|=+-])", r"\\", _SPECIAL.sub(_plain, " ".join(text.split())))


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.strip(chr(10))}\n{fence}"


def _block(match: re.Match[str]) -> str:
    if (text := match["text"]) is None:
        return fenced(match["code"])
    if re.match(_ITEM, text):
        items = re.findall(rf"(?ms)^({_ITEM})(.*?)(?=^{_ITEM}|\Z)", text)
        return "\n".join(bullet + inline(item) for bullet, item in items)
    # GitHub would keep the breaks of wrapped prose. Text that is laid out in columns has to keep them.
    return fenced(text) if re.search(r"(?m)^[ \t]|\S {3}|^@@", text) else inline(text)


def prose(text: str) -> str:
    """A commit message's body: paragraphs, lists, and indented or fenced code."""
    return "\n\n".join(map(_block, _BLOCK.finditer(re.sub(r"(?m)[ \t\r]+$", "", text))))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
